"""The elementwise steps of a block, each compiled into one kernel."""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lora_kit.builtin.kernels.trials import problem_with, random_inputs
from lora_kit.layers import Steps

# Inductor tunes a kernel for the sizes of its first call and keeps it for all others, so these are like a real pass's.
_TRIAL_ROWS, _TRIAL_WIDTH = 520, 4096


@functools.cache
def compiled() -> Steps:
    """Each step as one kernel from Inductor, which builds it on its first call."""
    return Steps._make(map(_compile, Steps()._replace(loss_and_gradient=_loss_without_scatter)))


def _loss_without_scatter(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Inductor fuses a comparison, where for a scatter it would first write the float32 probabilities."""
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
    log_probabilities = F.log_softmax(logits, dim=-1, dtype=torch.float32)
    return -log_probabilities.where(is_target, 0).sum(-1), (log_probabilities.exp() - is_target.float()).to(
        logits.dtype
    )


def _compile(step: Callable[..., Any]) -> Callable[..., Any]:
    @functools.cache
    def built_for(device: torch.device) -> Callable[..., Any]:
        # Dynamo gives up after eight variants of one code object, and each device needs several.
        return torch.compile(types.FunctionType(step.__code__.replace(), step.__globals__), dynamic=True)

    def call(*given: Any) -> Any:
        # It would also build another variant for each pattern of `requires_grad`.
        detach = not torch.is_grad_enabled()
        return built_for(given[0].device)(
            *(each.detach() if detach and isinstance(each, Tensor) else each for each in given)
        )

    return call


def try_steps(fused: Steps, device: torch.device, dtype: torch.dtype) -> str | None:
    """What is wrong with them on this device, if anything."""
    rows, width = _TRIAL_ROWS, _TRIAL_WIDTH
    targets = torch.arange(rows, device=device)
    cos, sin = random_inputs(device, torch.float32, (rows, 1, 128), (rows, 1, 128))

    @torch.no_grad()
    def every_step(steps: Steps, x: Tensor, other: Tensor, grad: Tensor, weight: Tensor) -> Tensor:
        norms = steps.rms_norm(x, weight, 1e-6), steps.rms_norm_gradient(grad, x, weight, 1e-6)
        gates = steps.swiglu(x, other), *steps.swiglu_gradient(grad.clone(), x, other)
        losses, slopes = steps.loss_and_gradient(x, targets)
        scaled = losses * width**0.5 / 8, slopes * width**0.5  # to count as much as the other parts
        parts = *norms, *gates, steps.rotate(x.view(rows, -1, 128), cos, sin), *scaled
        return torch.cat([part.flatten().float() for part in parts])

    inputs = random_inputs(device, dtype, *[(rows, width)] * 3, (width,))
    return problem_with(functools.partial(every_step, fused), functools.partial(every_step, Steps()), inputs, False)
