"""Reading small files with clear errors, and writing files so that a crash leaves the old or the new."""

import contextlib
import ctypes
import json
import os
import re
import shutil
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lora_kit.common.errors import LoraKitError, suggest
from lora_kit.common.logs import warn_once

_PARTIAL = ".partial-"


def absolute(source: str) -> str:
    """A name that finds the same thing from any working folder."""
    path = Path(os.path.expanduser(source))  # noqa: PTH111 - pathlib's raises on an unknown user
    return str(path.resolve()) if path.exists() else source


def suggest_path(path: Path) -> str:
    """A sentence, with a leading space, that offers the nearest name in the path's folder. Empty if none is near."""
    with contextlib.suppress(OSError):
        others = sorted(path.parent.iterdir())
        with_ending = [other.name for other in others if other.stem == path.name]
        return f" Did you mean '{with_ending[0]}'?" if with_ending else suggest(path.name, (o.name for o in others))
    return ""


def note_local_owner(hub_id: str) -> None:
    """Say that owner/name is taken for a Hub id, if a folder named like its owner could make it a mistyped path."""
    if "/" in hub_id and (path := Path(hub_id)).parent.is_dir():
        message = f"There is no file or folder {hub_id}, so it is looked for on the Hub.{suggest_path(path)}"
        warn_once(message, key=str(path.absolute()))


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
    """Write a value as indented JSON."""
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def write_text(path: Path, text: str) -> None:
    with staged_file(path) as staging:
        staging.write_text(text, encoding="utf-8", errors="backslashreplace")


@contextlib.contextmanager
def staged_file(path: Path, key: str | None = None) -> Iterator[Path]:
    """Yield a path to write. It replaces `path` only if the block succeeds."""
    with staging_beside(path, key=key) as staging:
        yield staging
        sync(staging)
        staging.replace(path)


@contextlib.contextmanager
def staged_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder to fill. It replaces the folder `path` only if the block succeeds."""
    path = path.resolve()
    must_stay = os.path.ismount(path) or path == Path.cwd()  # so its files are replaced one by one
    with staging_beside(path / "files" if must_stay else path, path) as staging:
        staging.mkdir()
        yield staging
        for written in (*staging.rglob("*"), staging):
            sync(written)
        if must_stay:
            for written in list(staging.iterdir()):
                written.replace(path / written.name)
        elif path.exists():
            _exchange(staging, path)
        else:
            staging.rename(path)


def numbered(folder: Path, stem: str) -> dict[int, Path]:
    """What in a folder is called `stem`-N, by N, in order."""
    endings = ((path.name.removeprefix(f"{stem}-"), path) for path in folder.glob(f"{stem}-*"))
    return dict(sorted((int(ending), path) for ending, path in endings if ending.isdecimal()))


def remove(path: Path) -> None:
    """Delete a file or folder, if there is one. A crash never leaves half a folder under its own name."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path.rename(_partial_name(path)))
    else:
        path.unlink(missing_ok=True)


def is_partial(path: Path) -> bool:
    """Whether this is a file or folder that a writer of ours has not finished."""
    return bool(re.fullmatch(rf"{re.escape(_PARTIAL)}[0-9a-f]{{12}}(\.\w+)?", path.name))


def _partial_name(path: Path, key: str | None = None) -> Path:
    return path.with_name(f"{_PARTIAL}{key or uuid.uuid4().hex[:12]}{path.suffix}")


@contextlib.contextmanager
def staging_beside(path: Path, shown: Path | None = None, key: str | None = None) -> Iterator[Path]:
    """Yield a name next to `path`, and so on its disk, that is gone after the block. A failed write is explained."""
    from safetensors import SafetensorError

    staging = _partial_name(path, key)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield staging
        sync(path.parent)
    except (OSError, SafetensorError) as error:
        raise LoraKitError(
            f"Cannot write {shown or path}: {error}. What was saved before is intact. Free some space or choose "
            "another place."
        ) from error
    finally:
        with contextlib.suppress(OSError):
            remove(staging)


def sync(path: Path) -> None:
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
