"""Each type has its parent's config, tensors and arithmetic."""

from dataclasses import dataclass

from lora_kit.layers import ConfigReader, LlamaBlock, LlamaShape


@dataclass(frozen=True, kw_only=True)
class A2DShape(LlamaShape):
    qk_norm: bool


def read_shape(config: ConfigReader) -> A2DShape:
    parent = config.values.get("model_type", "").removeprefix("a2d-")
    biases = {"qkv_bias": True, "output_bias": False} if parent == "qwen2" else {}
    shape = A2DShape.read(config, "intermediate_size", qk_norm=parent == "qwen3", **biases)
    config.report_unread("layer_types", "max_window_layers", "sliding_window", "pretraining_tp")
    return shape


def make_block(shape: A2DShape) -> LlamaBlock:
    return shape.block(qk_norm=shape.qk_norm)
