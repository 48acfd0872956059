"""The building blocks of the fast path, for plugins that write their own model."""

from lora_kit.batch import Attached, Batch, KeyValueCache, Segment, Span, dense_mask, open_blocks, pack
from lora_kit.common.devices import to_device
from lora_kit.layers.attention import PackedAttention
from lora_kit.layers.config import ConfigReader
from lora_kit.layers.experts import Experts, FusedExperts
from lora_kit.layers.linear import GatedMLP, Linear, NF4Linear
from lora_kit.layers.llama import LlamaAttention, LlamaBlock, LlamaModel
from lora_kit.layers.llama_shape import LlamaShape
from lora_kit.layers.loading import load_packed, load_text_model
from lora_kit.layers.loss import chunked_cross_entropy
from lora_kit.layers.nf4 import NF4Weight
from lora_kit.layers.norm import RMSNorm, bare_norm, rms_norm
from lora_kit.layers.packed_model import PackedModel, Parts, Shape
from lora_kit.layers.projection import Projection, gated_mlp, project
from lora_kit.layers.rotary import Rotary
from lora_kit.layers.routing import SoftmaxMixture
from lora_kit.layers.weights import check_tensor_problems

__all__ = [
    "PackedModel", "Parts", "Shape", "LlamaModel", "LlamaBlock", "LlamaAttention", "LlamaShape", "SoftmaxMixture",
    "ConfigReader", "load_packed", "load_text_model", "check_tensor_problems",
    "Batch", "Attached", "Segment", "Span", "KeyValueCache", "pack", "open_blocks", "dense_mask", "to_device",
    "PackedAttention", "Rotary", "RMSNorm", "bare_norm", "rms_norm", "Experts", "FusedExperts",
    "chunked_cross_entropy",
    "Linear", "NF4Linear", "NF4Weight", "Projection", "GatedMLP", "gated_mlp", "project",
]  # fmt: skip
