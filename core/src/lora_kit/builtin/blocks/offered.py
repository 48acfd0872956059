"""The names that `lora_kit.layers` takes from here."""

from lora_kit.builtin.blocks.config import ConfigReader
from lora_kit.builtin.blocks.llama import LlamaAttention, LlamaBlock, LlamaModel
from lora_kit.builtin.blocks.llama_shape import LlamaShape, load_text_model
from lora_kit.builtin.blocks.routing import SoftmaxMixture

__all__ = [
    "ConfigReader",
    "LlamaAttention",
    "LlamaBlock",
    "LlamaModel",
    "LlamaShape",
    "SoftmaxMixture",
    "load_text_model",
]
