"""lm-eval's benchmarks for lora-kit. Importing this loads neither torch nor lm-eval."""

import importlib
from typing import TYPE_CHECKING, Any

from lora_kit.plugin import Command, hookimpl

if TYPE_CHECKING:
    from lora_kit_lm_eval.model import LoraKitLM
    from lora_kit_lm_eval.running import benchmark

_HOMES = {"benchmark": "running", "LoraKitLM": "model"}
__all__ = ["benchmark", "LoraKitLM"]


if not TYPE_CHECKING:  # or a mistyped name would pass

    def __getattr__(name: str) -> Any:
        if home := _HOMES.get(name):
            return getattr(importlib.import_module(f"{__name__}.{home}"), name)
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")


@hookimpl
def commands() -> list[Command]:
    return [
        Command("benchmark", f"{__name__}.cli:benchmark", "Score a model on lm-eval's tasks, or your own.", "Measure")
    ]
