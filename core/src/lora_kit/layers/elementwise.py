"""The elementwise steps of a block and their gradients, written to keep few temporaries."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lora_kit.common.devices import cast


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


def swiglu_gradient(grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of gate and up, and the value again, which then costs no exponentials. Overwrites `grad`."""
    activated = F.silu(gate)
    value, grad_up = activated * up, activated.mul_(grad)
    return torch.ops.aten.silu_backward(grad.mul_(up), gate), grad_up, value


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn pairs (i, i + half) of x [tokens, heads, size] in float32, and keep the rest.

    cos and sin [tokens, 1, 2 * half] are of each pair's angle, negated for its first value.
    """
    half = cos.shape[-1] // 2
    first, second, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    cos, sin = cos[..., half:], sin[..., half:]
    turned = (first * cos).addcmul_(second, sin, value=-1), (second * cos).addcmul_(first, sin)
    return torch.cat([*(part.to(x.dtype) for part in turned), rest], dim=-1)


def loss_and_gradient(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """logits [rows, vocabulary], targets [rows] -> float32 cross-entropies [rows], and each one's gradient."""
    log_probabilities = F.log_softmax(logits, dim=-1, dtype=torch.float32)
    picked = log_probabilities.gather(1, targets[:, None])
    return -picked[:, 0], log_probabilities.exp_().scatter_(1, targets[:, None], picked.expm1()).to(logits.dtype)


def _rms_norm_in_few_calls(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    scale = torch.full_like(norm, eps).addcmul_(norm, norm, value=1 / x.shape[-1]).rsqrt_()
    return cast(x * scale, x.dtype) * weight


def _rotate_in_few_calls(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    if (size := cos.shape[-1]) == x.shape[-1]:
        return cast((x * cos).addcmul_(x.roll(size // 2, -1), sin), x.dtype)
    turning, rest = x.split_with_sizes((size, x.shape[-1] - size), -1)
    return torch.cat((_rotate_in_few_calls(turning, cos, sin), rest), -1)


class Steps(NamedTuple):
    """One implementation of each elementwise step. A backward pass must use the set that its forward pass did."""

    rms_norm: Callable[..., Tensor] = rms_norm
    rms_norm_gradient: Callable[..., Tensor] = rms_norm_gradient
    swiglu: Callable[..., Tensor] = swiglu
    swiglu_gradient: Callable[..., tuple[Tensor, Tensor, Tensor]] = swiglu_gradient
    rotate: Callable[..., Tensor] = rotate
    loss_and_gradient: Callable[..., tuple[Tensor, Tensor]] = loss_and_gradient


EAGER = Steps()
FEW_TOKENS = Steps(rms_norm=_rms_norm_in_few_calls, rotate=_rotate_in_few_calls)  # where calls cost more than work
current = ContextVar("kernels", default=EAGER)


@contextlib.contextmanager
def using(kernels: Steps) -> Iterator[None]:
    token = current.set(kernels)
    try:
        yield
    finally:
        current.reset(token)
