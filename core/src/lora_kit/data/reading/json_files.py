"""Streams rows from JSON Lines."""

import json
from collections.abc import Iterator
from typing import ClassVar

from lora_kit.data.reading.formats import FileFormat
from lora_kit.data.reading.rows import DECODER, TOO_DEEP, RawRow, RowError, syntax_problem


class JsonLines(FileFormat):
    """A plugin's format for the same endings takes its place."""

    endings: ClassVar = dict.fromkeys((".jsonl", ".json", ".ndjson"), "json")
    decoder: ClassVar = DECODER
    """It keeps each number's spelling, and marks an object that has a key twice."""
    problem = staticmethod(syntax_problem)

    def rows(self) -> Iterator[RawRow]:
        return (line if isinstance(line, RowError) else _parse_line(*line) for line in self.lines())


def _parse_line(where: str, line: str) -> RawRow:
    try:
        return where, DECODER.decode(line)
    except json.JSONDecodeError as error:
        problem = f"{syntax_problem(error)}, column {error.colno}"
        return RowError(f"{where}: not valid JSON ({problem}). Each line must be one whole JSON object.")
    except RecursionError:
        return RowError(f"{where}: the row {TOO_DEEP}")
