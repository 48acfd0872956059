"""Writes a tuned model as a GGUF file for llama.cpp. Importing this loads no torch."""

import importlib
from typing import TYPE_CHECKING, Any

from lora_kit.plugin import Command, hookimpl

if TYPE_CHECKING:
    from lora_kit_gguf.exporting import ExportResult, export

__all__ = ["export", "ExportResult"]


if not TYPE_CHECKING:  # or a mistyped name would pass

    def __getattr__(name: str) -> Any:
        if name in __all__:
            return getattr(importlib.import_module(f"{__name__}.exporting"), name)
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")


@hookimpl
def commands() -> list[Command]:
    return [
        Command(
            "export", f"{__name__}.cli:export", "Write a model and its adapter as a GGUF file for llama.cpp.", "Share"
        )
    ]
