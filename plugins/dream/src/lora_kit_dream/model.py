"""The Dream model, under the Hub's tensor names, which are Llama's."""

from lora_kit.layers import GatedMLP, LlamaAttention, LlamaBlock, LlamaModel
from lora_kit_dream.shape import DreamShape


def make_block(shape: DreamShape) -> LlamaBlock:
    attention = LlamaAttention(shape, shape.rotary(), biases="qkv" * shape.qkv_bias + "o" * shape.output_bias)
    return LlamaBlock(shape, attention, GatedMLP(shape.width, shape.inner, shape.mlp_bias))


class Dream(LlamaModel):
    def __init__(self, shape: DreamShape) -> None:
        super().__init__(shape, make_block)
