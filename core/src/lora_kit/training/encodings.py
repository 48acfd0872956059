"""Finds the --encoding with which a run read its data. An earlier release may have detected another than this one."""

import contextlib
import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from lora_kit.common import LoraKitError, quiet
from lora_kit.data.reading.reader import Reader
from lora_kit.data.reading.streams import ENCODINGS
from lora_kit.settings import ReadSettings
from lora_kit.training.run_data import fingerprint_of

_BEYOND_ASCII = re.compile(r"[^\x00-\x7f]+")


def is_utf8(sources: Sequence[str], reading: ReadSettings) -> bool:
    """Whether it loses no row to its bytes, as Latin-1 never does."""
    counts = dict.fromkeys(("utf-8", "latin-1"), 0)
    for encoding in counts:
        with contextlib.suppress(LoraKitError):  # no row is left
            counts[encoding] = len(
                list(Reader(sources, reading.replace(encoding=encoding, skip_bad_rows=True)).read(bool))
            )
    return counts["utf-8"] >= counts["latin-1"]


def advice_by_examples(
    sources: Sequence[str], reading: ReadSettings, read: Callable[[ReadSettings], Sequence[object]], fingerprint: object
) -> str:
    """A sentence on how to get the examples that had this fingerprint. Empty if their encoding is not the cause."""
    is_plain = is_utf8(sources, reading)
    for encoding in ("utf-8",) * bool(reading.encoding) if is_plain else ENCODINGS[1:]:
        with contextlib.suppress(LoraKitError), quiet():
            if fingerprint_of(read(reading.replace(encoding=encoding))) == fingerprint:
                return _advice(encoding)
    return "" if is_plain else " No --encoding gives the run's examples. If the files have several, save all as UTF-8."


def advice_by_text(sources: Sequence[str], reading: ReadSettings, run: Path) -> str:
    """The same for a run of rounds, which keeps no such fingerprint: by the words in its first round's files."""
    texts = (file.read_text("utf-8", "replace") for file in run.glob("round-1/*.jsonl"))
    kept, shared = {word for text in texts for word in _BEYOND_ASCII.findall(text)}, {reading.encoding: 0}
    for encoding in (reading.encoding, *ENCODINGS[1:]) if kept and not is_utf8(sources, reading) else ():
        with contextlib.suppress(LoraKitError):
            shared[encoding] = len(kept & _words(sources, reading.replace(encoding=encoding)))
    return "" if (best := max(shared, key=shared.__getitem__)) == reading.encoding else _advice(best)


def _words(sources: Sequence[str], reading: ReadSettings) -> set[str]:
    rows = Reader(sources, reading).read(lambda row: json.dumps(row.fields, ensure_ascii=False, default=str))
    return {word for row in rows for word in _BEYOND_ASCII.findall(row)}


def _advice(encoding: str | None) -> str:
    return f" {f'--encoding {encoding}' if encoding else 'Leaving out --encoding'} gives the examples that the run had."
