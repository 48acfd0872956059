"""Tokenised examples on disk, read one at a time so that memory does not grow with the data."""

import struct
import weakref
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from lora_kit.common import read_json
from lora_kit.data.attachments import FIRST_ID
from lora_kit.data.examples import Example

SUMMARY = "summary.json"
_TOKENS, _INDEX = "tokens.bin", "index.bin"
_ENTRY = struct.Struct("<qii")  # first token, length, answer length
_ENTRIES = np.dtype([("start", "<i8"), ("length", "<i4"), ("answer", "<i4")])


def write_examples(folder: Path, examples: Iterable[Example]) -> None:
    with (folder / _TOKENS).open("wb") as tokens, (folder / _INDEX).open("wb") as index:
        for example in examples:
            index.write(_ENTRY.pack(tokens.tell() // 4, len(example), int(example.answer.sum())))
            # The low bit is the answer flag. The ids of attachments do not fit, and follow the others.
            is_attached = example.ids >= FIRST_ID
            tokens.write((np.where(is_attached, -1, example.ids) * 2 + example.answer).astype("<i4").tobytes())
            tokens.write(example.ids[is_attached].astype("<i8").tobytes())


class ExampleStore(Sequence[Example]):
    def __init__(self, folder: Path) -> None:
        self.summary: dict[str, Any] = read_json(folder / SUMMARY)
        self.fingerprint: str = self.summary["fingerprint"]
        self._count = (folder / _INDEX).stat().st_size // _ENTRY.size
        # Held open, so that a run outlives the clearing of the cache.
        self._files = {name: (folder / name).open("rb") for name in (_TOKENS, _INDEX)}
        for file in self._files.values():
            weakref.finalize(self, file.close)

    def __len__(self) -> int:
        return self._count

    @overload
    def __getitem__(self, index: int) -> Example: ...
    @overload
    def __getitem__(self, index: slice) -> list[Example]: ...
    def __getitem__(self, index: int | slice) -> Example | list[Example]:
        wanted = range(len(self))[index]
        if isinstance(wanted, range):
            return [self[each] for each in wanted]
        start, length, _ = _ENTRY.unpack(self._read(_INDEX, wanted * _ENTRY.size, _ENTRY.size))
        packed = np.frombuffer(self._read(_TOKENS, start * 4, length * 4), dtype="<i4").astype(np.int64)
        ids, is_attached = packed >> 1, packed < 0
        ids[is_attached] = np.frombuffer(self._read(_TOKENS, (start + length) * 4, is_attached.sum() * 8), dtype="<i8")
        return Example(ids, (packed & 1).astype(np.bool_))

    def lengths(self) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        """Every example's length, and its answer's."""
        entries = np.frombuffer(self._read(_INDEX, 0, -1), dtype=_ENTRIES)
        return entries["length"], entries["answer"]

    @property
    def longest(self) -> int:
        return int(self.lengths()[0].max())

    @property
    def longest_answer(self) -> int:
        return int(self.lengths()[1].max())

    def describe(self) -> str:
        lines = [f"{len(self):,} examples"]
        for name, counts in zip(("Tokens", "Supervised"), self.lengths(), strict=True):
            low, median, high, most = np.percentile(counts, [0, 50, 95, 100]).round().astype(int)
            total = counts.sum(dtype=np.int64)
            lines.append(
                f"{name}: {total:,} in all; min {low:,}, median {median:,}, 95th percentile {high:,}, max {most:,}"
            )
        return "\n".join(lines)

    def _read(self, name: str, start: int, size: int) -> bytes:
        self._files[name].seek(start)
        return self._files[name].read(size)


def content_files(folder: Path) -> list[Path]:
    return [folder / _TOKENS, folder / _INDEX]
