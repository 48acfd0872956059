"""Tries a fast kernel on the device at hand. What is installed, and what a device claims, do not say that it works."""

import itertools
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

_TOLERANCE = {torch.bfloat16: 0.03, torch.float16: 0.005}  # of a whole tensor's norm: a few roundings


def random_inputs(device: torch.device, dtype: torch.dtype, *shapes: tuple[int, ...]) -> list[Tensor]:
    """Always the same, and with no effect on anyone's random state."""
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes]


def best_seconds(work: Callable[[], object], device: torch.device) -> float:
    """Of a few calls, since the first builds its kernel."""
    clock = []
    for _ in range(6):
        work()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        clock.append(time.perf_counter())
    return min(later - earlier for earlier, later in itertools.pairwise(clock))


def summary_of(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def problem_with(
    candidate: Callable[..., Tensor], plain: Callable[..., Tensor], inputs: Sequence[Tensor], backward: bool = True
) -> str | None:
    """None if the candidate's output and gradients are those that `plain` gives in float32. Otherwise, why not."""

    def results(function: Callable[..., Tensor], dtype: torch.dtype) -> list[Tensor]:
        own = [each.to(dtype, copy=True).requires_grad_(backward) for each in inputs]
        output = function(*own)
        (grad,) = random_inputs(output.device, output.dtype, tuple(output.shape))
        return [
            each.detach().float() for each in (output, *(torch.autograd.grad(output, own, grad) if backward else ()))
        ]

    with torch.inference_mode(False), torch.enable_grad():
        wanted = results(plain, torch.float32)
        try:
            found = results(candidate, inputs[0].dtype)
            errors = [float((ours - theirs).norm() / theirs.norm()) for ours, theirs in zip(found, wanted, strict=True)]
        except Exception as error:  # other people's kernels and compilers raise anything
            return f"a trial call failed ({summary_of(error)})"
    for at, error_size in enumerate(errors):
        if not error_size <= _TOLERANCE.get(inputs[0].dtype, 0.002):  # float32 products may use TensorFloat-32
            return f"in a trial call, its {'gradient' if at else 'output'} was off by {error_size:.1%}"
    return None
