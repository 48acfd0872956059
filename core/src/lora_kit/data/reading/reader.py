"""Streams the rows of files and Hub data sets through a conversion, stopping at bad rows or counting them."""

import functools
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar, cast

from lora_kit.common import LoraKitError, digest, file_digest, name_some
from lora_kit.data.reading.arrow_data import read_parquet
from lora_kit.data.reading.columns import RowMaker, parse_mapping
from lora_kit.data.reading.csv_files import read_csv
from lora_kit.data.reading.fields import BASIC_COLUMNS, LAYOUT_COLUMNS
from lora_kit.data.reading.headers import parse_delimiter
from lora_kit.data.reading.json_files import read_json
from lora_kit.data.reading.locations import FORMATS, Part, format_of, resolve
from lora_kit.data.reading.notices import Notices
from lora_kit.data.reading.rows import ChatRow, LeftOutError, Record, Row, RowError, normal_name
from lora_kit.data.reading.splitting import Side
from lora_kit.data.reading.streams import MARK_BAD_BYTES, check_encoding, decoded, first_lines, open_bytes, unreadable
from lora_kit.data.reading.text_files import read_text
from lora_kit.data.reading.trees import join_trees
from lora_kit.settings import ReadSettings

T = TypeVar("T")
_SKIPPED_EXAMPLES = 5
_USUAL_DELIMITERS = {"csv": ",", "tsv": "\t"}


class Reader:
    """The rows of some files, folders, patterns and Hub data sets, in order.

    `known_columns` are the names that the caller's conversion reads. They mark a table's header, and are the names
    that --columns may set.
    """

    def __init__(
        self,
        sources: Sequence[str | os.PathLike[str]],
        settings: ReadSettings,
        known_columns: Iterable[str] = LAYOUT_COLUMNS,
    ) -> None:
        if isinstance(sources, str | os.PathLike):
            sources = [sources]
        if not sources:
            raise LoraKitError("No data file was given. Name a file, a folder or a Hub data set.")
        if settings.encoding:
            check_encoding(settings.encoding)
        known = {normal_name(name) for name in known_columns}
        self.settings = settings
        self.skipped = 0
        self.skipped_examples: list[str] = []
        self._notices = Notices()
        self._delimiter = None if settings.delimiter is None else parse_delimiter(settings.delimiter)
        self._mapping = parse_mapping(settings.columns, known)
        self._ignored = frozenset(map(normal_name, settings.ignore_columns))
        self._header_names = known | set(self._mapping.values())
        self._sides = {index: source for index, source in enumerate(sources) if isinstance(source, Side)}
        for side in self._sides.values():
            side.was_opened = True
        self._sources = [resolve(source.whole if isinstance(source, Side) else source) for source in sources]
        self._parts = [part for parts in self._sources for part in parts]
        self._name_counts = Counter(part.name for part in self._parts)

    def __repr__(self) -> str:
        return f"<Reader of {name_some(part.name for part in self._parts)}>"

    def fingerprint(self) -> str:
        """A hash of the contents, wherever they lie. It leaves out the settings."""
        return digest([*map(_fingerprint, self._parts), *map(Side.fingerprint, self._sides.values())])

    def read(self, convert: Callable[[Row], T]) -> Iterator[T]:
        """`convert` of each row. A RowError stops the read, or with `skip_bad_rows` is counted in `skipped`."""
        held_out = self._held_out
        self.skipped, self.skipped_examples, self._notices = 0, [], Notices()
        maker = RowMaker(self._mapping, self._ignored, self._blank_row())
        used, left_out = False, ""
        for row in self._selected_rows(maker, held_out):
            self._notices.next_row()
            try:
                if isinstance(row, RowError):
                    raise row
                converted = convert(row)
            except LeftOutError as error:
                left_out = left_out or str(error)
            except RowError as error:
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
        of_splits = [side.notice for side in self._sides.values() if side.notice]
        return self._notices.lines() + of_splits + ([notice] if self.skipped else [])

    def _blank_row(self) -> Row:
        return Row("", {})

    @functools.cached_property
    def _held_out(self) -> dict[int, set[int]]:
        """Of each source that is split."""
        maker = RowMaker(self._mapping, self._ignored, self._blank_row())
        return {index: side.held_out(self._rows(maker, self._sources[index])) for index, side in self._sides.items()}

    def _selected_rows(self, maker: RowMaker, held_out: dict[int, set[int]]) -> Iterator[Row | RowError]:
        if not held_out:  # a message tree can then span sources
            yield from self._rows(maker, self._parts)
            return
        for index, parts in enumerate(self._sources):
            rows = self._rows(maker, parts)
            yield from self._sides[index].select(rows, held_out[index]) if index in held_out else rows

    def _rows(self, maker: RowMaker, parts: Sequence[Part]) -> Iterator[Row | RowError]:
        for part in parts:
            name, is_empty = self._name(part), True
            is_flat = isinstance(part, Path) and format_of(part) in _USUAL_DELIMITERS
            for record in self._file_records(part, name) if isinstance(part, Path) else part.records():
                is_empty = False
                try:
                    yield record if isinstance(record, RowError) else maker.make(*record, is_flat)
                except RowError as error:
                    yield error
            if is_empty:
                raise LoraKitError(f"{name} has no rows. Export it again, or leave it out.")

    def _skip_or_stop(self, error: RowError, maker: RowMaker) -> None:
        if not self.settings.skip_bad_rows:
            raise RowError(f"{error}{maker.describe_unmet()} --skip-bad-rows skips such rows.") from None
        self.skipped += 1
        if len(self.skipped_examples) < _SKIPPED_EXAMPLES:
            self.skipped_examples.append(str(error))

    def _name(self, part: Part) -> str:
        return str(part) if isinstance(part, Path) and self._name_counts[part.name] > 1 else part.name

    def _file_records(self, path: Path, name: str) -> Iterator[Record]:
        form = format_of(path)
        with open_bytes(path, name) as file:
            is_parquet = form == "parquet" or file.read(5) == b"PAR1\x15"
            file.seek(0)
            if is_parquet:
                yield from read_parquet(file, name)
                return
            with decoded(
                file, name, self.settings.encoding, MARK_BAD_BYTES, lambda notice: self._notices.add(notice, "")
            ) as text:
                if form in _USUAL_DELIMITERS:
                    yield from read_csv(text, name, self._header_names, self._delimiter, _USUAL_DELIMITERS[form])
                elif form == "text":
                    yield from read_text(text, name, self._header_names)
                elif form == "json" or "".join(first_lines(text, 5)).lstrip().startswith(("{", "[")):
                    yield from read_json(text, name)
                else:
                    raise LoraKitError(
                        f"Cannot tell the format of {name}. End its name in one of: {', '.join(FORMATS)}."
                    )


class ChatReader(Reader):
    """Reads conversations, which can span several rows. `ChatRow` explains the two switches."""

    def __init__(self, sources: Sequence[str], settings: ReadSettings, is_legacy: bool, is_verbatim: bool) -> None:
        super().__init__(sources, settings, BASIC_COLUMNS if is_legacy else LAYOUT_COLUMNS)
        self._is_legacy, self._is_verbatim = is_legacy, is_verbatim

    def _blank_row(self) -> Row:
        return ChatRow(
            "",
            {},
            notices=self._notices,
            ignored=self._ignored,
            is_verbatim=self._is_verbatim,
            is_legacy=self._is_legacy,
        )

    def _rows(self, maker: RowMaker, parts: Sequence[Part]) -> Iterator[Row | RowError]:
        rows = super()._rows(maker, parts)
        return rows if self._is_legacy else join_trees(cast(Iterator[ChatRow | RowError], rows))


def _fingerprint(part: Part) -> object:
    if not isinstance(part, Path):
        return part.fingerprint()
    try:
        return format_of(part), file_digest(part)  # the same bytes give other rows under another ending
    except OSError as error:
        raise unreadable(part, error) from error
