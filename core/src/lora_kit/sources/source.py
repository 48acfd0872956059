"""The interface that every kind of checkpoint presents."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from lora_kit.common import LoraKitError, read_json

if TYPE_CHECKING:
    from torch import Tensor

# Far above any real model. Beyond them, merely describing the model would take minutes.
_LIMITS = {r"layers?$": 1000, r"experts$": 10_000, r"(size|dim|heads?|d_model|d_ff|d_kv|n_embd|n_inner)$": 1 << 24}
_MOST_EXPERTS = 100_000  # in all layers


class TensorInfo(NamedTuple):
    """A stored tensor's shape, and the file that holds it."""

    shape: tuple[int, ...]
    file: Path


class Source(ABC):
    """A checkpoint. Weights are downloaded and read only when asked for."""

    name: str
    """A Hub id or an absolute path: what finds it again."""
    revision: str | None = None
    """The Hub commit, if it came from the Hub."""
    config: dict[str, Any]
    """As in config.json."""
    folder: Path | None = None
    """Its own folder in the Hub's layout, if it has one. A merge copies the small files there."""
    interpretation: object = None
    """Anything besides its files that decides its tensors' values. Their hash is cached under both."""
    given_tokenizer: Path | None = None
    """Set by core, from --tokenizer."""

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    @abstractmethod
    def tensors(self) -> Mapping[str, TensorInfo]:
        """Every tensor, by name."""

    @abstractmethod
    def read(self, name: str) -> Tensor:
        """One tensor, on the CPU, in its stored dtype."""

    def is_floating_point(self, name: str) -> bool:
        """Whether a tensor holds floats. A format that can tell without reading the tensor should say so itself."""
        return self.read(name).is_floating_point()

    def earlier_readings(self) -> Mapping[str, Source]:
        """This checkpoint as earlier releases misread it, by a phrase that says how, such as "with its rows swapped".

        An adapter that was trained on one of these is loaded on it, with a warning.
        """
        return {}

    def tokenizer_folder(self) -> Path | None:
        """Its own tokenizer in the Hub's layout. `tokenizer_as_folder` can make one."""
        return self.folder

    def tokenizer_settings(self) -> dict[str, Any]:
        """As in tokenizer_config.json: the special tokens and the chat template that go with a bare tokenizer.json."""
        path = self.folder and self.folder / "tokenizer_config.json"
        return read_json(path) if path and path.exists() else {}

    @property
    def is_downloaded(self) -> bool:
        return True

    def subfolder(self, name: str) -> Path | None:
        """A folder that comes with the checkpoint, downloaded if need be. None if it has no such folder."""
        return None

    def weights_folder(self) -> Path | None:
        """A folder that transformers' `from_pretrained` can load, weights included, if there is one."""
        return None


def check_sizes(config: Mapping[str, Any], name: str) -> None:
    """Refuse a config of any family whose sizes are absurd."""
    largest = dict.fromkeys(_LIMITS, 1.0)
    for key, value in config.items():
        if isinstance(value, dict):
            check_sizes(value, name)
        for pattern in (p for p in _LIMITS if isinstance(value, int | float) and re.search(p, key)):
            largest[pattern] = max(largest[pattern], value)
            layers, experts, _ = largest.values()
            if not value <= _LIMITS[pattern] or layers * experts > _MOST_EXPERTS:
                limit = f"{_LIMITS[pattern]:,}" if value > _LIMITS[pattern] else f"{_MOST_EXPERTS:,} experts in all"
                raise LoraKitError(f"The config of {name} has {key}={value}, over the limit of {limit}. Fix it.")
