"""Products of groups of rows, each with its own matrix, and the choice of a kernel for them."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lora_kit.common.devices import product_dtype
from lora_kit.layers import buckets
from lora_kit.layers.nf4 import NF4Weight
from lora_kit.layers.products import Weight, tiles
from lora_kit.layers.trials import problem_with, random_inputs


class GroupedKernel(NamedTuple):
    product: Callable[[Tensor, Tensor, Tensor], Tensor]
    """Each group's rows of x [rows, inputs] times its matrix in [groups, inputs, outputs]. `ends` [groups] is int32."""
    dequantize: Callable[[NF4Weight, torch.dtype, Tensor], Tensor] = lambda weight, dtype, _: weight.dequantize(dtype)
    """Given `ends`, it may leave the matrices of empty groups unwritten."""


class _ZeroGradientIfEmpty(torch.autograd.Function):
    """On some GPUs, PyTorch leaves garbage in the gradient of an empty group's matrix (pytorch#172439)."""

    @staticmethod
    def forward(ctx: Any, matrices: Tensor, ends: Tensor) -> Tensor:
        ctx.save_for_backward(ends)
        return matrices.view_as(matrices)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (ends,) = ctx.saved_tensors
        return grad.masked_fill((ends == F.pad(ends[:-1], (1, 0)))[:, None, None], 0), None


def _torch_product(x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    inputs, outputs = matrices.shape[1:]
    if buckets.needs_shape_buckets(x) and not torch.is_grad_enabled():
        return buckets.grouped_product(x, matrices, ends)
    matrices = _ZeroGradientIfEmpty.apply(matrices, ends) if matrices.requires_grad else matrices
    if inputs % 8 == 0 and outputs % 8 == 0:
        return F.grouped_mm(x, matrices, offs=ends)
    # The kernels need rows of a multiple of 16 bytes.
    matrices = F.pad(matrices, (0, -outputs % 8, 0, -inputs % 8)).contiguous()
    return F.grouped_mm(F.pad(x, (0, -inputs % 8)), matrices, offs=ends)[:, :outputs].clone()


TORCH = GroupedKernel(_torch_product)


def has_native_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    """Elsewhere, PyTorch waits for the device and then multiplies group by group."""
    is_nvidia = device.type == "cuda" and not torch.version.hip
    return is_nvidia and dtype == torch.bfloat16 and torch.cuda.get_device_capability(device)[0] in (9, 10)


def triton_kernel(device: torch.device, dtype: torch.dtype) -> GroupedKernel:
    """Raises ImportError without Triton."""
    from lora_kit.layers import grouped_triton

    product = _torch_product if has_native_kernel(device, dtype) else grouped_triton.grouped_product
    return GroupedKernel(product, grouped_triton.dequantize_chosen)


def try_kernel(kernel: GroupedKernel, device: torch.device, dtype: torch.dtype, quantized: bool) -> str | None:
    """What is wrong with it on this device, if anything. Two of the groups are empty."""
    sizes = [0, 70, 0, 3]
    ends = torch.tensor(sizes).cumsum(0).to(device, torch.int32)

    def plain(x: Tensor, matrices: Tensor) -> Tensor:
        return torch.cat([rows @ matrix.T for rows, matrix in zip(x.split(sizes), matrices, strict=True)])

    x, matrices = random_inputs(device, dtype, (sum(sizes), 96), (len(sizes), 72, 96))
    problem = problem_with(lambda x, matrices: kernel.product(x, matrices.mT, ends), plain, [x, matrices])
    if problem or not quantized:
        return problem
    (weight := NF4Weight(tuple(matrices.shape), dtype, device)).store(matrices)
    wanted = functools.partial(plain, matrices=weight.dequantize(torch.float32))
    return problem_with(
        lambda x: kernel.product(x, kernel.dequantize(weight, dtype, ends).mT, ends), wanted, [x], False
    )


def multiply_frozen(x: Tensor, weight: Weight, ends: Tensor, transpose: bool, kernel: GroupedKernel) -> Tensor:
    """By a weight [experts, outputs, inputs], or by each matrix's transpose. Unchosen experts are not converted."""
    dtype = product_dtype(x)
    if not x.is_cpu or (isinstance(weight, Tensor) and weight.dtype == dtype):
        whole = weight.to(dtype) if isinstance(weight, Tensor) else kernel.dequantize(weight, dtype, ends)
        return kernel.product(x.to(dtype).contiguous(), whole.mT if transpose else whole, ends).to(x.dtype)
    bounds, parts = [0, *ends.tolist()], []  # a CPU has no device to wait for
    for experts, tile in tiles(weight, dtype, wanted=lambda expert: bounds[expert] < bounds[expert + 1]):
        start, stop = bounds[experts.start], bounds[experts.stop]
        rows = x[start:stop].to(dtype).contiguous()
        parts.append(kernel.product(rows, tile.mT if transpose else tile, ends[experts] - start).to(x.dtype))
    return torch.cat(parts)
