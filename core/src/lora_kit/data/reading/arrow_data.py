"""Streams rows from Arrow data: Parquet files, and the data sets of the `datasets` library."""

import contextlib
import functools
import gzip
import shutil
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from reprlib import repr as brief
from typing import IO, Any

from lora_kit.common import LoraKitError, digest, file_digest, import_extra
from lora_kit.common.errors import one_line
from lora_kit.data.reading.rows import RawRow, RowError, Unpadded

_BATCH_BYTES = 4 << 20
_BATCH_ROWS = 512


@dataclass
class HubData:
    """One split of a Hub data set. It is downloaded on first use."""

    repository: str
    config: str | None
    split: str

    @property
    def name(self) -> str:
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
class SavedData:
    """A folder that `Dataset.save_to_disk` wrote."""

    folder: Path

    @property
    def name(self) -> str:
        return self.folder.resolve().name

    def fingerprint(self) -> str:
        return digest([file_digest(path) for path in sorted(self.folder.glob("data-*.arrow"))])

    def records(self) -> Iterator[RawRow]:
        datasets = import_extra("datasets", f"The saved data set {self.folder}")
        try:
            yield from dataset_records(datasets.load_from_disk(str(self.folder)), self.name)
        except (OSError, ValueError, KeyError, IndexError) as error:
            raise LoraKitError(f"Cannot load the saved data set {self.folder}: {error}. Save it again.") from error


def is_dataset(value: object) -> bool:
    return "datasets" in sys.modules and isinstance(value, sys.modules["datasets"].Dataset)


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
        return RowError(f"{name}, row {index + 1} cannot be decoded ({one_line(error)[:200]}). Mend or remove it.")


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
    unpadded.whole = row
    return f"{name}, row {number}", unpadded


def _without_padding(value: Any) -> Any:
    """Arrow gives each object the keys of all the others in its column, as nulls. They were never in the data."""
    if isinstance(value, dict):
        return {key: _without_padding(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_padding(item) for item in value]
    return value
