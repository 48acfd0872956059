"""Trials of bitsandbytes' kernels."""

import torch

from lora_kit.builtin.kernels.trials import problem_with, random_inputs, summary_of
from lora_kit.layers import Kernels, NF4Weight


def try_nf4(device: torch.device, dtype: torch.dtype) -> str | None:
    """On a matrix of values that four bits hold exactly."""
    try:
        weight = NF4Weight((32, 64), dtype, device)
        matrix = torch.stack([weight.code().repeat(4).roll(row) * (row + 1) for row in range(32)])
        weight.store(matrix)
    except Exception as error:  # a build for another CUDA can raise anything
        return f"quantising failed ({summary_of(error)})"
    inputs = random_inputs(device, dtype, (9, 64))
    return problem_with(Kernels().product(weight, None, dtype), lambda x: x @ matrix.T, inputs, backward=False)


def try_fused_nf4(device: torch.device, dtype: torch.dtype) -> str | None:
    """What is wrong with it on this device, if anything. bitsandbytes has one kernel for single rows, and others."""
    x, matrix = random_inputs(device, dtype, (41, 1024), (1024, 1024))
    (weight := NF4Weight(tuple(matrix.shape), dtype, device)).store(matrix)
    return problem_with(
        lambda x: torch.cat([weight.multiply(rows) for rows in x.split([1, 8, 32])]),
        Kernels().product(weight, None, torch.float32),
        [x],
        backward=False,
    )
