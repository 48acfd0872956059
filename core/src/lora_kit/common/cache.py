"""Things that can be computed again, kept on disk. LORA_KIT_CACHE moves them."""

import atexit
import functools
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from lora_kit.common.files import staged_folder
from lora_kit.common.hashing import digest, file_digest
from lora_kit.common.logs import log

_CHECKSUM = ".checksum"


def cache_root() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("LORA_KIT_CACHE") or home / "lora-kit")


def cached_folder(kind: str, key: object, fill: Callable[[Path], None]) -> Path:
    """The folder that `fill` makes for this key. It is verified on each use, and made again if damaged."""
    root = cache_root()
    if _is_intact(folder := root / kind / digest(key)):
        return folder
    try:
        lock = _locked(folder)
    except OSError:
        lock = _locked(folder := _stand_in(root) / kind / folder.name)
    try:
        if not _is_intact(folder):  # another process may have made it meanwhile
            with staged_folder(folder) as staging:
                fill(staging)
                (staging / _CHECKSUM).write_text(_checksum(staging))
    finally:
        lock.release()
    return folder


def _locked(folder: Path) -> FileLock:
    folder.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder.with_suffix(".lock"))
    lock.acquire()
    return lock


@functools.cache
def _stand_in(root: Path) -> Path:
    log.warning(f"The cache {root} is read-only, so what it lacks is computed on every start. See LORA_KIT_CACHE.")
    folder = tempfile.mkdtemp(prefix="lora-kit-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _checksum(folder: Path) -> str:
    return digest({file.name: file_digest(file) for file in folder.iterdir() if file.name != _CHECKSUM})


def _is_intact(folder: Path) -> bool:
    try:
        return (folder / _CHECKSUM).read_bytes() == _checksum(folder).encode()
    except OSError:
        return False
