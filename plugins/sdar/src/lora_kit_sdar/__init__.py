"""SDAR: Qwen3's architecture, dense or a mixture of experts, with block-causal attention."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

from lora_kit.plugin import Backbone, Loaded, LoadRequest, LoraTargets, ParallelPlan, hookimpl
from lora_kit.plugin.packed import LLAMA_ROLES, checkpointing, hidden_hook, mask_format  # noqa: F401

if TYPE_CHECKING:
    from lora_kit.layers import PackedModel

SDAR = Backbone(
    name="sdar",
    hub_id="JetLM/SDAR-8B-Chat",
    model_types=("sdar", "sdar_moe"),
    pattern="block-causal",
    block_size=4,
    block_size_key="block_size",
    mask_token="<|MASK|>",
    end_tokens=("<|im_end|>",),
    toy_config={
        "model_type": "sdar",
        "vocab_size": 320,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 24,
        "rope_theta": 1e6,
    },
    defaults={"threshold": 0.85},
)


@hookimpl
def backbones() -> list[Backbone]:
    return [SDAR]


@hookimpl
def load(request: LoadRequest) -> Loaded:
    from lora_kit.layers import ConfigReader, LlamaModel, load_packed
    from lora_kit_sdar.model import make_block, read_block_size, read_shape

    config = ConfigReader(request.source, SDAR.name)
    config.require(model_type=SDAR.model_types)
    block_size, shape = read_block_size(config, request.source.name), read_shape(config)
    return dataclasses.replace(load_packed(lambda: LlamaModel(shape, make_block), request), block_size=block_size)


@hookimpl
def lora_config() -> LoraTargets:
    from peft import LoraConfig

    unrouted = r".*\.(self_attn|mlp)\.\w+_proj"
    return LoraTargets(config=LoraConfig(r=16, lora_alpha=32, target_modules=unrouted), roles=LLAMA_ROLES)


@hookimpl
def parallel_plan(module: PackedModel) -> ParallelPlan:
    return ParallelPlan.from_roles(LLAMA_ROLES, counts={"key-value heads": module.shape.key_heads})
