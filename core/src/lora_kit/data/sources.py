"""What the library's functions take as data."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

Data = str | os.PathLike[str] | Sequence[Any]
"""Files, folders or Hub data sets: one, or a list. For training, also a sequence of ready examples."""


def as_sources(data: Data | None) -> list[str]:
    """The names in `data`. Empty if it holds ready examples."""
    if isinstance(data, str | os.PathLike):
        return [os.fspath(data)]
    return [os.fspath(source) for source in data] if data and isinstance(data[0], str | os.PathLike) else []


def absolute(source: str) -> str:
    """A name that finds the same thing from any working folder."""
    path = Path(os.path.expanduser(source))  # noqa: PTH111 - pathlib's raises on an unknown user
    return str(path.resolve()) if path.exists() else source
