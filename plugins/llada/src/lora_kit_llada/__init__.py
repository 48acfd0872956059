"""LLaDA and LLaDA 1.5: one architecture with full attention, predicting each token in its own place."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

from lora_kit import LoraKitError
from lora_kit.plugin import Backbone, Loaded, LoadRequest, LoraTargets, ParallelPlan, hookimpl
from lora_kit.plugin.packed import checkpointing, hidden_hook, mask_format  # noqa: F401

if TYPE_CHECKING:
    from lora_kit.layers import PackedModel

LLADA = Backbone(
    name="llada1",
    hub_id="GSAI-ML/LLaDA-8B-Instruct",
    model_types=("llada",),
    mask_token="<|mdm_mask|>",
    end_tokens=("<|eot_id|>",),
    toy_config={
        "model_type": "llada",
        "block_type": "llama",
        "layer_norm_type": "rms",
        "activation_type": "silu",
        "rope": True,
        "vocab_size": 320,
        "d_model": 64,
        "mlp_hidden_size": 128,
        "n_layers": 2,
        "n_heads": 4,
        "weight_tying": False,
        "rms_norm_eps": 1e-5,
        "rope_theta": 5e5,
    },
    defaults={"block_length": 32, "threshold": 0.9},
)
ROLES = {
    "q_proj": "query",
    "k_proj": "key",
    "v_proj": "value",
    "attn_out": "output",
    "ff_proj": "gate",
    "up_proj": "up",
    "ff_out": "down",
}


@hookimpl
def backbones() -> list[Backbone]:
    return [LLADA, dataclasses.replace(LLADA, name="llada15", hub_id="GSAI-ML/LLaDA-1.5")]


@hookimpl
def load(backbone: Backbone, request: LoadRequest) -> Loaded:
    from lora_kit.layers import ConfigReader, load_packed
    from lora_kit_llada.model import LLaDA, read_shape

    if request.source.config.get("num_experts"):
        raise LoraKitError(
            f"{request.source.name} is a LLaDA-MoE model, a family that is not supported yet: it shares only its "
            "model_type with LLaDA. Use a LLaDA, LLaDA 1.5 or LLaDA2 checkpoint."
        )
    shape = read_shape(ConfigReader(request.source, backbone.name))
    return load_packed(lambda: LLaDA(shape), request, max_length=request.source.config.get("max_sequence_length"))


@hookimpl
def lora_config() -> LoraTargets:
    from peft import LoraConfig

    in_blocks = rf".*\.blocks\.\d+\.({'|'.join(ROLES)})"  # the head is called ff_out too
    return LoraTargets(config=LoraConfig(r=16, lora_alpha=32, target_modules=in_blocks), roles=ROLES)


@hookimpl
def parallel_plan(module: PackedModel) -> ParallelPlan:
    return ParallelPlan.from_roles(ROLES, counts={"key-value heads": module.shape.key_heads})
