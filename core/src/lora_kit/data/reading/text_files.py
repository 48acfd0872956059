"""Streams plain text, one example a line."""

import re
from collections.abc import Iterator, Set
from typing import TextIO

from lora_kit.common import LoraKitError
from lora_kit.data.reading.headers import DELIMITERS, split_header
from lora_kit.data.reading.rows import Record, RowError, normal_name
from lora_kit.data.reading.streams import filled_lines, first_lines


def read_text(text: TextIO, name: str, known: Set[str]) -> Iterator[Record]:
    _refuse_structured(first_lines(text, 5), name, known)
    for line in filled_lines(text, name):
        yield line if isinstance(line, RowError) else (line[0], {"text": line[1]})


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
