"""Retrieval with diffusion backbones (arXiv 2605.07210). Importing this is cheap: torch loads on first use."""

import importlib
from typing import TYPE_CHECKING, Any

from lora_kit.plugin import Command, hookimpl

if TYPE_CHECKING:
    from lora_kit_retrieval.contrastive import train
    from lora_kit_retrieval.encoder import Encoded, Encoder, Input, maxsim
    from lora_kit_retrieval.index import Index
    from lora_kit_retrieval.indexing import encode
    from lora_kit_retrieval.runs import measure, write_run
    from lora_kit_retrieval.settings import SearchSettings

_HOMES = {
    **dict.fromkeys(("Encoded", "Encoder", "Input"), "encoder"),
    "Index": "index",
    "SearchSettings": "settings",
    "encode": "indexing",
    "maxsim": "encoder",
    "measure": "runs",
    "train": "contrastive",
    "write_run": "runs",
}
__all__ = [
    "Encoded",
    "Encoder",
    "Index",
    "Input",
    "SearchSettings",
    "encode",
    "maxsim",
    "measure",
    "train",
    "write_run",
]


if not TYPE_CHECKING:  # or a mistyped name would pass

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


@hookimpl
def commands() -> list[Command]:
    return [
        Command("retrieval", "lora_kit_retrieval.cli:app", "Train a retriever, encode, search and evaluate.", "Train")
    ]
