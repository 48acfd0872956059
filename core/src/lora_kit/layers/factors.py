"""LoRA factors as a product takes them, and the dropout before them."""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_kept: ContextVar[dict[Any, Any] | None] = ContextVar("kept", default=None)
mixture: ContextVar[Sequence[Any] | None] = ContextVar("mixture", default=None)
"""In a pass that several adapters share, each one's run of tokens."""


def stacked(factors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """Matrices [rows, columns], one below the other in `dtype`."""
    kept = _kept.get() if all(isinstance(each, nn.Parameter) for each in factors) else None
    key = dtype, *map(id, factors)
    if kept is not None and key in kept:
        return kept[key][0]
    whole = (torch.cat(list(factors)) if len(factors) > 1 else factors[0]).to(dtype)
    if kept is not None:
        kept[key] = whole, factors  # which keeps their ids from being used again
    return whole


@contextlib.contextmanager
def keeping_stacks(kept: dict[Any, Any]) -> Iterator[None]:
    """For decoding, where the factors stay the same from pass to pass, and each copy would be a launch."""
    token = _kept.set(kept)
    try:
        yield
    finally:
        _kept.reset(token)


def dropout_seed() -> int:
    """From the CPU's generator, which checkpointing and replays restore, and which needs no wait."""
    return int(torch.randint(2**62, (), device="cpu"))


def dropout_mask(x: Tensor, rate: float, seed: int) -> Tensor:
    """1 where a value of x stays, else 0. The backward pass draws it again, so it is never stored."""
    if not x.is_cpu:
        return torch.empty_like(x).bernoulli_(1 - rate, generator=torch.Generator(x.device).manual_seed(seed))
    # On some CPUs `bernoulli_` takes ten times as long. 16 bits a value give the rate to within 1 / 65,536.
    bits = np.random.SFC64(seed).random_raw(-(-x.numel() // 4)).view(np.int16)[: x.numel()]
    return torch.ge(torch.from_numpy(bits).view(x.shape), int(rate * 2**16) - 2**15, out=torch.empty_like(x))
