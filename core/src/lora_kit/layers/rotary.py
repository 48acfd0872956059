"""Split-half rotary positions (Su et al., arXiv 2104.09864)."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lora_kit.batch import Batch
from lora_kit.common.devices import to_device
from lora_kit.layers import elementwise


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.angles, ctx.rotate = (cos, sin), elementwise.current.get().rotate
        return ctx.rotate(x, cos, sin)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.angles
        return ctx.rotate(grad, cos, -sin), None, None


@dataclass(frozen=True)
class Rotary:
    """Rotates the first `size` values of each head. Override `frequencies` to scale them."""

    size: int
    theta: float

    def frequencies(self) -> Tensor:
        """[size / 2], in radians a position."""
        return 1.0 / self.theta ** (torch.arange(0, self.size, 2, dtype=torch.float32) / self.size)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        """[tokens, heads, head size] -> the same"""
        if (tables := batch.memo.get(self)) is None:
            angles = batch.positions[:, None, None].float() * _signed_frequencies(self, x.device)  # [tokens, 1, size]
            tables = batch.memo[self] = angles.cos(), angles.sin()
        return (_Rotate.apply if torch.is_grad_enabled() else elementwise.current.get().rotate)(x, *tables)


@functools.cache
def _signed_frequencies(rotary: Rotary, device: torch.device) -> Tensor:
    """Kept, since a CUDA graph can hold no copy from the host."""
    frequencies = rotary.frequencies()
    return to_device(torch.cat([-frequencies, frequencies]), device)
