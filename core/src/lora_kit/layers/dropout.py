"""The dropout before a LoRA factor."""

import numpy as np
import torch
from torch import Tensor


def dropout_seed() -> int:
    """From the CPU's generator, which checkpointing and replays restore, and which needs no wait."""
    return int(torch.randint(2**62, (), device="cpu"))


def dropout_mask(x: Tensor, rate: float, seed: int) -> Tensor:
    """1 where a value of x stays, else 0. The backward pass draws it again, so it is never stored."""
    if not x.is_cpu:
        return x.new_empty(x.shape).bernoulli_(1 - rate, generator=torch.Generator(x.device).manual_seed(seed))
    # On some CPUs `bernoulli_` takes ten times as long. 16 bits a value give the rate to within 1 / 65,536.
    bits = np.random.SFC64(seed).random_raw(-(-x.numel() // 4)).view(np.int16)[: x.numel()]
    return torch.ge(torch.from_numpy(bits).view(x.shape), int(rate * 2**16) - 2**15, out=x.new_empty(x.shape))
