"""Finds the header and the delimiter of a CSV or TSV file."""

import csv
import re
from collections.abc import Set
from dataclasses import dataclass

from lora_kit.commands import LoraKitError
from lora_kit.readers import normal_name

HEADER_SEARCH_LINES = 30
DELIMITERS = ",;\t|"
_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "pipe": "|", "space": " "}


@dataclass(frozen=True)
class Header:
    line: int
    delimiter: str
    names: list[str]
    is_padded: bool  # a space follows each delimiter

    @property
    def width(self) -> int:
        return sum(map(bool, self.names))

    def count_known(self, known: Set[str]) -> int:
        return len(known & set(self.names))


def parse_delimiter(option: str) -> str:
    delimiter = _DELIMITER_NAMES.get(option.lower(), option)
    if len(delimiter) != 1 or delimiter in '"\r\n\0':
        raise LoraKitError(f"--delimiter cannot be {option!r}. Give one character, such as ';', or the word tab.")
    return delimiter


def split_header(line: str, number: int, delimiter: str) -> Header:
    cells = next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True), [])
    names = [normal_name(cell) for cell in cells]
    while names and not names[-1]:
        names.pop()
    is_padded = len(names) > 1 and line.count(delimiter + " ") >= len(names) - 1
    return Header(number, delimiter, names, is_padded)


def find_header(lines: list[str], name: str, known: Set[str], given: str | None, usual: str) -> Header | None:
    """The first line that names known columns and has only titles above it; else the first that is no comment."""
    numbered = list(enumerate(lines, 1))
    if hint := re.fullmatch(r'"?sep=(.)"?\1*', lines[0].strip(" "), re.IGNORECASE):  # as Excel reads it
        given, numbered = given or parse_delimiter(hint[1]), numbered[1:]
    delimiters = [given] if given else list(dict.fromkeys(usual + DELIMITERS))
    above: list[list[Header]] = []
    for number, line in numbered:
        readings = [split_header(line, number, delimiter) for delimiter in delimiters]
        readings.sort(key=lambda header: (header.count_known(known), header.width), reverse=True)
        best = readings[0]
        if not all(header.width for header in readings):
            continue
        # One known word may be a value in a table whose own header is unknown.
        is_below_titles = all(
            title[0].width < best.width or (title[0].width == 1 and above[-1][0].line < number - 1) for title in above
        )
        if best.count_known(known) > 1 or (best.count_known(known) and is_below_titles):
            return _only_reading(readings, name, known)
        if not line.startswith("#"):
            above.append(readings)
    return _only_reading(above[0], name, known) if above else None


def _only_reading(readings: list[Header], name: str, known: Set[str]) -> Header:
    best = readings[0]
    for other in readings[1:]:
        if other.width == best.width > 1 and other.count_known(known) == best.count_known(known):
            raise LoraKitError(
                f"{name}, line {best.line}: the columns could be separated by {best.delimiter!r} or by "
                f"{other.delimiter!r}. Say which with --delimiter."
            )
    return best
