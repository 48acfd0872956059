"""A pre-norm block and a model under Llama's tensor names, which many families share."""

from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor, nn

from lora_kit.layers import (
    Batch,
    GatedMLP,
    Linear,
    PackedAttention,
    PackedModel,
    Parts,
    RMSNorm,
    Rotary,
    Shape,
    project,
)


class LlamaAttention(nn.Module):
    """Grouped-query attention. `qk_norm` normalises each head's query and key before they are rotated."""

    def __init__(
        self, shape: Shape, rotary: Rotary | None = None, *, qk_norm: bool = False, biases: Collection[str] = ()
    ) -> None:
        """`biases` holds the letters of the projections that have one, such as "qkv"."""
        super().__init__()
        self.head_size = size = shape.head_size
        self.q_proj = Linear(shape.width, shape.heads * size, "q" in biases)
        self.k_proj = Linear(shape.width, shape.key_heads * size, "k" in biases)
        self.v_proj = Linear(shape.width, shape.key_heads * size, "v" in biases)
        self.o_proj = Linear(shape.heads * size, shape.width, "o" in biases)
        self.q_norm, self.k_norm = (RMSNorm(size, shape.norm_eps) if qk_norm else nn.Identity() for _ in range(2))
        self.rotary = rotary or Rotary(size, shape.rope_theta)
        self.attend = PackedAttention()

    def forward(self, x: Tensor, norm: RMSNorm, batch: Batch, rows: Tensor | None) -> Tensor:
        projected = project(x, self.q_proj, self.k_proj, self.v_proj, norm=norm)
        query, key, value = (part.unflatten(1, (-1, self.head_size)) for part in projected)  # [tokens, heads, size]
        mixed = self.attend(self.rotary(self.q_norm(query), batch), self.rotary(self.k_norm(key), batch), value, batch)
        return self.o_proj(mixed if rows is None else mixed[rows])


class LlamaBlock(nn.Module):
    """Attention, then an MLP. Either can be replaced by a module that is called in the same way."""

    def __init__(self, shape: Shape, attention: nn.Module | None = None, mlp: nn.Module | None = None) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(shape.width, shape.norm_eps)
        self.self_attn = attention or LlamaAttention(shape)
        self.post_attention_layernorm = RMSNorm(shape.width, shape.norm_eps)
        self.mlp = mlp or GatedMLP(shape.width, shape.inner)

    def forward(self, x: Tensor, batch: Batch, rows: Tensor | None) -> Tensor:
        """[tokens, width] -> [tokens or rows, width]"""
        x = self.self_attn(x, self.input_layernorm, batch, rows) + (x if rows is None else x[rows])
        return x + self.mlp(x, self.post_attention_layernorm)


class LlamaModel(PackedModel):
    """A whole model under Llama's tensor names."""

    def __init__(self, shape: Shape, make_block: Callable[[Any], nn.Module] = LlamaBlock, within: str = "") -> None:
        """`make_block` is called with the shape for each layer. A checkpoint may have all but the head `within` a
        further module of `model`.
        """
        super().__init__(shape)
        trunk = nn.ModuleDict({"embed_tokens": nn.Embedding(shape.vocabulary, shape.width)})
        trunk["layers"] = nn.ModuleList(make_block(shape) for _ in range(shape.layers))
        trunk["norm"] = RMSNorm(shape.width, shape.norm_eps)
        self.model, self._within = nn.ModuleDict({within: trunk}) if within else trunk, within
        self.lm_head = Linear(shape.width, shape.vocabulary)

    def parts(self) -> Parts:
        trunk: Any = self.model.get_submodule(self._within)
        return Parts(trunk["embed_tokens"], trunk["layers"], trunk["norm"], self.lm_head)
