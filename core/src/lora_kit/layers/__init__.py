"""The building blocks of the fast path, for plugins that write their own model."""

from typing import TYPE_CHECKING, Any

from lora_kit.batch import Attached, Batch, KeyValueCache, Segment, Span, dense_mask, open_blocks, pack
from lora_kit.common.devices import free_memory, to_device
from lora_kit.layers.attention import PackedAttention
from lora_kit.layers.elementwise import Steps
from lora_kit.layers.experts import Experts, FusedExperts
from lora_kit.layers.grouped_products import GroupedKernel
from lora_kit.layers.kernels import Kernels, Pass
from lora_kit.layers.linear import GatedMLP, Linear, NF4Linear
from lora_kit.layers.loading import load_packed
from lora_kit.layers.loss import chunk_rows, chunked_cross_entropy
from lora_kit.layers.nf4 import NF4Weight
from lora_kit.layers.norm import RMSNorm, bare_norm, rms_norm
from lora_kit.layers.packed_model import PackedModel, Parts, Shape
from lora_kit.layers.projection import Projection, gated_mlp, project
from lora_kit.layers.rotary import Rotary
from lora_kit.layers.weights import check_tensor_problems
from lora_kit.plugin.methods import built_in

if TYPE_CHECKING:
    from lora_kit.builtin.blocks.offered import *
else:

    def __getattr__(name: str) -> Any:
        if name in __all__:  # made of the names above, so no part of the kernel
            return built_in(f"blocks.offered:{name}")
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")


__all__ = [
    "PackedModel", "Parts", "Shape", "LlamaModel", "LlamaBlock", "LlamaAttention", "LlamaShape", "SoftmaxMixture",
    "ConfigReader", "load_packed", "load_text_model", "check_tensor_problems",
    "Batch", "Attached", "Segment", "Span", "KeyValueCache", "pack", "open_blocks", "dense_mask", "to_device",
    "PackedAttention", "Rotary", "RMSNorm", "bare_norm", "rms_norm", "Experts", "FusedExperts",
    "chunked_cross_entropy", "chunk_rows", "free_memory", "Kernels", "Steps", "GroupedKernel", "Pass",
    "Linear", "NF4Linear", "NF4Weight", "Projection", "GatedMLP", "gated_mlp", "project",
]  # fmt: skip
