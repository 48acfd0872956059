"""The interface that every kind of checkpoint presents."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor


class TensorInfo(NamedTuple):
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
    folder: Path
    """Holds the config and the tokenizer in the Hub's layout."""

    @abstractmethod
    def tensors(self) -> Mapping[str, TensorInfo]:
        """Every tensor, by name."""

    @abstractmethod
    def read(self, name: str) -> Tensor:
        """One tensor, on the CPU, in its stored dtype."""

    @property
    def is_downloaded(self) -> bool:
        return True

    def weights_folder(self) -> Path | None:
        """A folder that transformers' `from_pretrained` can load, weights included, if there is one."""
        return None
