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
)
from lora_kit_llada2.shape import LLaDA2Shape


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
        return self.dense(mixed if rows is None else mixed[rows])


class Router(nn.Module):
    """Picks each token's experts, in float32: first the best groups, then the best experts in them."""

    expert_bias: Tensor

    def __init__(self, shape: LLaDA2Shape) -> None:
        super().__init__()
        self.shape = shape
        self.weight = nn.Parameter(torch.empty(shape.experts, shape.width))
        self.register_buffer("expert_bias", torch.zeros(shape.experts, dtype=torch.float32))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """x [tokens, width] -> experts and their weights, each [tokens, experts per token]"""
        shape = self.shape
        scores = F.linear(x.float(), self.weight.float()).sigmoid()  # [tokens, experts]
        ranks = (scores.detach() + self.expert_bias).unflatten(1, (shape.groups, -1))  # [tokens, groups, members]
        group_ranks = ranks.topk(2).values.sum(-1)  # [tokens, groups]
        best_groups = group_ranks.topk(shape.groups_per_token, sorted=False).indices
        shut_out = torch.full_like(group_ranks, -torch.inf).scatter_(1, best_groups, 0.0)
        chosen = (ranks + shut_out[..., None]).flatten(1).topk(shape.experts_per_token, sorted=False).indices
        weights = scores.gather(1, chosen)
        if shape.experts_per_token > 1:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return chosen, weights * shape.routed_scale


class Mixture(nn.Module):
    def __init__(self, shape: LLaDA2Shape) -> None:
        super().__init__()
        self.gate = Router(shape)
        self.experts = Experts(shape.experts, shape.experts_per_token, shape.width, shape.expert_inner)
        shared_inner = shape.expert_inner * shape.shared_experts
        self.shared_experts = GatedMLP(shape.width, shared_inner) if shared_inner else None

    def forward(self, x: Tensor, norm: RMSNorm) -> Tensor:
        x = norm(x)
        routed = self.experts(x, *self.gate(x))
        return routed if self.shared_experts is None else routed + self.shared_experts(x)


class Block(nn.Module):
    def __init__(self, shape: LLaDA2Shape, layer: int) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(shape.width, shape.norm_eps)
        self.attention = Attention(shape)
        self.post_attention_layernorm = RMSNorm(shape.width, shape.norm_eps)
        self.mlp = GatedMLP(shape.width, shape.inner) if layer < shape.dense_layers else Mixture(shape)

    def forward(self, x: Tensor, batch: Batch, rows: Tensor | None) -> Tensor:
        """[tokens, width] -> [tokens or rows, width]"""
        x = self.attention(x, self.input_layernorm, batch, rows) + (x if rows is None else x[rows])
        return x + self.mlp(x, self.post_attention_layernorm)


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
