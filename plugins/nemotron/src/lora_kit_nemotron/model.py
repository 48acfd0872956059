"""The Nemotron-Labs-Diffusion model, under the Hub's tensor names. It is Ministral 3's architecture."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lora_kit.layers import (
    Batch,
    Linear,
    LlamaAttention,
    LlamaBlock,
    PackedAttention,
    PackedModel,
    Parts,
    RMSNorm,
    Rotary,
)
from lora_kit_nemotron.shape import NemotronShape


@dataclass(frozen=True)
class YarnRotary(Rotary):
    """Frequencies with few turns in the original length are divided by `factor` (Peng et al., arXiv 2309.00071)."""

    factor: float
    original_length: int
    fast_turns: float = 32.0
    slow_turns: float = 1.0

    def frequencies(self) -> Tensor:
        fast, slow = (
            self.size * math.log(self.original_length / (2 * math.pi * turns)) / (2 * math.log(self.theta))
            for turns in (self.fast_turns, self.slow_turns)
        )  # the indices of the frequencies that make so many turns
        low, high = max(math.floor(fast), 0), min(math.ceil(slow), self.size - 1)
        divided = ((torch.arange(self.size // 2) - low) / (high - low or 1e-3)).clamp(0, 1)
        return super().frequencies() * (1 - divided + divided / self.factor)


class GrowingAttention(PackedAttention):
    """Queries grow with the logarithm of how many original lengths lie before them."""

    def __init__(self, shape: NemotronShape) -> None:
        super().__init__()
        self.growth, self.length = shape.query_growth, shape.original_length

    def forward(self, query: Tensor, key: Tensor, value: Tensor, batch: Batch) -> Tensor:
        factor = 1 + self.growth * (batch.positions // self.length).log1p()  # [tokens]
        return super().forward(query * factor[:, None, None].to(query.dtype), key, value, batch)


def make_block(shape: NemotronShape) -> LlamaBlock:
    yarn = shape.yarn_factor, shape.original_length, shape.fast_turns, shape.slow_turns
    attention = LlamaAttention(shape, YarnRotary(shape.head_size, shape.rope_theta, *yarn))
    attention.attend = GrowingAttention(shape)
    return LlamaBlock(shape, attention)


class Nemotron(PackedModel):
    def __init__(self, shape: NemotronShape) -> None:
        super().__init__(shape)
        self.encoder = nn.ModuleDict(
            {
                "embed_tokens": nn.Embedding(shape.vocabulary, shape.width),
                "layers": nn.ModuleList(make_block(shape) for _ in range(shape.layers)),
                "norm": RMSNorm(shape.width, shape.norm_eps),
            }
        )
        self.diffusion_head = Linear(shape.width, shape.vocabulary)

    def parts(self) -> Parts:
        return Parts(self.encoder["embed_tokens"], self.encoder["layers"], self.encoder["norm"], self.diffusion_head)
