"""Reading small files with clear errors, and writing files so that a crash leaves the old or the new."""

import contextlib
import ctypes
import json
import os
import shutil
import sys
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TextIO

from lora_kit.common.errors import LoraKitError
from lora_kit.common.ranks import is_leader

_PARTIAL = ".partial-"


def absolute(source: str) -> str:
    """A name that finds the same thing from any working folder."""
    path = Path(os.path.expanduser(source))  # noqa: PTH111 - pathlib's raises on an unknown user
    return str(path.resolve()) if path.exists() else source


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object in a file."""
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise LoraKitError(f"Cannot read {path}: {error}. Restore the file or download it again.") from error
    if not isinstance(value, dict):
        raise LoraKitError(f"{path} should hold a JSON object. Restore the file or download it again.")
    return value


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def write_text(path: Path, text: str) -> None:
    with staged_file(path) as staging:
        staging.write_text(text, encoding="utf-8")


@contextlib.contextmanager
def staged_file(path: Path) -> Iterator[Path]:
    """Yield a path to write. It replaces `path` only if the block succeeds."""
    with _staging(path) as staging:
        yield staging
        _sync(staging)
        staging.replace(path)


@contextlib.contextmanager
def staged_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder to fill. It replaces the folder `path` only if the block succeeds."""
    path = path.resolve()
    with _staging(path) as staging:
        staging.mkdir()
        yield staging
        for written in (*staging.rglob("*"), staging):
            _sync(written)
        if path.exists():
            _exchange(staging, path)
        else:
            staging.rename(path)


@contextlib.contextmanager
def new_folder(name: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a folder to fill. If the block succeeds, its contents move to `name`, which must be new or empty."""
    path = Path(name).expanduser()
    if path.is_file() or any(path.glob("*")):
        raise LoraKitError(f"{path} is not empty. Choose a new or empty folder for --output.")
    path.mkdir(parents=True, exist_ok=True)
    with _staging(path / "new") as staging:
        staging.mkdir()
        yield staging
        for written in list(staging.iterdir()):  # the folder itself stays: it may be the shell's own
            written.rename(path / written.name)


def numbered(folder: Path, stem: str) -> dict[int, Path]:
    """What in a folder is called `stem`-N, by N, in order."""
    endings = ((path.name.removeprefix(f"{stem}-"), path) for path in folder.glob(f"{stem}-*"))
    return dict(sorted((int(ending), path) for ending, path in endings if ending.isdecimal()))


def check_replaceable(name: str | os.PathLike[str], is_ours: Callable[[bytes], bool], what: str) -> None:
    """Of the files that exist, a command replaces only one whose first line shows that it wrote it."""
    path = Path(name).expanduser()
    if path.is_file() and path.stat().st_size and not path.is_relative_to("/dev"):
        with path.open("rb") as file:
            if is_ours(file.readline()):
                return
    elif not path.is_dir():
        return
    raise LoraKitError(f"{name} exists, and is something other than {what}. Name a new file.")


@contextlib.contextmanager
def text_output(name: str | os.PathLike[str]) -> Iterator[TextIO]:
    """A file that appears when it is whole, or a stream such as /dev/stdout."""
    path = Path(name).expanduser()
    is_stream = path.exists() and (not path.is_file() or path.parent == Path("/dev"))
    with (
        contextlib.nullcontext(path) if is_stream else staged_file(path.resolve()) as target,
        target.open("a" if is_stream else "w", encoding="utf-8") as file,
    ):
        yield file


@contextlib.contextmanager
def json_lines(path: str | os.PathLike[str] | None) -> Iterator[Callable[[Mapping[str, Any]], object]]:
    """Yield a function that writes a line. The file appears when all are written. Only rank 0 writes, given a path."""
    if path is None or not is_leader():
        yield lambda _: None
        return
    with text_output(path) as file:
        yield lambda line: file.write(json.dumps(line, ensure_ascii=False) + "\n")


def remove(path: Path) -> None:
    """Delete a file or folder, if there is one. A crash never leaves half a folder under its own name."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path.rename(_partial_name(path)))
    else:
        path.unlink(missing_ok=True)


def remove_partial_writes(folder: Path) -> None:
    """Delete what killed writers left in a folder that no other process is writing to."""
    for path in list(folder.glob(f"{_PARTIAL}*")):
        remove(path)


def _partial_name(path: Path) -> Path:
    return path.with_name(f"{_PARTIAL}{uuid.uuid4().hex[:12]}{path.suffix}")


@contextlib.contextmanager
def _staging(path: Path) -> Iterator[Path]:
    from safetensors import SafetensorError

    staging = _partial_name(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield staging
        _sync(path.parent)
    except (OSError, SafetensorError) as error:
        raise LoraKitError(
            f"Cannot write {path}: {error}. What was saved before is intact. Free some space or choose another place."
        ) from error
    finally:
        with contextlib.suppress(OSError):
            remove(staging)


def _sync(path: Path) -> None:
    if sys.platform == "win32":  # which cannot open a folder, nor flush a file opened for reading
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _exchange(first: Path, second: Path) -> None:
    """Swap two folders: in one step where the system can, else by renames that never delete either."""
    current_folder, rename_exchange = -100, 2  # AT_FDCWD and RENAME_EXCHANGE
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    if renameat2 and renameat2(current_folder, bytes(first), current_folder, bytes(second), rename_exchange) == 0:
        return
    aside = second.rename(second.with_name(f"{second.name}.previous-{uuid.uuid4().hex[:6]}"))
    first.rename(second)
    aside.rename(first)
