"""An OpenAI-compatible server. Importing this loads neither torch nor fastapi."""

import importlib
from typing import TYPE_CHECKING, Any

from lora_kit.plugin import Command, hookimpl

if TYPE_CHECKING:
    from lora_kit_serve.server import Server, serve

__all__ = ["serve", "Server"]


if not TYPE_CHECKING:  # or a mistyped name would pass

    def __getattr__(name: str) -> Any:
        if name in __all__:
            return getattr(importlib.import_module(f"{__name__}.server"), name)
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")


@hookimpl
def commands() -> list[Command]:
    return [Command("serve", f"{__name__}.cli:serve", "Serve a model and its adapters over OpenAI's HTTP API.", "Use")]
