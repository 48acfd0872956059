"""The building blocks of the fast path, for plugins that write their own model."""

from lora_kit.layers.attention import PackedAttention
from lora_kit.layers.batch import Batch, Segment, Span, pack
from lora_kit.layers.config import ConfigReader
from lora_kit.layers.experts import Experts
from lora_kit.layers.linear import GatedMLP, Linear, NF4Linear
from lora_kit.layers.loading import load_packed
from lora_kit.layers.loss import chunked_cross_entropy
from lora_kit.layers.nf4 import NF4Weight
from lora_kit.layers.norm import RMSNorm
from lora_kit.layers.packed_model import PackedModel, Parts, Shape
from lora_kit.layers.projection import gated_mlp, project
from lora_kit.layers.rotary import Rotary
from lora_kit.layers.weights import check_tensor_problems

__all__ = [
    "Batch",
    "ConfigReader",
    "Experts",
    "GatedMLP",
    "Linear",
    "NF4Linear",
    "NF4Weight",
    "PackedAttention",
    "PackedModel",
    "Parts",
    "RMSNorm",
    "Rotary",
    "Segment",
    "Shape",
    "Span",
    "check_tensor_problems",
    "chunked_cross_entropy",
    "gated_mlp",
    "load_packed",
    "pack",
    "project",
]
