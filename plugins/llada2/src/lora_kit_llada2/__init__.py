"""LLaDA2: a mixture of experts with block-causal attention."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

from lora_kit.plugin import Backbone, Loaded, LoadRequest, LoraTargets, Method, ParallelPlan, hookimpl
from lora_kit.plugin.packed import checkpointing, hidden_hook, mask_format  # noqa: F401
from lora_kit_llada2.versions import check_version, edit_tokens, routes_by_block

if TYPE_CHECKING:
    from lora_kit.layers import PackedModel
    from lora_kit.sources import Source

LLADA2 = Backbone(
    name="llada2",
    hub_id="inclusionAI/LLaDA2.0-mini",
    model_types=("llada2_moe",),
    pattern="block-causal",
    block_size=32,
    mask_token="<|mask|>",
    end_tokens=("<|role_end|>",),
    toy_config={
        "model_type": "llada2_moe",
        "vocab_size": 320,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "partial_rotary_factor": 0.5,
        "rope_theta": 6e5,
        "rms_norm_eps": 1e-6,
        "first_k_dense_replace": 1,
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "n_group": 2,
        "topk_group": 1,
        "num_shared_experts": 1,
        "moe_intermediate_size": 32,
        "routed_scaling_factor": 2.5,
    },
    defaults={"threshold": 0.95},
)
ROLES: dict[str, str | tuple[str, ...]] = {
    r"experts\.\d+\.\w+": "experts",
    "query_key_value": ("query", "key", "value"),
    "dense": "output",
    "gate_proj": "gate",
    "up_proj": "up",
    "down_proj": "down",
}


@hookimpl
def backbones() -> list[Backbone]:
    return [LLADA2]


@hookimpl
def load(request: LoadRequest) -> Loaded:
    from lora_kit.layers import ConfigReader, load_packed
    from lora_kit_llada2.model import LLaDA2
    from lora_kit_llada2.shape import BlockRoutedShape, read_shape

    check_version(request.source.config, request.source.name)
    shape = read_shape(ConfigReader(request.source, LLADA2.name))
    loaded = load_packed(lambda: LLaDA2(shape), request)
    if not isinstance(shape, BlockRoutedShape):
        return loaded
    barred = frozenset(edit_tokens(request.source.config))
    return dataclasses.replace(loaded, block_size=shape.routing_block, barred=barred)


@hookimpl
def lora_config() -> LoraTargets:
    from peft import LoraConfig

    unrouted = r".*\.(query_key_value|dense|(mlp|shared_experts)\.(gate|up|down)_proj)"
    return LoraTargets(config=LoraConfig(r=16, lora_alpha=32, target_modules=unrouted), roles=ROLES)


@hookimpl
def objective() -> Method:
    # Checkpoints know it by the name of core's loss, which it is without --corruption.
    return Method("Supervised", f"{__name__}.corruption:WithCorruption", f"{__name__}.options:CorruptionSettings")


@hookimpl
def decoders(source: Source | None) -> list[Method]:
    is_2_1 = bool(source and source.name.lower().startswith("inclusionai/llada2.1-"))  # its config is LLaDA2.0's
    is_2_2, options = bool(source and routes_by_block(source.config)), f"{__name__}.options"
    return [
        Method("editing", f"{__name__}.editing:EditingDecoder", f"{options}:EditingSettings", is_2_1),
        Method("levenshtein", f"{__name__}.levenshtein:LevenshteinDecoder", f"{options}:LevenshteinSettings", is_2_2),
    ]


@hookimpl
def parallel_plan(module: PackedModel) -> ParallelPlan:
    heads, key_heads = module.shape.heads, module.shape.key_heads
    fused = {"query_key_value": (heads, key_heads, key_heads)}
    return ParallelPlan.from_roles(ROLES, fused=fused, counts={"key-value heads": key_heads})
