"""Runs a transformers model on a packed batch, so that it can decode with the engine's cache."""

import contextlib
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface

from lora_kit import LoraKitError
from lora_kit.layers import Batch, PackedAttention

# Their tokens meet only in plain softmax attention, and know their place only from `position_ids`.
TYPES = (
    "llama",
    "mistral",
    "mixtral",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "gemma",
    "gemma3_text",
    "granite",
    "olmo2",
    "olmo3",
    "smollm3",
    "phi",
    "phi3",
    "gpt2",
    "gpt_neox",
)
_NAME = "lora_kit_packed"
_batch: ContextVar[Batch] = ContextVar("batch")
_attentions: weakref.WeakKeyDictionary[nn.Module, PackedAttention] = weakref.WeakKeyDictionary()


def can_pack(config: Any) -> bool:
    """Not with attention that looks elsewhere than back, or with rotary frequencies that change with the length."""
    rope = getattr(config, "rope_parameters", None) or {}
    # One for all layers, or one for each kind.
    rope_types = {each.get("rope_type") for each in (rope, *rope.values()) if isinstance(each, dict)}
    looks_elsewhere = any(getattr(config, key, False) for key in ("add_cross_attention", "use_bidirectional_attention"))
    is_known = type(config).__module__.startswith("transformers.") and config.model_type in TYPES
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ())
    # Then only transformers' mask has the window, and attention is not told of it.
    hides_window = slides and not getattr(config, "use_sliding_window", True)
    return is_known and not (looks_elsewhere or hides_window) and rope_types.isdisjoint({"dynamic", "longrope"})


def attention_of(config: Any, switch_to: str | None = None) -> str:
    """transformers has no public way to read it, and its setter walks the whole model, which is too slow for a pass."""
    if not hasattr(config, "_attn_implementation"):
        raise LoraKitError("This version of transformers keeps its attention elsewhere. Upgrade plugin-transformers.")
    before = config._attn_implementation  # noqa: SLF001
    if switch_to:
        config._attn_implementation = switch_to  # noqa: SLF001
    return before


@contextlib.contextmanager
def packed_attention(config: Any, batch: Batch) -> Iterator[None]:
    usual, token = attention_of(config, switch_to=_NAME), _batch.set(batch)  # transformers builds no mask for ours
    try:
        yield
    finally:
        attention_of(config, switch_to=usual)
        _batch.reset(token)


def attention_for(layer: nn.Module, window: int | None = None) -> PackedAttention:
    """Always the same, since the cache knows a layer by it."""
    if layer not in _attentions:
        _attentions[layer] = PackedAttention(window=window)
    return _attentions[layer]


def _attend(
    layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any
) -> tuple[Tensor, None]:
    """query, key, value [1, heads, tokens, size] -> [1, tokens, heads, size]"""
    size = query.shape[-1]
    if (scaling := options.get("scaling") or size**-0.5) != size**-0.5:
        query = query * (scaling * size**0.5)
    mixed = attention_for(layer, options.get("sliding_window"))(
        *(part[0].transpose(0, 1) for part in (query, key, value)), _batch.get().to(query.device)
    )
    return mixed.unflatten(1, (-1, size))[None], None


AttentionInterface.register(_NAME, _attend)
