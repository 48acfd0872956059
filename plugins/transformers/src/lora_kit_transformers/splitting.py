"""Tensor parallelism, for the architectures whose attention and MLP are known to survive it."""

from typing import Any

from lora_kit.layers import PackedModel
from lora_kit.plugin import ParallelPlan
from lora_kit.plugin.packed import LLAMA_ROLES
from lora_kit_transformers.roles import ROLES

# Others may normalise across heads, interleave a fused matrix or keep further values for each head.
MODEL_TYPES = (
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "gemma",
    "gemma2",
    "gpt2",
    "bert",
    "roberta",
    "modernbert",
    "t5",
    "bart",
)
_SIZES_OF_ALL_HEADS = ("split_size", "n_heads", "inner_dim")  # attributes that attention modules reshape by


def plan(module: Any) -> ParallelPlan | None:
    if isinstance(module, PackedModel):
        return ParallelPlan.from_roles(LLAMA_ROLES, counts={"key-value heads": module.shape.key_heads})
    config = module.config
    if config.model_type not in MODEL_TYPES:
        return None

    def adjust(degree: int) -> None:
        for child in module.modules():
            for name in set(_SIZES_OF_ALL_HEADS) & vars(child).keys():
                setattr(child, name, getattr(child, name) // degree)

    key_heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    return ParallelPlan.from_roles(
        ROLES | {"relative_attention_bias": "query"},  # T5's has a value for each head
        fused={ending: (1,) * len(roles) for ending, roles in ROLES.items() if isinstance(roles, tuple)},
        counts={"key-value heads": key_heads, "decoder heads": getattr(config, "decoder_attention_heads", key_heads)},
        adjust=adjust,
    )
