"""Speculative decoding, with drafts from a diffusion adapter or from the text itself. Importing this loads no torch."""

import importlib
from typing import TYPE_CHECKING, Any

from lora_kit.plugin import Command, Method, hookimpl

if TYPE_CHECKING:
    from lora_kit_speculative.training import DrafterResult, train_drafter

__all__ = ["train_drafter", "DrafterResult"]


if not TYPE_CHECKING:  # or a mistyped name would pass

    def __getattr__(name: str) -> Any:
        if name in __all__:
            return getattr(importlib.import_module(f"{__name__}.training"), name)
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")


@hookimpl
def commands() -> list[Command]:
    summary = "Train an adapter that drafts for a causal model, which then decodes faster."
    return [Command("train-drafter", f"{__name__}.cli:train_drafter", summary, "Train")]


@hookimpl
def decoders() -> list[Method]:
    """For every backbone, so that one that is not causal is told why it takes no drafter."""
    target, options = f"{__name__}.decoder:SpeculativeDecoder", f"{__name__}.settings:DraftSettings"
    return [Method("speculative", target, options, chosen_by="drafter")]
