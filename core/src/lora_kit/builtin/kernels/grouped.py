"""The kernels for routed experts, and their trials."""

import functools

import torch
from torch import Tensor

from lora_kit.builtin.kernels.trials import best_seconds, problem_with, random_inputs
from lora_kit.layers import GroupedKernel, Kernels, NF4Weight

TORCH = Kernels.grouped
_SPEED_TRIAL = 32, 4096, 1024, 512  # groups, rows, inputs and outputs, about as in a training pass


def has_native_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    """Elsewhere, PyTorch waits for the device and then multiplies group by group."""
    is_nvidia = device.type == "cuda" and not torch.version.hip
    return is_nvidia and dtype == torch.bfloat16 and torch.cuda.get_device_capability(device)[0] in (9, 10)


def triton_kernel(device: torch.device, dtype: torch.dtype) -> GroupedKernel:
    """Raises ImportError without Triton."""
    from lora_kit.builtin.kernels import grouped_triton

    product = TORCH.product if has_native_kernel(device, dtype) else grouped_triton.grouped_product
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


def is_faster(kernel: GroupedKernel, device: torch.device, dtype: torch.dtype) -> bool:
    """Than PyTorch's product. Triton's is right on a T4, but uses no tensor cores there."""
    groups, rows, inputs, outputs = _SPEED_TRIAL
    x, matrices = (
        torch.ones(shape, device=device, dtype=dtype) for shape in ((rows, inputs), (groups, outputs, inputs))
    )
    ends = torch.arange(1, groups + 1, device=device, dtype=torch.int32) * (rows // groups)
    own, usual = (
        best_seconds(functools.partial(each.product, x, matrices.mT, ends), device) for each in (kernel, TORCH)
    )
    return own < usual


def try_triton(device: torch.device, dtype: torch.dtype, quantized: bool) -> str | None:
    try:
        kernel = triton_kernel(device, dtype)
    except ImportError as error:
        return f"Triton is not installed ({error})"
    return try_kernel(kernel, device, dtype, quantized)
