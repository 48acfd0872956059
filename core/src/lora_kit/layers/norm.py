"""Root-mean-square normalisation."""

from typing import Any

import torch
from torch import Tensor, nn

from lora_kit.layers.elementwise import rms_norm, rms_norm_gradient


class _FrozenNorm(torch.autograd.Function):
    """Keeps only its input for the backward pass, and no float32 copy of it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        return rms_norm(x, weight, eps)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        x, weight = ctx.saved_tensors
        return rms_norm_gradient(grad, x, weight, ctx.eps), None, None


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        """[..., width] -> [..., width]"""
        weight = self.weight
        return rms_norm(x, weight, self.eps) if weight.requires_grad else _FrozenNorm.apply(x, weight, self.eps)
