"""The LLaDA model, under the Hub's tensor names."""

from torch import Tensor, nn

from lora_kit.layers import (
    Batch,
    ConfigReader,
    Linear,
    PackedAttention,
    PackedModel,
    Parts,
    RMSNorm,
    Rotary,
    Shape,
    gated_mlp,
    project,
)

_MUST_BE_OFF = (
    *("alibi", "attention_layer_norm", "bias_for_layer_norm", "include_bias", "include_qkv_bias", "input_emb_norm"),
    *("multi_query_attention", "scale_logits", "weight_tying"),
)
_HARMLESS = (  # for features that are off, for initialising, or for choosing a kernel
    *("alibi_bias_max", "attention_layer_norm_with_affine", "max_sequence_length", "flash_attention", "precision"),
    *("init_cutoff_factor", "init_device", "init_fn", "init_std"),
)


def read_shape(config: ConfigReader) -> Shape:
    config.require(block_type=("llama",), layer_norm_type=("rms",), activation_type=("silu",))
    config.require(rope=(True,), layer_norm_with_affine=(True,), rope_full_precision=(True,), block_group_size=(1,))
    config.require(clip_qkv=(), quantization_config=(), **dict.fromkeys(_MUST_BE_OFF, (False,)))
    width = config.get("d_model", int)
    heads, key_heads = config.heads("n_heads", "n_kv_heads")
    shape = Shape(
        vocabulary=config.get("embedding_size", int, config.get("vocab_size", int)),
        width=width,
        inner=config.get("mlp_hidden_size", int, width * config.get("mlp_ratio", int, 4)),
        layers=config.get("n_layers", int),
        heads=heads,
        key_heads=key_heads,
        head_size=width // heads,
        norm_eps=config.get("rms_norm_eps", float, 1e-5),
        rope_theta=float(config.rope()["rope_theta"]),
        tied_head=False,
    )
    config.report_unread(*_HARMLESS)
    return shape


class Block(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.head_size = shape.head_size
        self.attn_norm = RMSNorm(shape.width, shape.norm_eps)
        self.q_proj = Linear(shape.width, shape.width)
        self.k_proj = Linear(shape.width, shape.key_heads * shape.head_size)
        self.v_proj = Linear(shape.width, shape.key_heads * shape.head_size)
        self.attn_out = Linear(shape.width, shape.width)
        self.ff_norm = RMSNorm(shape.width, shape.norm_eps)
        self.ff_proj = Linear(shape.width, shape.inner)
        self.up_proj = Linear(shape.width, shape.inner)
        self.ff_out = Linear(shape.inner, shape.width)
        self.rotary = Rotary(shape.head_size, shape.rope_theta)
        self.attend = PackedAttention()

    def forward(self, x: Tensor, batch: Batch, rows: Tensor | None) -> Tensor:
        """[tokens, width] -> [tokens or rows, width]"""
        projected = project(x, self.q_proj, self.k_proj, self.v_proj, norm=self.attn_norm)
        query, key, value = (part.unflatten(1, (-1, self.head_size)) for part in projected)  # [tokens, heads, size]
        mixed = self.attend(self.rotary(query, batch), self.rotary(key, batch), value, batch)
        if rows is not None:
            x, mixed = x[rows], mixed[rows]
        x = x + self.attn_out(mixed)
        return x + gated_mlp(x, self.ff_proj, self.up_proj, self.ff_out, norm=self.ff_norm)


class LLaDA(PackedModel):
    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        transformer = nn.ModuleDict(
            {
                "wte": nn.Embedding(shape.vocabulary, shape.width),
                "blocks": nn.ModuleList(Block(shape) for _ in range(shape.layers)),
                "ln_f": RMSNorm(shape.width, shape.norm_eps),
                "ff_out": Linear(shape.width, shape.vocabulary),
            }
        )
        self.model = nn.ModuleDict({"transformer": transformer})

    def parts(self) -> Parts:
        return Parts(*self.model["transformer"].children())
