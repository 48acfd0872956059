"""Ready-made hooks for a backbone whose module is a `lora_kit.layers.PackedModel`. Import them into the plugin."""

from typing import Any

from lora_kit.plugin.hookspecs import hookimpl

__all__ = ["checkpointing", "hidden_hook", "mask_format"]


@hookimpl
def mask_format() -> str:
    return "packed"


@hookimpl
def hidden_hook(module: Any) -> Any:
    return module.hidden_states


@hookimpl
def checkpointing(module: Any, options: Any) -> bool:
    return module.checkpoint_blocks(options)
