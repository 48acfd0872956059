"""What a config under Llama's keys can ask for besides its sizes: biases and scaled rotary positions."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

from torch import Tensor, nn

from lora_kit.builtin.blocks.config import ConfigReader
from lora_kit.builtin.blocks.llama import LlamaAttention, LlamaBlock, LlamaModel
from lora_kit.layers import GatedMLP, Rotary, Shape, load_packed
from lora_kit.plugin import Loaded, LoadRequest

_LLAMA3_KEYS = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")


@dataclass(frozen=True)
class Llama3Rotary(Rotary):
    """Llama 3.1's scaling: slow frequencies are divided by `factor`, fast ones kept, and those between blended."""

    factor: float
    slow_turns: float
    fast_turns: float
    original_length: float

    def frequencies(self) -> Tensor:
        plain = super().frequencies()
        turns = plain * self.original_length / (2 * math.pi)
        kept = ((turns - self.slow_turns) / (self.fast_turns - self.slow_turns)).clamp(0, 1)
        return plain * (kept + (1 - kept) / self.factor)


@dataclass(frozen=True, kw_only=True)
class LlamaShape(Shape):
    """The sizes, biases and rope scaling of a config under Llama's keys."""

    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    llama3_scaling: tuple[float, ...]

    @classmethod
    def read(cls, config: ConfigReader, inner_key: str = "intermediate_size", **own: Any) -> Self:
        """`own` holds a subclass's fields, and any that the family fixes. `sliding_window` is the caller's to read."""
        config.require(hidden_act=("silu",), use_mrope=(False,), use_sliding_window=(False,), rope_interleaved=(False,))
        config.require(quantization_config=())
        rope = config.rope("llama3")
        if rope["partial_rotary_factor"] != 1:
            raise config.refusal("partial_rotary_factor")
        kinds = config.values.get("layer_types") or []
        if not isinstance(kinds, list | tuple) or any(kind != "full_attention" for kind in kinds):
            raise config.refusal("layer_types")
        bias = config.get("attention_bias", bool, False)
        scaling = _llama3_scaling(config) if rope["rope_type"] == "llama3" else ()
        found = {"qkv_bias": bias, "output_bias": bias, "mlp_bias": config.get("mlp_bias", bool, False)}
        return cls(**vars(config.shape("llama3", inner_key=inner_key)), llama3_scaling=scaling, **found | own)

    def block(self, *, qk_norm: bool = False, mlp: nn.Module | None = None) -> LlamaBlock:
        rotary = (Llama3Rotary if self.llama3_scaling else Rotary)(
            self.head_size, self.rope_theta, *self.llama3_scaling
        )
        attention = LlamaAttention(self, rotary, qk_norm=qk_norm, biases="qkv" * self.qkv_bias + "o" * self.output_bias)
        return LlamaBlock(self, attention, mlp or GatedMLP(self.width, self.inner, self.mlp_bias))


def load_text_model(config: ConfigReader, request: LoadRequest) -> Loaded:
    """As `load_packed`, for a `LlamaModel` that a checkpoint has as `model.text_model`, beside its vision tower."""
    (text := config.section("text_config")).require(model_type=("llama",))
    shape = replace(LlamaShape.read(text), tied_head=config.get("tie_word_embeddings", bool, False))
    return load_packed(
        lambda: LlamaModel(shape, LlamaShape.block, "text_model"),
        request,
        max_length=text.get("max_position_embeddings", int, 0) or None,
        unused=[r"^model\.(?!text_model\.)"],
    )


def _llama3_scaling(config: ConfigReader) -> tuple[float, ...]:
    table = config.section("rope_scaling" if config.values.get("rope_scaling") else "rope_parameters")
    for key in (key for key in _LLAMA3_KEYS if not table.get(key, float)):
        raise table.refusal(key)
    return tuple(table.get(key, float) for key in _LLAMA3_KEYS)
