"""Keeps bytes out of memory."""

import tempfile
import threading
import weakref
from collections.abc import Callable
from typing import IO

from lora_kit import LoraKitError


class Spill:
    """A temporary file with no name, so that nothing is left however the process ends."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._lock = threading.Lock()

    def put(self, data: bytes) -> Callable[[], bytes]:
        """Returns what reads them back."""
        try:
            with self._lock:
                if not (file := self._file):
                    file = self._file = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as this object
                    weakref.finalize(self, file.close)
                start, size = file.seek(0, 2), file.write(data)
                file.flush()
        except OSError as error:
            problem = f"Cannot keep images in {tempfile.gettempdir()} ({error.strerror})"
            raise LoraKitError(f"{problem}. Set TMPDIR to a folder with more room.") from error

        def read() -> bytes:
            with self._lock:
                file.seek(start)
                return file.read(size)

        return read
