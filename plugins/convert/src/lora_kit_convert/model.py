"""How Mistral, Qwen2 and Qwen3 differ from Llama."""

from dataclasses import dataclass

from lora_kit.layers import ConfigReader, LlamaBlock, LlamaShape


@dataclass(frozen=True, kw_only=True)
class CausalShape(LlamaShape):
    qk_norm: bool


def read_shape(config: ConfigReader) -> CausalShape:
    kind = config.values.get("model_type")
    biases = {"qkv_bias": True, "output_bias": False} if kind == "qwen2" else {}
    shape = CausalShape.read(config, "intermediate_size", qk_norm=kind == "qwen3", **biases)
    config.report_unread("layer_types", "max_window_layers", "sliding_window", "pretraining_tp", "is_llama_config")
    return shape


def longest_sequence(config: ConfigReader) -> int | None:
    """Within its length, Mistral's sliding window hides nothing. The other families do not use that key."""
    implied = 0 if "sliding_window" in config.values else 4096  # as in transformers, where only null turns it off
    window = config.get("sliding_window", int, implied) if config.values.get("model_type") == "mistral" else 0
    return min(filter(None, [window, config.get("max_position_embeddings", int, 0)]), default=None)


def make_block(shape: CausalShape) -> LlamaBlock:
    return shape.block(qk_norm=shape.qk_norm)
