"""The released backbone. Every command imports this module, so torch is imported only inside hooks."""

from typing import Any

from lora_kit.plugin import Backbone, Loaded, LoadRequest, LoraTargets, ParallelPlan, hookimpl
from lora_kit.plugin.packed import checkpointing, hidden_hook, mask_format  # noqa: F401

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
    "q_proj": "query",
    "k_proj": "key",
    "v_proj": "value",
    "o_proj": "output",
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

    from .model import build, read_shape

    shape = read_shape(ConfigReader(request.source, BACKBONE.name))
    return load_packed(lambda: build(shape), request)


@hookimpl
def lora_config() -> LoraTargets:
    from peft import LoraConfig

    return LoraTargets(config=LoraConfig(r=16, lora_alpha=32, target_modules=list(ROLES)), roles=ROLES)


@hookimpl
def parallel_plan(module: Any) -> ParallelPlan:
    return ParallelPlan.from_roles(ROLES, counts={"key-value heads": module.shape.key_heads})
