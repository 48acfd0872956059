"""Streams rows from CSV and TSV files, whose every cell stays text, and from plain text, one example a line."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Set
from reprlib import repr as brief
from typing import ClassVar, Self, TextIO

from lora_kit.builtin.readers.headers import (
    DELIMITERS,
    HEADER_SEARCH_LINES,
    Header,
    find_header,
    parse_delimiter,
    split_header,
)
from lora_kit.commands import LoraKitError
from lora_kit.readers import FileFormat, RowError, normal_name

RawRow = tuple[str, object] | RowError
_LONGEST = FileFormat.max_characters
_QUOTING = 'Put the whole cell in quotes and write each quote inside it as "".'


class _RowLines:
    """Feeds lines to the CSV parser, and stops one row from swallowing the file."""

    def __init__(self, text: TextIO, name: str) -> None:
        self._text = text
        self._name = name
        self._size = 0
        self.where = name
        self.last = ""
        self.number = self.first_number = 0

    def start_row(self) -> None:
        self._size = 0
        self.first_number = self.number + 1
        self.where = f"{self._name}, line {self.first_number}"

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        self.last = self._text.readline(_LONGEST + 1)
        if not self.last:
            raise StopIteration
        self.number += 1
        self._size += len(self.last)
        if self._size > _LONGEST:
            raise LoraKitError(
                f"{self.where}: the row is over the limit of {_LONGEST:,} characters. Shorten it, or close a quote "
                "that was left open."
            )
        return self.last


class Table(FileFormat):
    endings: ClassVar = {".csv": "csv", ".tsv": "tsv"}
    is_flat = True

    def rows(self) -> Iterator[RawRow]:
        given = None if self.settings.delimiter is None else parse_delimiter(self.settings.delimiter)
        usual = "," if self.format == "csv" else "\t"
        return _rows(
            self.text, self.name, find_header(self.head(HEADER_SEARCH_LINES), self.name, self.columns, given, usual)
        )


class PlainText(FileFormat):
    endings: ClassVar = {".txt": "text"}

    def rows(self) -> Iterator[RawRow]:
        _refuse_structured(self.head(5), self.name, self.columns)
        return (line if isinstance(line, RowError) else (line[0], {"text": line[1]}) for line in self.lines())


def _rows(text: TextIO, name: str, header: Header | None) -> Iterator[RawRow]:
    if header is None:
        if any(any(map(str.isalnum, block)) for block in iter(lambda: text.read(1 << 16), "")):
            raise LoraKitError(f"{name} begins with {HEADER_SEARCH_LINES} or more blank lines. Remove them.")
        return
    if repeated := [column for column, count in Counter(header.names).items() if column and count > 1]:
        raise LoraKitError(f"{name}, line {header.line}: the column {brief(repeated[0])} is named twice. Rename one.")
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST))
    lines = _RowLines(text, name)
    for _ in range(header.line):
        next(lines)
    parser = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=header.is_padded, strict=True)
    while True:
        lines.start_row()
        try:
            cells = next(parser, None)
        except csv.Error as error:
            yield _misquoted_row(lines, header, error)
            continue
        if cells is None:
            return
        if any(map(str.strip, cells)):
            yield _record(lines.where, cells, header)


def _misquoted_row(lines: _RowLines, header: Header, error: csv.Error) -> RawRow:
    if lines.number > lines.first_number or not lines.last:  # other rows may have gone into the cell: not skippable
        raise LoraKitError(
            f"{lines.where}: a quote that opens in this row is not closed properly by line {lines.number}. {_QUOTING}"
        ) from error
    if header.delimiter == "\t":  # TSV is often written with no quoting, so a cell may well start with a quotation
        return _record(lines.where, lines.last.removesuffix("\n").split("\t"), header)
    return RowError(f"{lines.where}: a cell goes on after its closing quote. {_QUOTING}")


def _record(where: str, cells: list[str], header: Header) -> RawRow:
    names = header.names
    if len(cells) < len(names):
        return RowError(
            f"{where}: the row has {len(cells)} of the header's {len(names)} cells, and none for "
            f"{brief(names[-1])}. Add what is missing, and put cells that hold a line break in quotes."
        )
    if any(map(str.strip, cells[len(names) :])):
        return RowError(
            f"{where}: the row has {len(cells)} cells but the header on line {header.line} names {len(names)}. "
            f"Put cells that hold {header.delimiter!r} in quotes."
        )
    if len(names) > 1 and all(normal_name(cell) == name for cell, name in zip(cells, names, strict=False)):
        return RowError(f"{where}: the row repeats the header. Remove it.")
    return where, {name: cell for name, cell in zip(names, cells, strict=False) if name}


def _refuse_structured(lines: list[str], name: str, known: Set[str]) -> None:
    """Editors and spreadsheets save rows as .txt too, and training on their syntax would go unnoticed."""
    start = "\n".join(lines).lstrip()[:4096]
    keys = {normal_name(key) for key in re.findall(r'"([^"]{1,100})"\s*:', start)}
    if start.startswith(("{", "[")) and keys & known:
        raise LoraKitError(f"{name} seems to hold JSON rows, not plain text. Rename it to end in .jsonl.")
    for delimiter in DELIMITERS:
        header = split_header(start.partition("\n")[0], 1, delimiter)
        if header.count_known(known) > 1:
            raise LoraKitError(f"{name} starts with column names, so it is not plain text. Rename it to end in .csv.")
