"""Reads a Dream, Qwen2 or Llama config."""

import math
from dataclasses import dataclass

from torch import Tensor

from lora_kit.layers import ConfigReader, Rotary, Shape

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
class DreamShape(Shape):
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    llama3_scaling: tuple[float, ...]

    def rotary(self) -> Rotary:
        return (Llama3Rotary if self.llama3_scaling else Rotary)(self.head_size, self.rope_theta, *self.llama3_scaling)


def read_shape(config: ConfigReader) -> DreamShape:
    # Other types can share these tensor names and still scale or normalise differently.
    config.require(model_type=("Dream", "qwen2", "llama", "mistral"))
    config.require(hidden_act=("silu",), use_mrope=(False,), use_sliding_window=(False,), rope_interleaved=(False,))
    config.require(quantization_config=())
    is_qwen = config.values.get("model_type") in ("Dream", "qwen2")
    if not is_qwen:
        config.require(sliding_window=())
    rope = config.rope("llama3")
    if rope["partial_rotary_factor"] != 1:
        raise config.refusal("partial_rotary_factor")
    llama_bias = config.get("attention_bias", bool, False)
    if set(config.values.get("layer_types") or ()) - {"full_attention"}:
        raise config.refusal("layer_types")
    shape = DreamShape(
        **vars(config.shape("llama3")),
        qkv_bias=is_qwen or llama_bias,
        output_bias=llama_bias and not is_qwen,
        mlp_bias=config.get("mlp_bias", bool, False),
        llama3_scaling=tuple(float(rope[key]) for key in _LLAMA3_KEYS) if rope["rope_type"] == "llama3" else (),
    )
    config.report_unread("layer_types", "max_window_layers", "sliding_window", "pretraining_tp", "is_llama_config")
    return shape
