"""The Dream model, under the Hub's tensor names."""

from torch import Tensor, nn

from lora_kit.layers import Batch, GatedMLP, Linear, PackedAttention, PackedModel, Parts, RMSNorm, project
from lora_kit_dream.shape import DreamShape


class Attention(nn.Module):
    def __init__(self, shape: DreamShape) -> None:
        super().__init__()
        self.head_size = shape.head_size
        self.q_proj = Linear(shape.width, shape.heads * shape.head_size, shape.qkv_bias)
        self.k_proj = Linear(shape.width, shape.key_heads * shape.head_size, shape.qkv_bias)
        self.v_proj = Linear(shape.width, shape.key_heads * shape.head_size, shape.qkv_bias)
        self.o_proj = Linear(shape.heads * shape.head_size, shape.width, shape.output_bias)
        self.rotary = shape.rotary()
        self.attend = PackedAttention()

    def forward(self, x: Tensor, norm: RMSNorm, batch: Batch, rows: Tensor | None) -> Tensor:
        projected = project(x, self.q_proj, self.k_proj, self.v_proj, norm=norm)
        query, key, value = (part.unflatten(1, (-1, self.head_size)) for part in projected)  # [tokens, heads, size]
        mixed = self.attend(self.rotary(query, batch), self.rotary(key, batch), value, batch)
        return self.o_proj(mixed if rows is None else mixed[rows])


class Block(nn.Module):
    def __init__(self, shape: DreamShape) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(shape.width, shape.norm_eps)
        self.self_attn = Attention(shape)
        self.post_attention_layernorm = RMSNorm(shape.width, shape.norm_eps)
        self.mlp = GatedMLP(shape.width, shape.inner, shape.mlp_bias)

    def forward(self, x: Tensor, batch: Batch, rows: Tensor | None) -> Tensor:
        """[tokens, width] -> [tokens or rows, width]"""
        x = self.self_attn(x, self.input_layernorm, batch, rows) + (x if rows is None else x[rows])
        return x + self.mlp(x, self.post_attention_layernorm)


class Dream(PackedModel):
    def __init__(self, shape: DreamShape) -> None:
        super().__init__(shape)
        self.model = nn.ModuleDict(
            {
                "embed_tokens": nn.Embedding(shape.vocabulary, shape.width),
                "layers": nn.ModuleList(Block(shape) for _ in range(shape.layers)),
                "norm": RMSNorm(shape.width, shape.norm_eps),
            }
        )
        self.lm_head = Linear(shape.width, shape.vocabulary)

    def parts(self) -> Parts:
        return Parts(self.model["embed_tokens"], self.model["layers"], self.model["norm"], self.lm_head)
