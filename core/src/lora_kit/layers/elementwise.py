"""The elementwise steps of a block and their gradients, written to keep few temporaries."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_compiled: dict[Callable[..., Any], Callable[..., Any]] = {}
_compiling = False


def use_compiler(enabled: bool) -> None:
    """Fuse these steps with torch.compile from now on, in the whole process."""
    global _compiling
    _compiling = enabled


def _fusable(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    @functools.wraps(function)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if not _compiling:
            return function(*args, **kwargs)
        if function not in _compiled:
            _compiled[function] = torch.compile(function, dynamic=True)
        return _compiled[function](*args, **kwargs)

    return run


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    return (norm.square() / x.shape[-1] + eps).rsqrt()


@_fusable
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """x / rms(x) * weight over the last dimension, normalised in float32."""
    return (x * _inverse_rms(x, eps)).to(x.dtype) * weight


@_fusable
def rms_norm_gradient(grad: Tensor, x: Tensor, weight: Tensor, eps: float) -> Tensor:
    scale = _inverse_rms(x, eps)  # [..., 1]
    weighted, unit = grad * weight.float(), x * scale
    along = torch.linalg.vecdot(weighted, unit)[..., None] / x.shape[-1]
    return weighted.addcmul_(unit, along, value=-1).mul_(scale).to(x.dtype)


@_fusable
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate).mul_(up)


@_fusable
def swiglu_gradient(grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of gate and up. Overwrites `grad`."""
    grad_up = F.silu(gate).mul_(grad)
    return torch.ops.aten.silu_backward(grad.mul_(up), gate), grad_up


@_fusable
def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn pairs (i, i + half) of x [tokens, heads, size] in float32, by angles [tokens, 1, half]; keep the rest."""
    half = cos.shape[-1]
    first, second, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    turned = (first * cos).addcmul_(second, sin, value=-1), (second * cos).addcmul_(first, sin)
    return torch.cat([*(part.to(x.dtype) for part in turned), rest], dim=-1)
