"""What the user gives as data: a name, or rows that a program holds; whole, or one side of --eval-split."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from lora_kit.common import LoraKitError, content_digest, digest
from lora_kit.data.reading.formats import find_store
from lora_kit.data.reading.rows import RawRow
from lora_kit.data.reading.splitting import Split
from lora_kit.settings import SplitSettings


class Indexed(Protocol):
    """Such as a list or a `datasets.Dataset`."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Any: ...


Data = str | os.PathLike[str] | Indexed
"""A file, a folder, a Hub data set, a list of dicts or a `datasets.Dataset`; or a list of those.
For training, also a sequence of ready examples.
"""


@dataclass(frozen=True)
class DataSource:
    name: str
    """A file, a folder, a pattern or a Hub data set; or what messages call the `rows`."""
    rows: Any = None
    """A list of dicts or a `datasets.Dataset`."""
    split: Split | None = None

    @classmethod
    def of(cls, given: str | os.PathLike[str]) -> "DataSource":
        return given.source if isinstance(given, _Handle) else cls(os.fspath(given))

    def as_released(self) -> str:
        """For `data_sources` and `Objective.read`, which programs expect to deal in strings. `of` undoes it."""
        (handle := _Handle(self.name)).source = self
        return handle

    def records(self) -> Iterator[RawRow]:
        if store := find_store(self.rows, self.name):
            return store.records()
        return ((f"{self.name}, row {number}", _plain(row)) for number, row in enumerate(self.rows, 1))

    def fingerprint(self) -> str:
        return digest([content_digest(record) for record in self.records()])


class _Handle(str):
    source: DataSource


def as_sources(data: Data | None) -> list[str]:
    """The names in `data`. Empty if it holds anything else. `data_sources` also takes rows in memory."""
    if isinstance(data, str | os.PathLike):
        return [os.fspath(data)]
    if not data or not isinstance(data[0], str | os.PathLike):
        return []
    return [os.fspath(data[index]) for index in range(len(data))]


def data_sources(data: Any, name: str = "data") -> list[str]:
    """What `Reader` takes, from a name, a list of dicts, a `datasets.Dataset`, or a list of any of those."""
    is_several = isinstance(data, list | tuple) and bool(data) and not _is_row(data[0])
    named = (
        [(each, f"<{name} {number}>") for number, each in enumerate(data, 1)] if is_several else [(data, f"<{name}>")]
    )
    return [_source(*each) for each in named]


def side_of(sources: Sequence[str], settings: SplitSettings, is_held_out: bool) -> list[str]:
    return [replace(DataSource.of(each), split=Split(settings, is_held_out)).as_released() for each in sources]


def _source(value: Any, name: str) -> str:
    if isinstance(value, str | os.PathLike):
        return os.fspath(value)
    if is_dataset(value) or (isinstance(value, Sequence) and (not value or _is_row(value[0]))):
        return DataSource(name, value).as_released()
    if isinstance(value, Mapping) and value and all(map(is_dataset, value.values())):
        raise LoraKitError(f"{name} has the splits {', '.join(value)}. Give one, as in data['{next(iter(value))}'].")
    if isinstance(value, Mapping):
        raise LoraKitError(f"{name} is one dict. Give a list with a dict for each row, or Dataset.from_dict(columns).")
    how = "frame.to_dict('records')" if hasattr(value, "iloc") else "list(rows), since rows are read more than once"
    raise LoraKitError(
        f"{name} is a {type(value).__name__}. Give a file's name, a Dataset, or a list of dicts, such as {how}."
    )


def is_dataset(value: object) -> bool:
    return not isinstance(value, str | os.PathLike) and bool(find_store(value, ""))


def _is_row(value: object) -> bool:
    return isinstance(value, Mapping) and not any(map(is_dataset, value.values()))


def _plain(value: Any) -> Any:
    """As JSON would give it, but for values that only Python has, which a reward can use."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value
