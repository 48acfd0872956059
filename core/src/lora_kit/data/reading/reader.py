"""Streams the rows of files and Hub data sets through a conversion, stopping at bad rows or counting them."""

import functools
import io
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from types import EllipsisType
from typing import TypeVar

from lora_kit.common import LoraKitError, digest, file_digest, name_some
from lora_kit.data.reading.columns import RowMaker, parse_mapping
from lora_kit.data.reading.locations import Part, file_formats, format_of, resolve
from lora_kit.data.reading.rows import Notices, RawRow, Row, RowError, normal_name
from lora_kit.data.reading.sources import DataSource
from lora_kit.data.reading.standard import Layouts
from lora_kit.data.reading.streams import MARK_BAD_BYTES, check_encoding, decoded, open_bytes, unreadable
from lora_kit.settings import ReadSettings, SourceSettings

T = TypeVar("T")
_SKIPPED_EXAMPLES = 5


class Reader:
    """The rows of some files, folders, patterns and Hub data sets, in order.

    `known_columns` are the names that the caller's conversion reads. They mark a table's header, and are the names
    that --columns may set. By default they are those of the installed layouts.
    """

    def __init__(
        self,
        sources: Sequence[str | os.PathLike[str]],
        settings: ReadSettings,
        known_columns: Iterable[str] | EllipsisType = ...,
    ) -> None:
        if isinstance(sources, str | os.PathLike):
            sources = [sources]
        if not sources:
            raise LoraKitError("No data file was given. Name a file, a folder or a Hub data set.")
        if settings.encoding:
            check_encoding(settings.encoding)
        names = self._layouts.columns if known_columns is ... else known_columns
        self._known = {normal_name(name) for name in names}
        self.settings = settings
        self.skipped = 0
        self.skipped_examples: list[str] = []
        self._notices = Notices()
        self._mapping = parse_mapping(settings.columns, self._known)
        self._sources = [(own := DataSource.of(each), resolve(own, not isinstance(each, str))) for each in sources]
        for split in (source.split for source, _ in self._sources if source.split):
            split.is_read = True
        self._parts = [part for _, parts in self._sources for part in parts]
        self._name_counts = Counter(part.name for part in self._parts)

    def __repr__(self) -> str:
        return f"<Reader of {name_some(part.name for part in self._parts)}>"

    def fingerprint(self) -> str:
        """A hash of the contents, wherever they lie. It leaves out the settings."""
        splits = (source.split.fingerprint() for source, _ in self._sources if source.split)
        return digest([*map(_fingerprint, self._parts), *splits])

    def read(self, convert: Callable[[Row], T]) -> Iterator[T]:
        """`convert` of each row. A RowError stops the read, or with `skip_bad_rows` is counted in `skipped`."""
        _ = self._held_out  # what reading them notes is noted again below
        self.skipped, self.skipped_examples, self._notices = 0, [], Notices()
        maker = self._row_maker()
        used, left_out = False, ""
        for row in self._selected_rows(maker):
            try:
                if isinstance(row, RowError):
                    raise row
                converted = convert(row)
            except RowError as error:
                if error.code == "left_out":
                    left_out = left_out or str(error)
                else:
                    self._skip_or_stop(error, maker)
            else:
                used = True
                yield converted
        if unmet := maker.describe_unmet():
            raise LoraKitError(unmet.lstrip())
        if left_out and not used:
            raise LoraKitError(f"No row is left to use. The first: {left_out}")
        if not used:
            raise LoraKitError(f"Every row was skipped ({self.skipped:,}). The first: {self.skipped_examples[0]}")

    def notices(self) -> list[str]:
        """What to tell the user after a read."""
        notice = "\n  ".join([f"Skipped {self.skipped:,} bad rows, first:", *self.skipped_examples])
        of_splits = [said for _, said in self._held_out.values() if said]
        return [*self._notices.lines().values(), *of_splits, *[notice] * bool(self.skipped)]

    @functools.cached_property
    def _layouts(self) -> Layouts:
        return Layouts(SourceSettings())

    def _row_maker(self) -> RowMaker:
        ignored = frozenset(map(normal_name, self.settings.ignore_columns))
        return RowMaker(self._mapping, self._known, Row("", {}, ignored=ignored, notices=self._notices))

    @functools.cached_property
    def _held_out(self) -> dict[int, tuple[set[int], str]]:
        """Of each source that is split."""
        maker, keys = self._row_maker(), self._layouts.prompt_keys
        return {
            index: source.split.held_out(self._rows(maker, parts), source.name, lambda row: keys(row)[0])
            for index, (source, parts) in enumerate(self._sources)
            if source.split
        }

    def _selected_rows(self, maker: RowMaker) -> Iterator[Row | RowError]:
        if not self._held_out:  # a message tree can then span sources
            yield from self._rows(maker, self._parts)
            return
        for index, (source, parts) in enumerate(self._sources):
            rows = self._rows(maker, parts)
            yield from source.split.select(rows, self._held_out[index][0]) if source.split else rows

    def _rows(self, maker: RowMaker, parts: Sequence[Part]) -> Iterator[Row | RowError]:
        for part in parts:
            name, is_empty, folder = self._name(part), True, part.parent if isinstance(part, Path) else Path()
            is_flat = isinstance(part, Path) and getattr(format_of(part)[1], "is_flat", False)
            for record in self._file_records(part, name) if isinstance(part, Path) else part.records():
                is_empty = False
                try:
                    yield record if isinstance(record, RowError) else maker.make(*record, is_flat, folder)
                except RowError as error:
                    yield error
            if is_empty:
                raise LoraKitError(f"{name} has no rows. Export it again, or leave it out.")

    def _skip_or_stop(self, error: RowError, maker: RowMaker) -> None:
        if not self.settings.skip_bad_rows:
            raise RowError(
                f"{error}{maker.describe_unmet()} --skip-bad-rows skips such rows.", code=error.code
            ) from None
        self.skipped += 1
        if len(self.skipped_examples) < _SKIPPED_EXAMPLES:
            self.skipped_examples.append(str(error))

    def _name(self, part: Part) -> str:
        return str(part) if isinstance(part, Path) and self._name_counts[part.name] > 1 else part.name

    def _file_records(self, path: Path, name: str) -> Iterator[RawRow]:
        form, kind = format_of(path)
        with open_bytes(path, name) as file:
            head, _ = file.read(64), file.seek(0)
            for own, binary in file_formats().values():
                if binary.magic and (binary is kind or head.startswith(binary.magic)):
                    with io.TextIOWrapper(file, "latin-1") as raw:
                        yield from binary(raw, name, own, self.settings, self._known).rows()
                    return
            with decoded(file, name, self.settings.encoding, MARK_BAD_BYTES, self._notices) as text:
                columns = self._known | set(self._mapping.values())
                opened = (kind or file_formats()[".json"][1])(text, name, form or "json", self.settings, columns)
                if not (kind or "".join(opened.head(5)).lstrip().startswith(("{", "["))):
                    endings = ", ".join(file_formats())
                    raise LoraKitError(f"Cannot tell the format of {name}. End its name in one of: {endings}.")
                yield from opened.rows()


class ChatReader(Reader):
    """Reads conversations, which can span several rows."""

    def __init__(self, sources: Sequence[str], settings: ReadSettings, layouts: Layouts) -> None:
        self._layouts = layouts
        super().__init__(sources, settings)

    def _rows(self, maker: RowMaker, parts: Sequence[Part]) -> Iterator[Row | RowError]:
        return self._layouts.join(super()._rows(maker, parts))


def _fingerprint(part: Part) -> object:
    if not isinstance(part, Path):
        return part.fingerprint()
    try:
        return format_of(part)[0], file_digest(part)  # the same bytes give other rows under another ending
    except OSError as error:
        raise unreadable(part, error) from error
