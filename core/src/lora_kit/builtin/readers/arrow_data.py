"""Streams rows from Arrow data: Parquet files, and the data sets of the `datasets` library."""

import contextlib
import functools
import gzip
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from reprlib import repr as brief
from typing import IO, Any, ClassVar, Self

from lora_kit.commands import LoraKitError, import_extra, name_some
from lora_kit.readers import FileFormat, RowError, RowStore

_BATCH_BYTES = 4 << 20
_BATCH_ROWS = 512
_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w.-]+))??(?::([\w.+-]+(?:\[[\d%:-]+\])?))?", re.ASCII)
RawRow = tuple[str, object] | RowError


@dataclass
class HubData(RowStore):
    """One split of a Hub data set. It is downloaded on first use."""

    repository: str
    config: str | None
    split: str

    @classmethod
    def find(cls, given: object, name: str) -> Self | None:
        """owner/name, unless it reads as a mistyped path, with a file's ending."""
        if not isinstance(given, str):
            return None
        match = _HUB_NAME.fullmatch(bare := given.removeprefix("hf:"))
        if not match and bare != given:
            raise LoraKitError(
                f"'{bare}' is no Hub data set. Write owner/name, owner/name:split or owner/name:config:split."
            )
        if not match or (bare == given and re.fullmatch(r"\.[A-Za-z]{2,8}\d?", Path(match[1]).suffix)):
            return None
        return cls(match[1], match[2], match[3] or "train")

    @property
    def name(self) -> str:  # type: ignore[override]
        return ":".join(filter(None, (self.repository, self.config, self.split)))

    def fingerprint(self) -> str:
        """`datasets` has no public name for it, and runs in rounds have stored it."""
        if not hasattr(self._dataset, "_fingerprint"):
            raise LoraKitError("This version of datasets keeps its fingerprints elsewhere. Upgrade lora-kit.")
        return str(self._dataset._fingerprint)  # noqa: SLF001

    def records(self) -> Iterator[RawRow]:
        with self._explaining_failure():
            yield from dataset_records(self._dataset, self.name)

    @functools.cached_property
    def _dataset(self) -> Any:
        datasets = import_extra("datasets", f"The Hub data set {self.name} (there is no such file)")
        with self._explaining_failure():
            return datasets.load_dataset(self.repository, self.config, split=self.split)

    @contextlib.contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except LoraKitError:
            raise
        except Exception as error:  # datasets, the Hub client and Arrow share no base class
            raise LoraKitError(
                f"Cannot load the Hub data set {self.name}, and there is no such file: {str(error).rstrip('.')}. "
                "Check the name (owner/name:split or owner/name:config:split), your connection and your Hub login."
            ) from error


@dataclass
class SavedData(RowStore):
    """A folder that `Dataset.save_to_disk` wrote."""

    folder: Path

    @classmethod
    def find(cls, given: object, name: str) -> Self | None:
        if not isinstance(given, Path):
            return None
        splits = sorted(path.parent.name for path in given.glob("*/state.json"))
        if splits and (given / "dataset_dict.json").exists():
            usual = "train" if "train" in splits else splits[0]
            raise LoraKitError(f"{given} has the splits {name_some(splits)}. Give one, such as {given / usual}.")
        return cls(given) if (given / "state.json").exists() and any(given.glob("data-*.arrow")) else None

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.folder.resolve().name

    def files(self) -> list[Path]:
        return sorted(self.folder.glob("data-*.arrow"))

    def records(self) -> Iterator[RawRow]:
        datasets = import_extra("datasets", f"The saved data set {self.folder}")
        try:
            yield from dataset_records(datasets.load_from_disk(str(self.folder)), self.name)
        except (OSError, ValueError, KeyError, IndexError) as error:
            raise LoraKitError(f"Cannot load the saved data set {self.folder}: {error}. Save it again.") from error


@dataclass
class HeldData(RowStore):
    """A `Dataset` that a program holds."""

    dataset: Any
    name: str

    @classmethod
    def find(cls, given: object, name: str) -> Self | None:
        kind = getattr(sys.modules.get("datasets"), "Dataset", ())  # whoever holds one has imported it
        return cls(given, name) if isinstance(given, kind) else None

    def records(self) -> Iterator[RawRow]:
        return dataset_records(self.dataset, self.name)


class Parquet(FileFormat):
    endings: ClassVar = dict.fromkeys((".parquet", ".pq"), "parquet")
    magic = b"PAR1\x15"

    def rows(self) -> Iterator[RawRow]:
        return read_parquet(self.text.buffer, self.name)


class Unpadded(dict[str, Any]):
    """A row without the nulls in its objects."""

    as_stored: dict[str, Any]


def dataset_records(dataset: Any, name: str) -> Iterator[RawRow]:
    if dataset.format["type"] != "custom":  # a transform is the user's, but a format only makes values into arrays
        dataset = dataset.with_format(None, columns=dataset.column_names)
    if "Image(" in str(dataset.features):  # which `datasets` decodes as it goes
        return (_decoded(dataset, name, index) for index in range(len(dataset)))
    return (_record(name, number, row) for number, row in enumerate(dataset, 1))


def _decoded(dataset: Any, name: str, index: int) -> RawRow:
    try:
        return _record(name, index + 1, dataset[index])
    except Exception as error:  # Pillow's share no base class
        return RowError(
            f"{name}, row {index + 1} cannot be decoded ({' '.join(str(error).split())[:200]}). Mend or remove it."
        )


def read_parquet(file: IO[bytes], name: str) -> Iterator[RawRow]:
    import pyarrow

    with contextlib.ExitStack() as stack:
        if isinstance(file, gzip.GzipFile):  # Parquet is read out of order, and gzip starts afresh at each step back
            unpacked = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(file, unpacked)
            file = unpacked
        try:
            for number, row in enumerate(_parquet_rows(file, name), 1):
                yield _record(name, number, row)
        except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
            reason = str(error).strip().rstrip(".")
            raise LoraKitError(f"{name} cannot be read as Parquet: {reason}. Copy or export it again.") from error


def _parquet_rows(file: IO[bytes], name: str) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet

    parquet = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    columns = parquet.schema_arrow.names
    if repeated := [column for column in columns if columns.count(column) > 1]:
        raise LoraKitError(f"{name}: the column {brief(repeated[0])} is named twice. Rename one.")
    for index in range(parquet.num_row_groups):
        group = parquet.metadata.row_group(index)
        batch_size = max(1, min(_BATCH_ROWS, _BATCH_BYTES * group.num_rows // max(1, group.total_byte_size)))
        for batch in parquet.iter_batches(batch_size, row_groups=[index], use_threads=False):
            for values in zip(*map(_python_values, batch.columns), strict=True):
                yield dict(zip(columns, values, strict=True))


def _python_values(column: Any) -> list[Any]:
    if column.type == "float32":  # widened directly, 0.1 would become 0.10000000149011612
        column = column.cast("string").cast("float64")
    return column.to_pylist()


def _record(name: str, number: int, row: dict[str, Any]) -> RawRow:
    unpadded = Unpadded({column: _without_padding(value) for column, value in row.items()})
    unpadded.as_stored = row
    return f"{name}, row {number}", unpadded


def _without_padding(value: Any) -> Any:
    """Arrow gives each object the keys of all the others in its column, as nulls. They were never in the data."""
    if isinstance(value, dict):
        return {key: _without_padding(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_padding(item) for item in value]
    return value
