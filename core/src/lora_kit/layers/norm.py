"""Root-mean-square normalisation."""

from typing import Any

import torch
from torch import Tensor, nn

from lora_kit.layers import elementwise


class _FrozenNorm(torch.autograd.Function):
    """Keeps only its input for the backward pass, and no float32 copy of it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.eps, ctx.kernels = eps, elementwise.current.get()
        return ctx.kernels.rms_norm(x, weight, eps)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        x, weight = ctx.saved_tensors
        return ctx.kernels.rms_norm_gradient(grad, x, weight, ctx.eps), None, None


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """What `RMSNorm` computes, for a weight that another module holds."""
    is_frozen = torch.is_grad_enabled() and not weight.requires_grad
    return (_FrozenNorm.apply if is_frozen else elementwise.current.get().rms_norm)(x, weight, eps)


def bare_norm(x: Tensor, eps: float) -> Tensor:
    """`RMSNorm` with no weight."""
    return rms_norm(x, x.new_ones(x.shape[-1]), eps)


class RMSNorm(nn.Module):
    """Root-mean-square normalisation with a learned scale."""

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        """[..., width] -> [..., width]"""
        return rms_norm(x, self.weight, self.eps)
