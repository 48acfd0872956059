"""Fast-dLLM v2: Qwen2's architecture with block-causal attention, predicting each token one position early."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

from lora_kit.plugin import Backbone, Loaded, LoadRequest, LoraTargets, Method, ParallelPlan, hookimpl
from lora_kit.plugin.packed import LLAMA_ROLES, checkpointing, hidden_hook, mask_format  # noqa: F401

if TYPE_CHECKING:
    from lora_kit.layers import PackedModel

FAST_DLLM = Backbone(
    name="fast-dllm",
    hub_id="Efficient-Large-Model/Fast_dLLM_v2_7B",
    model_types=("Fast_dLLM_Qwen",),
    pattern="block-causal",
    block_size=32,
    block_size_key="bd_size",
    fills_last_block=False,
    shift=1,
    mask_token="|<MASK>|",
    end_tokens=("<|im_end|>",),
    toy_config={
        "model_type": "Fast_dLLM_Qwen",
        "vocab_size": 320,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "rope_theta": 1e6,
        "bd_size": 16,
    },
    # In a range whose ends sum to 1, a mask's complement is exactly the other tokens.
    defaults={"threshold": 0.9, "weighting": "none", "complementary": True, "min_noise": 0.001, "max_noise": 0.999},
)


@hookimpl
def backbones() -> list[Backbone]:
    return [FAST_DLLM]


@hookimpl
def load(request: LoadRequest) -> Loaded:
    from lora_kit.layers import ConfigReader, LlamaModel, LlamaShape, load_packed

    config = ConfigReader(request.source, FAST_DLLM.name)
    config.require(model_type=FAST_DLLM.model_types)
    if not (block_size := config.get("bd_size", int)):
        raise config.refusal("bd_size")
    shape = LlamaShape.read(config, qkv_bias=True, output_bias=False)
    config.report_unread("layer_types", "max_window_layers", "sliding_window", "conplemenrary_mask")  # as they spell it
    return dataclasses.replace(load_packed(lambda: LlamaModel(shape, LlamaShape.block), request), block_size=block_size)


@hookimpl
def lora_config() -> LoraTargets:
    from peft import LoraConfig

    return LoraTargets(config=LoraConfig(r=16, lora_alpha=32, target_modules=r".*_proj"), roles=LLAMA_ROLES)


@hookimpl
def parallel_plan(module: PackedModel) -> ParallelPlan:
    return ParallelPlan.from_roles(LLAMA_ROLES, counts={"key-value heads": module.shape.key_heads})


@hookimpl
def objective() -> Method:
    return Method("noise-by-block", f"{__name__}.loss:NoiseByBlock", "lora_kit.commands:NoiseSettings")


@hookimpl
def decoders() -> list[Method]:
    return [Method("sub-blocks", f"{__name__}.decoder:SubBlockDecoder", default=True)]
