"""The released backbone. Every command imports this module, so torch is imported only inside hooks."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from lora_kit.plugin import Backbone, Loaded, LoadRequest, LoraTargets, MaskFormat, ParallelPlan, hookimpl

if TYPE_CHECKING:
    from torch import Tensor

    from lora_kit.layers import PackedModel

BACKBONE = Backbone(
    name="released",
    model_types=("released",),  # as in your config.json
    pattern="full",
    mask_token="<|mask|>",
    toy_config={
        "model_type": "released",
        "vocab_size": 320,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    },
)
ROLES = {
    "query": "query",
    "key": "key",
    "value": "value",
    "output": "output",
    "gate_proj": "gate",
    "up_proj": "up",
    "down_proj": "down",
}


@hookimpl
def backbones() -> list[Backbone]:
    return [BACKBONE]


@hookimpl
def load(request: LoadRequest) -> Loaded:
    from lora_kit.layers import ConfigReader, load_packed

    from .model import Transformer, read_shape

    shape = read_shape(ConfigReader(request.source, BACKBONE.name))
    return load_packed(lambda: Transformer(shape), request)


@hookimpl
def lora_config() -> LoraTargets:
    from peft import LoraConfig

    return LoraTargets(config=LoraConfig(r=16, lora_alpha=32, target_modules=list(ROLES)), roles=ROLES)


@hookimpl
def mask_format() -> MaskFormat:
    return "packed"


@hookimpl
def hidden_hook(module: PackedModel) -> Callable[..., Tensor]:
    return module.hidden_states


@hookimpl
def checkpointing(module: PackedModel, options: Mapping[str, Any]) -> bool:
    return module.checkpoint_blocks(options)


@hookimpl
def parallel_plan(module: PackedModel) -> ParallelPlan:
    return ParallelPlan.from_roles(ROLES, counts={"key-value heads": module.shape.key_heads})
