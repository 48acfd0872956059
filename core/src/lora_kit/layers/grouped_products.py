"""Products of groups of rows, each with its own matrix."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lora_kit.common.devices import cast, product_dtype
from lora_kit.layers import buckets
from lora_kit.layers.nf4 import NF4Weight
from lora_kit.layers.products import Weight, tiles

_FEW_ROWS_EACH, _MANY_GROUPS = 2, 32  # as when decoding a block with many experts


class GroupedKernel(NamedTuple):
    """How routed experts multiply."""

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


def _dot_products(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """By weight [groups, outputs, inputs], in one call on all threads. A product for each group would run on one."""
    rows, outputs, counting = len(x), weight.shape[1], torch.arange(len(x) + 1)
    group_of_row = torch.searchsorted(ends, counting[:-1].int(), right=True)
    columns = (group_of_row[:, None] * outputs + torch.arange(outputs)).flatten()
    shape = rows, len(weight) * outputs
    _silence_beta_warning()
    wanted = torch.sparse_csr_tensor(
        counting * outputs, columns, x.new_zeros(len(columns)), shape, check_invariants=False
    )
    return torch.sparse.sampled_addmm(wanted, x, weight.flatten(0, 1).T, beta=0).values().view(rows, outputs)


@functools.cache
def _silence_beta_warning() -> None:
    """PyTorch gives it once, for the first sparse matrix."""
    with warnings.catch_warnings(action="ignore"):
        torch.eye(1).to_sparse_csr()


def _torch_product(x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    inputs, outputs = matrices.shape[1:]
    if buckets.needs_shape_buckets(x) and not torch.is_grad_enabled():
        return buckets.grouped_product(x, matrices, ends)
    is_sparse = x.is_cpu and x.dtype == torch.float32 and len(x) <= _FEW_ROWS_EACH * len(matrices)
    if is_sparse and not torch.is_grad_enabled() and len(matrices) >= _MANY_GROUPS and matrices.mT.is_contiguous():
        return _dot_products(x, matrices.mT, ends)
    matrices = _ZeroGradientIfEmpty.apply(matrices, ends) if matrices.requires_grad else matrices
    if inputs % 8 == 0 and outputs % 8 == 0:
        return F.grouped_mm(x, matrices, offs=ends)
    # The kernels need rows of a multiple of 16 bytes.
    matrices = F.pad(matrices, (0, -outputs % 8, 0, -inputs % 8)).contiguous()
    return F.grouped_mm(F.pad(x, (0, -inputs % 8)), matrices, offs=ends)[:, :outputs].clone()


TORCH = GroupedKernel(_torch_product)


def multiply_frozen(x: Tensor, weight: Weight, ends: Tensor, transpose: bool, kernel: GroupedKernel) -> Tensor:
    """By a weight [experts, outputs, inputs], or by each matrix's transpose. Unchosen experts are not converted."""
    dtype = product_dtype(x)
    if not x.is_cpu or (isinstance(weight, Tensor) and weight.dtype == dtype):
        whole = cast(weight, dtype) if isinstance(weight, Tensor) else kernel.dequantize(weight, dtype, ends)
        return cast(kernel.product(cast(x, dtype).contiguous(), whole.mT if transpose else whole, ends), x.dtype)
    bounds, parts = [0, *ends.tolist()], []  # a CPU has no device to wait for
    for experts, tile in tiles(weight, dtype, wanted=lambda expert: bounds[expert] < bounds[expert + 1]):
        start, stop = bounds[experts.start], bounds[experts.stop]
        rows = x[start:stop].to(dtype).contiguous()
        parts.append(kernel.product(rows, tile.mT if transpose else tile, ends[experts] - start).to(x.dtype))
    return torch.cat(parts)
