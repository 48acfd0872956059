"""Nemotron-Labs-Diffusion: a causal model that also fills one open block of masks at a time."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

from lora_kit.plugin import Backbone, Loaded, LoadRequest, LoraTargets, Method, ParallelPlan, hookimpl
from lora_kit.plugin.packed import LLAMA_ROLES, checkpointing, hidden_hook, mask_format  # noqa: F401

if TYPE_CHECKING:
    from lora_kit.layers import PackedModel

NEMOTRON = Backbone(
    name="nemotron",
    hub_id="nvidia/Nemotron-Labs-Diffusion-8B",
    model_types=("nemotron_labs_diffusion",),
    pattern="open-block",
    block_size=32,
    block_size_key="block_size",
    mask_token="<SPECIAL_100>",
    end_tokens=("<|im_end|>",),
    toy_config={
        "model_type": "nemotron_labs_diffusion",
        "vocab_size": 320,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "rms_norm_eps": 1e-5,
        "block_size": 8,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e6,
            "factor": 16.0,
            "original_max_position_embeddings": 64,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "llama_4_scaling_beta": 0.1,
        },
    },
    defaults={"threshold": 0.9},
)


@hookimpl
def backbones() -> list[Backbone]:
    return [NEMOTRON]


@hookimpl
def load(request: LoadRequest) -> Loaded:
    from lora_kit.layers import ConfigReader, load_packed
    from lora_kit_nemotron.model import Nemotron
    from lora_kit_nemotron.shape import read_shape

    config = ConfigReader(request.source, NEMOTRON.name)
    block_size, shape = config.get("block_size", int, NEMOTRON.block_size), read_shape(config)
    return dataclasses.replace(load_packed(lambda: Nemotron(shape), request), block_size=block_size)


@hookimpl
def lora_config() -> LoraTargets:
    from peft import LoraConfig

    return LoraTargets(config=LoraConfig(r=16, lora_alpha=32, target_modules=r".*_proj"), roles=LLAMA_ROLES)


@hookimpl
def parallel_plan(module: PackedModel) -> ParallelPlan:
    return ParallelPlan.from_roles(LLAMA_ROLES, counts={"key-value heads": module.shape.key_heads})


@hookimpl
def objective() -> Method:
    return Method("joint", f"{__name__}.joint_loss:JointLoss", f"{__name__}.options:JointOptions")


@hookimpl
def decoders() -> list[Method]:
    return [
        Method("seeded", f"{__name__}.decoder:SeededDecoder", default=True),
        Method("self-speculation", f"{__name__}.speculation:SelfSpeculation"),
    ]
