"""The model. Its modules' names are the checkpoint's tensor names."""

from torch import Tensor, nn

from lora_kit.layers import (
    Batch,
    ConfigReader,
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


def read_shape(config: ConfigReader) -> Shape:
    config.require(hidden_act=("silu",))  # refuse by name whatever the model below does not build
    width = config.get("hidden_size", int)
    heads, key_heads = config.heads("num_attention_heads", "num_key_value_heads")
    return Shape(
        vocabulary=config.get("vocab_size", int),
        width=width,
        inner=config.get("intermediate_size", int),
        layers=config.get("num_hidden_layers", int),
        heads=heads,
        key_heads=key_heads,
        head_size=width // heads,
        norm_eps=config.get("rms_norm_eps", float, 1e-6),
        rope_theta=float(config.rope()["rope_theta"]),
        tied_head=config.get("tie_word_embeddings", bool, False),
    )


class Block(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.head_size = shape.head_size
        self.attention_norm = RMSNorm(shape.width, shape.norm_eps)
        self.query = Linear(shape.width, shape.heads * shape.head_size)
        self.key = Linear(shape.width, shape.key_heads * shape.head_size)
        self.value = Linear(shape.width, shape.key_heads * shape.head_size)
        self.output = Linear(shape.heads * shape.head_size, shape.width)
        self.rotary = Rotary(shape.head_size, shape.rope_theta)
        self.attend = PackedAttention()
        self.mlp_norm = RMSNorm(shape.width, shape.norm_eps)
        self.mlp = GatedMLP(shape.width, shape.inner)

    def forward(self, x: Tensor, batch: Batch, rows: Tensor | None) -> Tensor:
        """[tokens, width] -> [tokens, width], or in the last block only the scored `rows`."""
        projected = project(x, self.query, self.key, self.value, norm=self.attention_norm)
        query, key, value = (part.unflatten(1, (-1, self.head_size)) for part in projected)  # [tokens, heads, size]
        mixed = self.attend(self.rotary(query, batch), self.rotary(key, batch), value, batch)
        if rows is not None:
            x, mixed = x[rows], mixed[rows]
        x = x + self.output(mixed)
        return x + self.mlp(x, self.mlp_norm)


class Transformer(PackedModel):
    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.embedding = nn.Embedding(shape.vocabulary, shape.width)
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.norm = RMSNorm(shape.width, shape.norm_eps)
        self.head = Linear(shape.width, shape.vocabulary)

    def parts(self) -> Parts:
        return Parts(self.embedding, self.blocks, self.norm, self.head)
