"""Opens a data file as bytes or text, through gzip if need be, and reads lines of bounded length."""

import contextlib
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TextIO, cast

from lora_kit.common import LoraKitError
from lora_kit.data.reading.encodings import MARK_BAD_BYTES, choose_encoding
from lora_kit.data.reading.encodings import check_encoding as check_encoding
from lora_kit.data.reading.notices import Notices
from lora_kit.data.reading.rows import MAX_CHARACTERS, TOO_LONG, RowError

_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh91AY": "compressed with bzip2",
    b"\x1f\x8b": "compressed twice",
    b"%PDF-": "a PDF document",
}


@contextlib.contextmanager
def open_bytes(path: Path, name: str) -> Iterator[IO[bytes]]:
    """The file's contents. gzip is known by its first bytes, since browsers unpack files and keep the name."""
    try:
        with path.open("rb") as raw:
            file = cast(IO[bytes], gzip.GzipFile(fileobj=raw)) if raw.peek(2).startswith(b"\x1f\x8b") else raw
            _refuse_other_formats(file.read(64), name)
            file.seek(0)
            yield file
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise LoraKitError(f"{name} is a damaged or cut-off gzip file ({error}). Copy or compress it again.") from error
    except OSError as error:
        raise unreadable(path, error) from error


def unreadable(path: Path, error: OSError) -> LoraKitError:
    return LoraKitError(f"Cannot read {path}: {error.strerror or error}. Check the path and its permissions.")


def _refuse_other_formats(head: bytes, name: str) -> None:
    if head.startswith(b"version https://git-lfs"):
        raise LoraKitError(f"{name} is a Git LFS pointer, not the data. Run: git lfs pull")
    for magic, what in _OTHER_FORMATS.items():
        if head.startswith(magic):
            raise LoraKitError(f"{name} is {what}. Unpack it, or save it as CSV, JSON Lines or Parquet.")


@contextlib.contextmanager
def open_text(file: IO[bytes], name: str, given_encoding: str | None, notices: Notices) -> Iterator[TextIO]:
    """The file as text, with every kind of line end as a line feed."""
    encoding = choose_encoding(file, name, given_encoding)
    file.seek(0)
    try:
        with io.TextIOWrapper(file, encoding, MARK_BAD_BYTES) as text:
            yield text
    except UnicodeError as error:
        raise LoraKitError(f"{name} cannot be read as {encoding}: {error}. Give another --encoding.") from error


def filled_lines(text: TextIO, name: str) -> Iterator[tuple[str, str] | RowError]:
    """The place and text of each line that is not blank. A line over the limit is refused before the rest is read."""
    number = 0
    while line := text.readline(MAX_CHARACTERS + 1):
        number += 1
        if len(line) > MAX_CHARACTERS and not line.endswith("\n"):
            yield RowError(f"{name}, line {number}: {TOO_LONG}. Shorten it, and keep to one example a line.")
            while line and not line.endswith("\n"):
                line = text.readline(1 << 20)
        elif line := line.lstrip("\ufeff").rstrip():  # files that were joined end to end keep their byte-order marks
            yield f"{name}, line {number}", line


def first_lines(text: TextIO, count: int) -> list[str]:
    """The file's first lines, for telling its form, with long ones cut short. Rewinds the file."""
    lines = text.read(1 << 20).split("\n", count)[:count]
    text.seek(0)
    return lines
