"""The LLaDA2 model, under the Hub's tensor names."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lora_kit.layers import (
    Batch,
    Experts,
    GatedMLP,
    Linear,
    PackedAttention,
    PackedModel,
    Parts,
    RMSNorm,
    Rotary,
    project,
    to_device,
)
from lora_kit_llada2.shape import BlockRoutedShape, LLaDA2Shape


class Attention(nn.Module):
    def __init__(self, shape: LLaDA2Shape) -> None:
        super().__init__()
        self.head_size = shape.head_size
        self.group = shape.heads // shape.key_heads
        self.query_key_value = Linear(shape.width, (shape.heads + 2 * shape.key_heads) * shape.head_size)
        self.query_layernorm = RMSNorm(shape.head_size, shape.norm_eps) if shape.qk_norm else nn.Identity()
        self.key_layernorm = RMSNorm(shape.head_size, shape.norm_eps) if shape.qk_norm else nn.Identity()
        self.dense = Linear(shape.heads * shape.head_size, shape.width)
        self.rotary = Rotary(shape.rotary_size, shape.rope_theta)
        self.attend = PackedAttention()

    def forward(self, x: Tensor, norm: RMSNorm, batch: Batch, rows: Tensor | None) -> Tensor:
        (fused,) = project(x, self.query_key_value, norm=norm)
        heads = fused.unflatten(1, (-1, self.head_size))  # [tokens, heads, size]: this process's, if they are split
        key_heads = heads.shape[1] // (self.group + 2)
        query, key, value = heads.split([self.group * key_heads, key_heads, key_heads], 1)
        query, key = self.rotary(self.query_layernorm(query), batch), self.rotary(self.key_layernorm(key), batch)
        mixed = self.attend(query, key, value, batch)
        return self.dense(_at(rows, mixed))


class Router(nn.Module):
    """Picks each token's experts, in float32: the best of those that are not shut out for it."""

    expert_bias: Tensor

    def __init__(self, shape: LLaDA2Shape) -> None:
        super().__init__()
        self.shape = shape
        self.weight = nn.Parameter(torch.empty(shape.experts, shape.width))
        self.register_buffer("expert_bias", torch.zeros(shape.experts, dtype=torch.float32))

    def forward(self, x: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """x [tokens, width] -> experts and their weights, each [tokens, experts per token]"""
        shape = self.shape
        scores = F.linear(x.float(), self.weight.float()).sigmoid()  # [tokens, experts]
        ranks = scores.detach() + self.expert_bias
        ranks = _by_block(ranks, batch, shape) if isinstance(shape, BlockRoutedShape) else _by_group(ranks, shape)
        chosen = ranks.topk(shape.experts_per_token, sorted=False).indices
        weights = scores.gather(1, chosen)
        if shape.experts_per_token > 1:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return chosen, weights * shape.routed_scale


def _by_group(ranks: Tensor, shape: LLaDA2Shape) -> Tensor:
    """[tokens, experts], with -inf outside each token's best groups."""
    grouped = ranks.unflatten(1, (shape.groups, -1))  # [tokens, groups, members]
    return (grouped + _shut_out(grouped.topk(2).values.sum(-1), shape.groups_per_token)[..., None]).flatten(1)


def _by_block(ranks: Tensor, batch: Batch, shape: BlockRoutedShape) -> Tensor:
    """[tokens, experts], with -inf outside those that some token of the same block ranks highest."""
    if _by_block not in batch.memo:
        # A block also ends with its span, or a neighbour in the batch, or a token that it must not see, would vote.
        starts = torch.zeros(len(ranks), dtype=torch.bool)
        starts[[span.queries.start for span in batch.spans]] = True
        starts = to_device(starts, ranks.device) | (batch.positions % shape.routing_block == 0)
        batch.memo[_by_block] = starts.cumsum(0) - 1
    blocks = batch.memo[_by_block]  # [tokens]
    # With a row for each token, the number of blocks need not be read from the device.
    best = torch.full_like(ranks, -torch.inf).scatter_reduce_(0, blocks[:, None].expand_as(ranks), ranks, "amax")
    return ranks + _shut_out(best, shape.capacity)[blocks]


def _shut_out(ranks: Tensor, count: int) -> Tensor:
    """0 at each row's `count` highest ranks, and -inf at the others."""
    return torch.full_like(ranks, -torch.inf).scatter_(1, ranks.topk(count, sorted=False).indices, 0.0)


class Mixture(nn.Module):
    def __init__(self, shape: LLaDA2Shape) -> None:
        super().__init__()
        self.gate = Router(shape)
        self.experts = Experts(shape.experts, shape.experts_per_token, shape.width, shape.expert_inner)
        shared_inner = shape.expert_inner * shape.shared_experts
        self.shared_experts = GatedMLP(shape.width, shared_inner) if shared_inner else None

    def forward(self, x: Tensor, norm: RMSNorm, batch: Batch, rows: Tensor | None) -> Tensor:
        """[tokens, width] -> [tokens or rows, width]"""
        x = norm(x)
        x, chosen, weights = (_at(rows, each) for each in (x, *self.gate(x, batch)))
        routed = self.experts(x, chosen, weights)
        return routed if self.shared_experts is None else routed + self.shared_experts(x)


class Block(nn.Module):
    def __init__(self, shape: LLaDA2Shape, layer: int) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(shape.width, shape.norm_eps)
        self.attention = Attention(shape)
        self.post_attention_layernorm = RMSNorm(shape.width, shape.norm_eps)
        self.is_dense, self.all_vote = layer < shape.dense_layers, isinstance(shape, BlockRoutedShape)
        self.mlp = GatedMLP(shape.width, shape.inner) if self.is_dense else Mixture(shape)

    def forward(self, x: Tensor, batch: Batch, rows: Tensor | None) -> Tensor:
        """[tokens, width] -> [tokens or rows, width]"""
        # Tokens that are not wanted are dropped after attention, or else once they have voted for experts.
        early, late = (None, rows) if self.all_vote and not self.is_dense else (rows, None)
        x, norm = self.attention(x, self.input_layernorm, batch, early) + _at(early, x), self.post_attention_layernorm
        return _at(late, x) + (self.mlp(x, norm) if self.is_dense else self.mlp(x, norm, batch, late))


def _at(rows: Tensor | None, values: Tensor) -> Tensor:
    return values if rows is None else values[rows]


class LLaDA2(PackedModel):
    def __init__(self, shape: LLaDA2Shape) -> None:
        super().__init__(shape)
        self.model = nn.ModuleDict(
            {
                "word_embeddings": nn.Embedding(shape.vocabulary, shape.width),
                "layers": nn.ModuleList(Block(shape, layer) for layer in range(shape.layers)),
                "norm": RMSNorm(shape.width, shape.norm_eps),
            }
        )
        self.lm_head = Linear(shape.width, shape.vocabulary)

    def parts(self) -> Parts:
        return Parts(self.model["word_embeddings"], self.model["layers"], self.model["norm"], self.lm_head)
