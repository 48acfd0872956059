"""Learning from rewards, and learning to decode in fewer passes. Importing this loads no torch."""

import importlib
from typing import TYPE_CHECKING, Any

from lora_kit.plugin import Command, hookimpl

if TYPE_CHECKING:
    from lora_kit_rl.distillation import DistillResult, distill
    from lora_kit_rl.policy import grpo

_HOMES = {"grpo": "policy", "distill": "distillation", "DistillResult": "distillation"}
__all__ = ["grpo", "distill", "DistillResult"]


if not TYPE_CHECKING:  # or a mistyped name would pass

    def __getattr__(name: str) -> Any:
        if home := _HOMES.get(name):
            return getattr(importlib.import_module(f"{__name__}.{home}"), name)
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")


@hookimpl
def commands() -> list[Command]:
    return [
        Command("grpo", f"{__name__}.cli:grpo", "Train an adapter on rewards for its own answers.", "Train"),
        Command("distill", f"{__name__}.cli:distill", "Train an adapter to decode in fewer passes.", "Train"),
    ]
