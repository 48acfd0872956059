"""dllm's converted models: Llama, Qwen2 or Qwen3 without causality. Unlike our own conversions, they have no shift."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

from lora_kit.plugin import Backbone, Loaded, LoadRequest, LoraTargets, Method, ParallelPlan, hookimpl
from lora_kit.plugin.packed import LLAMA_ROLES, checkpointing, hidden_hook, mask_format  # noqa: F401

if TYPE_CHECKING:
    from lora_kit.layers import PackedModel

A2D = Backbone(
    name="a2d",
    hub_id="dllm-hub/Qwen3-0.6B-diffusion-mdlm-v0.1",
    model_types=("a2d-qwen3", "a2d-qwen2", "a2d-llama"),
    name_has="mdlm",
    mask_token="<|mask|>",
    end_tokens=("<|im_end|>", "<|eot_id|>"),
    toy_config={
        "model_type": "a2d-qwen3",
        "vocab_size": 320,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 24,
        "tie_word_embeddings": True,
    },
    defaults={"block_length": 32, "threshold": 0.9},
)
A2D_BLOCK = dataclasses.replace(
    A2D,
    name="a2d-block",
    hub_id="dllm-hub/Qwen3-0.6B-diffusion-bd3lm-v0.1",
    name_has="bd3lm",
    pattern="block-causal",
    block_size=32,
    defaults={"threshold": 0.9},
)
# dllm's code sets it for every chat that does not. Jinja drops the line feed after a tag.
_NO_THINKING = "{% if enable_thinking is not defined %}{% set enable_thinking = false %}{% endif %}\n"


@hookimpl
def backbones() -> list[Backbone]:
    return [A2D, A2D_BLOCK]


@hookimpl
def load(backbone: Backbone, request: LoadRequest) -> Loaded:
    from lora_kit.layers import ConfigReader, LlamaModel, load_packed
    from lora_kit_a2d.model import make_block, read_shape

    config = ConfigReader(request.source, backbone.name)
    config.require(model_type=backbone.model_types)
    shape = read_shape(config)
    loaded = load_packed(lambda: LlamaModel(shape, make_block), request)
    template = loaded.tokenizer.chat_template
    if isinstance(template, str) and "enable_thinking" in template and _NO_THINKING not in template:
        loaded.tokenizer.chat_template = _NO_THINKING + template
    return loaded


@hookimpl
def lora_config() -> LoraTargets:
    from peft import LoraConfig

    return LoraTargets(config=LoraConfig(r=16, lora_alpha=32, target_modules=r".*_proj"), roles=LLAMA_ROLES)


@hookimpl
def parallel_plan(module: PackedModel) -> ParallelPlan:
    return ParallelPlan.from_roles(LLAMA_ROLES, counts={"key-value heads": module.shape.key_heads})


@hookimpl
def decoders(backbone: Backbone) -> list[Method]:
    own = Method("aligned", f"{__name__}.decoder:AlignedDecoder", default=True)
    return [own] if backbone.has_blocks else []
