"""The file's header, metadata and index. Every length is checked against the file before it is used."""

import json
import math
import mmap
import struct
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lora_kit import LoraKitError

_HEADER = struct.Struct("<4sBBHIQIQQI20x")
_OLDER = {b"APR1": "the older APR1 layout", b"APRN": "version 1, which holds a classical model"}
_REFUSED = {0x1: "compressed (LZ4)", 0x2: "compressed (zstd)", 0x4: "encrypted", 0x10: "sharded", 0x800: "column-major"}
_SIGNED = 0x8
_ALIGNMENT, _MOST_METADATA, _MOST_TENSORS, _LONGEST_NAME, _MOST_DIMENSIONS = 64, 16 << 20, 100_000, 256, 8


class Entry(NamedTuple):
    code: int  # of the dtype
    shape: tuple[int, ...]
    start: int  # in the file
    length: int  # in bytes

    @property
    def values(self) -> int:
        return math.prod(self.shape)


class Container:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with path.open("rb") as file:
                self._check_magic(file.read(_HEADER.size))
                self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except OSError as error:
            raise LoraKitError(f"Cannot read {path}: {error}. Check its permissions.") from error
        header = self._map[: _HEADER.size]
        _, major, _, flags, count, metadata_at, metadata_size, index_at, data_at, checksum = _HEADER.unpack(header)
        if checksum and checksum != zlib.crc32(header[:40] + header[44:]):  # some writers leave it unset
            raise self.corrupt("its header fails its checksum")
        if major != 2:
            raise self._unsupported(f"has format version {major}")
        if refused := [what for bit, what in _REFUSED.items() if flags & bit]:
            raise self._unsupported(f"is {' and '.join(refused)}")
        self.metadata = self._read_metadata(metadata_at, metadata_size)
        self._span(data_at, 0, "the tensor data")
        self.entries = self._read_index(index_at, count, data_at)
        if not flags & _SIGNED:  # a signature's place is not documented
            self._check_footer(max((entry.start + entry.length for entry in self.entries.values()), default=data_at))

    def bytes_of(self, entry: Entry) -> NDArray[np.uint8]:
        """A view of the file. Call `release` when done with it."""
        return np.frombuffer(self._map, np.uint8, entry.length, entry.start)

    def release(self) -> None:
        """Let go of the pages read so far, or they would count as this process's memory."""
        if hasattr(mmap, "MADV_DONTNEED"):
            self._map.madvise(mmap.MADV_DONTNEED)

    def corrupt(self, cause: str) -> LoraKitError:
        return LoraKitError(f"{self.path} is truncated or corrupt: {cause}. Download or export it again.")

    def _unsupported(self, what: str) -> LoraKitError:
        return LoraKitError(f"{self.path} {what}. Export it again as one plain, row-major file of version 2.")

    def _check_magic(self, header: bytes) -> None:
        if header[:4] in _OLDER:
            raise self._unsupported(f"is in {_OLDER[header[:4]]}")
        if len(header) < _HEADER.size:
            raise self.corrupt(f"it has only {len(header)} bytes")
        if header[:4] not in (b"APR\0", b"APR2"):
            raise self.corrupt(f"it begins with {header[:4]!r}, so it is not an .apr file")

    def _span(self, start: int, length: int, what: str) -> slice:
        if start < _HEADER.size or start + length > len(self._map):
            raise self.corrupt(f"{what} lies outside the file, at bytes {start:,} to {start + length:,}")
        return slice(start, start + length)

    def _read_metadata(self, start: int, length: int) -> dict[str, Any]:
        span = self._span(start, length, "the metadata")
        if length > _MOST_METADATA:
            raise self.corrupt(f"its metadata has {length:,} bytes, over the format's 16 MiB")
        try:
            metadata = json.loads(self._map[span].rstrip(b"\0").decode())
        except (ValueError, RecursionError):
            metadata = None
        if not isinstance(metadata, dict):
            raise self.corrupt("its metadata is not a JSON object")
        return {key: value for key, value in metadata.items() if value is not None}

    def _read_index(self, position: int, count: int, data_at: int) -> dict[str, Entry]:
        def take(layout: str) -> tuple[Any, ...]:
            nonlocal position
            span = self._span(position, struct.calcsize(layout), "the tensor index")
            position = span.stop
            return struct.unpack(layout, self._map[span])

        if count > _MOST_TENSORS:
            raise self.corrupt(f"it claims {count:,} tensors")
        entries: dict[str, Entry] = {}
        for number in range(1, count + 1):
            (name_length,) = take("<H")
            raw_name, code, rank = take(f"<{name_length}sBB")
            name = raw_name.decode(errors="replace")
            if not 0 < name_length <= _LONGEST_NAME or rank > _MOST_DIMENSIONS or name in entries:
                raise self.corrupt(f"entry {number} of its index has a bad or repeated name, or too many dimensions")
            *shape, offset, length = take(f"<{rank + 2}Q")
            entries[name] = Entry(code, tuple(shape), self._span(data_at + offset, length, repr(name)).start, length)
        if sum(entry.length for entry in entries.values()) > 2 * len(self._map):
            raise self.corrupt("its tensors overlap")
        return entries

    def _check_footer(self, end: int) -> None:
        size, padding = len(self._map), -end % _ALIGNMENT
        if size - end in (0, padding):  # it is optional
            return
        if size - end not in (4, padding + 4):
            raise self.corrupt(f"{size - end:,} bytes follow its last tensor")
        checksum = 0
        for start in range(0, size - 4, block := 1 << 24):
            checksum = zlib.crc32(self._map[start : min(start + block, size - 4)], checksum)
            self.release()
        if checksum != int.from_bytes(self._map[-4:], "little"):
            raise self.corrupt("its contents fail their checksum")
