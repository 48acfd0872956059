"""The model. Its modules' names are the checkpoint's tensor names: here Llama's. For others, subclass `PackedModel`."""

from lora_kit.layers import ConfigReader, LlamaAttention, LlamaBlock, LlamaModel, Shape


def read_shape(config: ConfigReader) -> Shape:
    config.require(hidden_act=("silu",))  # refuse by name whatever the model below does not build
    return config.shape()


def build(shape: Shape) -> LlamaModel:
    return LlamaModel(shape, lambda shape: LlamaBlock(shape, LlamaAttention(shape, qk_norm=False, biases="")))
