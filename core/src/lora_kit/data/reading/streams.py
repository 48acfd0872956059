"""Opens a data file as bytes or text, through gzip if need be."""

import codecs
import contextlib
import gzip
import io
import os
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, TextIO, cast

from lora_kit.common import LoraKitError, log
from lora_kit.data.reading.rows import BAD_BYTE

MARK_BAD_BYTES = "lora-kit-mark"
codecs.register_error(MARK_BAD_BYTES, lambda error: (BAD_BYTE, error.end))
_UNMISTAKABLE = ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
# What editors and spreadsheets save. Given its DOS and mainframe pages too, chardet misreads short Western texts.
ENCODINGS = (
    *("ascii", "utf-8", *_UNMISTAKABLE, *(f"cp{number}" for number in (*range(1250, 1259), 874, 932, 949))),
    *("gb18030", "big5hkscs", "euc-jis-2004", "koi8-r", "iso8859-2", "mac-roman"),
)
_SAMPLE_BYTES, _MOST_BLANK_BYTES = 1 << 18, 1 << 22
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh91AY": "compressed with bzip2",
    b"\x1f\x8b": "compressed twice",
    b"%PDF-": "a PDF document",
}


class _Unpacked(gzip.GzipFile):
    """A few bytes of gzip can stand for hours of blank lines, which no limit on rows would stop."""

    _blank = 0

    def read(self, size: int | None = -1) -> bytes:
        return self._counted(super().read(size))

    def read1(self, size: int = -1) -> bytes:
        return self._counted(super().read1(size))

    def seek(self, *position: Any) -> int:
        self._blank = 0
        return super().seek(*position)

    def _counted(self, block: bytes) -> bytes:
        self._blank += len(block) * (len(block.translate(None, b" \t\r\n,;|\0")) * 1000 < len(block))
        if self._blank > _MOST_BLANK_BYTES:
            raise LoraKitError(
                f"{self.name} unpacks to over {_MOST_BLANK_BYTES >> 20} MiB of blank lines. Remove them."
            )
        return block


@contextlib.contextmanager
def open_bytes(path: Path, name: str) -> Iterator[IO[bytes]]:
    """The file's contents. gzip is known by its first bytes, since browsers unpack files and keep the name."""
    try:
        with path.open("rb") as raw:
            file = cast(IO[bytes], _Unpacked(name, fileobj=raw)) if raw.peek(2).startswith(b"\x1f\x8b") else raw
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


def check_encoding(name: str) -> None:
    try:
        io.TextIOWrapper(io.BytesIO(b"text"), name, MARK_BAD_BYTES)
    except (LookupError, ValueError):
        raise LoraKitError(f"--encoding {name!r} is unknown. Use a name such as utf-8, cp1252 or gbk.") from None


@contextlib.contextmanager
def open_text(file: str | os.PathLike[str], encoding: str | None = None) -> Iterator[TextIO]:
    """A user's file as text, through gzip if need be. Without `encoding`, any but UTF-8 is announced."""
    path = Path(file).expanduser()
    with open_bytes(path, path.name) as raw, decoded(raw, path.name, encoding, "strict", log.warning) as text:
        yield text


@contextlib.contextmanager
def decoded(
    file: IO[bytes], name: str, given: str | None, errors: str, announce: Callable[[str], object]
) -> Iterator[TextIO]:
    """Every kind of line end becomes a line feed. A byte-order mark, UTF-16 and UTF-32 overrule the given encoding."""
    import chardet

    sample = file.read(_SAMPLE_BYTES) + file.readline(_SAMPLE_BYTES)  # half a character would rule UTF-8 out
    found = chardet.detect(sample, max_bytes=2 * _SAMPLE_BYTES, include_encodings=ENCODINGS, compat_names=False)
    # Where it cannot tell, any byte that is not UTF-8 gets an error that names --encoding.
    detected = found["encoding"] if found["encoding"] not in (None, "ascii") else "utf-8"
    encoding = given if given and detected not in _UNMISTAKABLE else str(detected)
    if not given and not encoding.startswith("utf-8"):
        lines = sample.decode(encoding, "replace").splitlines()
        shown = next((line for line in lines if not line.isascii()), lines[0])
        start = max(0, next((at for at, letter in enumerate(shown) if not letter.isascii()), 0) - 40)
        announce(
            f"{name} is not UTF-8, and is read as {encoding}: {shown[start : start + 120]!r}. If that is garbled, "
            "save it as UTF-8 or give --encoding (utf-8, for such a file with damaged rows)."
        )
    file.seek(0)
    check_encoding(encoding)
    try:
        with io.TextIOWrapper(file, encoding, errors) as text:
            yield text
    except UnicodeError as error:
        raise LoraKitError(f"{name} cannot be read as {encoding}: {error}. Fix it, or give --encoding.") from error
