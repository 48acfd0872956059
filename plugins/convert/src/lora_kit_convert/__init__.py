"""Teaches causal checkpoints diffusion. Each token is still predicted one position early, as they learnt to."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

from lora_kit.plugin import Backbone, Loaded, LoadRequest, LoraTargets, Method, ParallelPlan, hookimpl
from lora_kit.plugin.packed import LLAMA_ROLES, checkpointing, hidden_hook, mask_format  # noqa: F401

if TYPE_CHECKING:
    from lora_kit.layers import PackedModel

DIFFUSION = Backbone(
    name="diffusion",
    converts=("llama", "mistral", "qwen2", "qwen3", "idefics3", "smolvlm"),
    least_tokens=2_000_000,  # ten times what was far too few for short JSON answers
    shift=1,
    mask_token="<|mask|>",
    toy_config={
        "model_type": "qwen3",
        "vocab_size": 320,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "tie_word_embeddings": True,
    },
    defaults={"block_length": 32, "threshold": 0.9},
    gguf_architecture="dream",
)
# Small blocks stay close to the attention that the model knows.
BLOCK_DIFFUSION = dataclasses.replace(
    DIFFUSION, name="block-diffusion", pattern="block-causal", block_size=8, defaults={"threshold": 0.9}
)
# It stays a causal model, so its likelihoods are exact, and its masks only save passes.
CAUSAL_DIFFUSION = dataclasses.replace(
    DIFFUSION,
    name="causal-diffusion",
    pattern="causal",
    least_tokens=20_000,
    shift=0,
    defaults={},
    gguf_architecture=None,
)


@hookimpl
def backbones() -> list[Backbone]:
    return [DIFFUSION, BLOCK_DIFFUSION, CAUSAL_DIFFUSION]


@hookimpl
def load(backbone: Backbone, request: LoadRequest) -> Loaded:
    from lora_kit.layers import ConfigReader, LlamaModel, load_packed, load_text_model
    from lora_kit_convert.model import longest_sequence, make_block, read_shape

    config = ConfigReader(request.source, backbone.name)
    config.require(model_type=backbone.converts)
    if "text_config" in config.values:
        return load_text_model(config, request)
    shape = read_shape(config)
    return load_packed(lambda: LlamaModel(shape, make_block), request, max_length=longest_sequence(config))


@hookimpl
def lora_config() -> LoraTargets:
    from peft import LoraConfig

    config = LoraConfig(r=16, lora_alpha=32, target_modules=r".*_proj", task_type="CAUSAL_LM")
    return LoraTargets(config=config, roles=LLAMA_ROLES)


@hookimpl
def parallel_plan(module: PackedModel) -> ParallelPlan:
    return ParallelPlan.from_roles(LLAMA_ROLES, counts={"key-value heads": module.shape.key_heads})


@hookimpl
def objective(backbone: Backbone) -> Method | None:
    own = Method("text-and-masks", f"{__name__}.loss:TextAndMasks", f"{__name__}.options:MaskOptions")
    return own if backbone.name == CAUSAL_DIFFUSION.name else None


@hookimpl
def decoders(backbone: Backbone) -> list[Method]:
    own = Method("checked", f"{__name__}.decoder:CheckedDecoder", default=True)
    return [own] if backbone.name == CAUSAL_DIFFUSION.name else []
