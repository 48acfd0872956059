"""The elementwise steps of a block and their gradients, written to keep few temporaries."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    return (norm.square() / x.shape[-1] + eps).rsqrt()


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """x / rms(x) * weight over the last dimension, normalised in float32."""
    return (x * _inverse_rms(x, eps)).to(x.dtype) * weight


def rms_norm_gradient(grad: Tensor, x: Tensor, weight: Tensor, eps: float) -> Tensor:
    scale = _inverse_rms(x, eps)  # [..., 1]
    weighted, unit = grad * weight.float(), x * scale
    along = torch.linalg.vecdot(weighted, unit)[..., None] / x.shape[-1]
    return weighted.addcmul_(unit, along, value=-1).mul_(scale).to(x.dtype)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate).mul_(up)


def swiglu_gradient(grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of gate and up. Overwrites `grad`."""
    grad_up = F.silu(gate).mul_(grad)
    return torch.ops.aten.silu_backward(grad.mul_(up), gate), grad_up


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn pairs (i, i + half) of x [tokens, heads, size] in float32, by angles [tokens, 1, half]; keep the rest."""
    half = cos.shape[-1]
    first, second, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    turned = (first * cos).addcmul_(second, sin, value=-1), (second * cos).addcmul_(first, sin)
    return torch.cat([*(part.to(x.dtype) for part in turned), rest], dim=-1)


class Kernels(NamedTuple):
    """One implementation of each step. A backward pass must use the set that its forward pass did."""

    rms_norm: Callable[..., Tensor] = rms_norm
    rms_norm_gradient: Callable[..., Tensor] = rms_norm_gradient
    swiglu: Callable[..., Tensor] = swiglu
    swiglu_gradient: Callable[..., tuple[Tensor, Tensor]] = swiglu_gradient
    rotate: Callable[..., Tensor] = rotate


EAGER = Kernels()
current = ContextVar("kernels", default=EAGER)


@functools.cache
def compiled() -> Kernels:
    return Kernels._make(torch.compile(step, dynamic=True) for step in EAGER)


@contextlib.contextmanager
def using(kernels: Kernels) -> Iterator[None]:
    token = current.set(kernels)
    try:
        yield
    finally:
        current.reset(token)
