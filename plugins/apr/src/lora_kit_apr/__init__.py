"""Presents an `.apr` file, aprender's single-file format, as a model."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lora_kit.plugin import hookimpl

if TYPE_CHECKING:
    from lora_kit.sources import Source


@hookimpl
def sources(path: Path, config: Mapping[str, Any]) -> Source | None:
    if path.suffix.lower() != ".apr":
        with path.open("rb") as file:  # a download cache drops the suffix
            if file.read(4) not in (b"APR\0", b"APR2"):
                return None
    from lora_kit_apr.source import AprSource

    return AprSource(path, config)
