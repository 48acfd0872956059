"""Streams rows from CSV and TSV files. Every cell stays text."""

import csv
from collections import Counter
from collections.abc import Iterator, Set
from typing import Self, TextIO

from lora_kit.common import LoraKitError
from lora_kit.data.reading.headers import HEADER_SEARCH_LINES, Header, find_header
from lora_kit.data.reading.rows import MAX_CHARACTERS, TOO_LONG, Record, RowError, brief, normal_name
from lora_kit.data.reading.streams import first_lines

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
        self.last = self._text.readline(MAX_CHARACTERS + 1)
        if not self.last:
            raise StopIteration
        self.number += 1
        self._size += len(self.last)
        if self._size > MAX_CHARACTERS:
            raise LoraKitError(f"{self.where}: {TOO_LONG}. Shorten it, or close a quote that was left open.")
        return self.last


def read_csv(text: TextIO, name: str, known: Set[str], delimiter: str | None, usual_delimiter: str) -> Iterator[Record]:
    header = find_header(first_lines(text, HEADER_SEARCH_LINES), name, known, delimiter, usual_delimiter)
    if header is None:
        if any(any(map(str.isalnum, block)) for block in iter(lambda: text.read(1 << 16), "")):
            raise LoraKitError(f"{name} begins with {HEADER_SEARCH_LINES} or more blank lines. Remove them.")
        return
    if repeated := [column for column, count in Counter(header.names).items() if column and count > 1]:
        raise LoraKitError(f"{name}, line {header.line}: the column {brief(repeated[0])} is named twice. Rename one.")
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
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


def _misquoted_row(lines: _RowLines, header: Header, error: csv.Error) -> Record:
    if lines.number > lines.first_number or not lines.last:  # other rows may have gone into the cell: not skippable
        raise LoraKitError(
            f"{lines.where}: a quote that opens in this row is not closed properly by line {lines.number}. {_QUOTING}"
        ) from error
    if header.delimiter == "\t":  # TSV is often written with no quoting, so a cell may well start with a quotation
        return _record(lines.where, lines.last.removesuffix("\n").split("\t"), header)
    return RowError(f"{lines.where}: a cell goes on after its closing quote. {_QUOTING}")


def _record(where: str, cells: list[str], header: Header) -> Record:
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
