"""Any causal, masked or encoder-decoder language model that transformers can load."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from lora_kit.plugin import Backbone, Loaded, LoadRequest, LoraTargets, ParallelPlan, hookimpl, packed
from lora_kit_transformers.kinds import WITH_VISION, is_kind

if TYPE_CHECKING:
    from torch import nn

_TOY = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}


@hookimpl
def backbones() -> list[Backbone]:
    return [
        Backbone(
            name="causal-lm",
            pattern="causal",
            fallback_for=functools.partial(is_kind, "causal-lm"),
            toy_config={"model_type": "llama", **_TOY, "num_key_value_heads": 2},
        ),
        Backbone(
            name="masked-lm",
            fallback_for=functools.partial(is_kind, "masked-lm"),
            toy_config={"model_type": "bert", **_TOY},
            defaults={"block_length": 32, "threshold": 0.9, "max_new_tokens": 64},
        ),
        Backbone(
            name="seq2seq-lm",
            pattern="encoder-decoder",
            fallback_for=functools.partial(is_kind, "seq2seq-lm"),
            toy_config={
                "model_type": "t5",
                "vocab_size": 320,
                "d_model": 64,
                "d_kv": 16,
                "d_ff": 128,
                "num_layers": 2,
                "num_heads": 4,
                "feed_forward_proj": "gated-gelu",
                "is_encoder_decoder": True,
                "decoder_start_token_id": 0,
            },
        ),
    ]


@hookimpl
def load(backbone: Backbone, request: LoadRequest) -> Loaded:
    from lora_kit.layers import ConfigReader, load_text_model
    from lora_kit_transformers.loading import load_model

    if backbone.pattern == "causal" and request.source.config.get("model_type") in WITH_VISION:
        return load_text_model(ConfigReader(request.source, backbone.name), request)
    return load_model(backbone, request)


@hookimpl
def mask_format(module: nn.Module) -> str | None:
    return packed.mask_format() if _is_packed(module) else None


@hookimpl
def hidden_hook(module: nn.Module) -> Any:
    return packed.hidden_hook(module) if _is_packed(module) else None


@hookimpl
def checkpointing(module: nn.Module, options: Any) -> bool:
    return _is_packed(module) and packed.checkpointing(module, options)


def _is_packed(module: nn.Module) -> bool:
    from lora_kit.layers import PackedModel

    return isinstance(module, PackedModel)


@hookimpl
def lora_config(backbone: Backbone, module: nn.Module) -> LoraTargets:
    from lora_kit_transformers.roles import lora_targets

    return lora_targets(backbone, module)


@hookimpl
def parallel_plan(module: nn.Module) -> ParallelPlan | None:
    from lora_kit_transformers.splitting import plan

    return plan(module)
