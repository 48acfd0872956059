"""The rule for a command's single result file, such as predictions. See `outputs` for folders.

Its `Ledger` lies in the cache, not beside it. Where the cache has none, a file counts as a result by its lines alone.
"""

import contextlib
import fnmatch
import json
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TextIO

from lora_kit.common.cache import cache_root
from lora_kit.common.errors import LoraKitError
from lora_kit.common.files import staged_file
from lora_kit.common.hashing import digest
from lora_kit.common.ledger import Ledger
from lora_kit.common.outputs import Inputs, input_paths, lock, set_aside
from lora_kit.common.ranks import is_main_process

_LONGEST_LINE = 1 << 26  # bytes


def check_replaceable(
    name: str | os.PathLike[str],
    is_ours: Callable[[bytes], bool],
    what: str,
    *,
    inputs: Inputs | None = None,
    every_line: bool = False,
    only_grows: bool = False,
) -> None:
    """Raise unless the file is new, or an unchanged result by `is_ours` on its first line or on every line.

    Also raise if it is one of the inputs, or would be read with them from a folder or by a pattern. A file that
    `only_grows` may have been changed.
    """
    typed = Path(name).expanduser()
    if _is_stream(typed):
        return
    path, places = typed.resolve(), {typed.resolve(), typed.parent.resolve() / typed.name}
    patterns = [(kind, each) for kind, names in (inputs or {}).items() for each in names if not Path(each).exists()]
    overlaps = [kind for kind, found in input_paths(inputs or {}) if found in {*places, *(p.parent for p in places)}]
    overlaps += [kind for kind, pattern in patterns if _matches(path, pattern)]
    if overlaps:
        raise LoraKitError(f"{name} is the {overlaps[0]}, or would be read with it. Name a new file, somewhere else.")
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return
    if path.is_dir() or not _has_only(path, is_ours, every_line):
        raise LoraKitError(f"{name} exists, and is something other than {what}. Name a new file.")
    if not only_grows and (ledger := _ledger(path)).hashes and not ledger.vouches_for(path.name, path):
        raise LoraKitError(f"{name} was changed after lora-kit wrote it, so it is never replaced. Name a new file.")


@contextlib.contextmanager
def text_output(name: str | os.PathLike[str]) -> Iterator[TextIO]:
    """A file that appears when it is whole, or a stream such as /dev/stdout. Call `check_replaceable` first."""
    if _is_stream(path := Path(name).expanduser()):
        with path.open("a", encoding="utf-8", errors="backslashreplace") as stream:
            yield stream
        return
    with file_output(path) as staging, staging.open("w", encoding="utf-8", errors="backslashreplace") as file:
        yield file


@contextlib.contextmanager
def file_output(name: str | os.PathLike[str]) -> Iterator[Path]:
    """As `text_output`, for any regular file. Yields a path to write, which takes the name if the block succeeds."""
    path = Path(name).expanduser().resolve()
    before = _version(path)
    # The file is staged under the same name each time, so that a rerun clears up after a kill.
    with _lock(path), staged_file(path, digest(path.name)[:12]) as staging:
        yield staging
        if _version(path) not in (before, None):
            set_aside(path)
    _record_hash(path)


@contextlib.contextmanager
def growing_output(name: str | os.PathLike[str], keep: Callable[[Path], int]) -> Iterator[Callable[[str], None]]:
    """As `text_output`, for a file that is of use before it is whole. Yields a function that adds text to it.

    `keep` is called with the file locked, and says how many of its bytes to keep. None goes until text is added.
    """
    path = Path(name).expanduser()
    with contextlib.ExitStack() as stack:
        if not (is_stream := _is_stream(path)):
            path = path.resolve()
            stack.enter_context(_lock(path))
        kept, file = 0 if is_stream or not path.exists() else keep(path), None

        def add(text: str) -> None:
            nonlocal file
            if file is None and not is_stream:
                with contextlib.suppress(OSError):
                    _forget(path)
                stack.callback(_record_hash, path)
                if path.exists():
                    os.truncate(path, kept)
            file = file or stack.enter_context(path.open("a", encoding="utf-8", errors="backslashreplace"))
            file.write(text)
            file.flush()

        yield add


@contextlib.contextmanager
def json_lines(path: str | os.PathLike[str] | None) -> Iterator[Callable[[Mapping[str, Any]], object]]:
    """Yield a function that writes a line to a `text_output`. Only rank 0 writes, and only given a path."""
    with text_output(path) if path is not None and is_main_process() else contextlib.nullcontext() as file:
        yield lambda line: file and file.write(json.dumps(line, ensure_ascii=False) + "\n")


def note_file(path: Path, subject: str) -> Path:
    """Where the cache keeps something about a result."""
    return cache_root() / "results" / f"{digest(str(path))}.{subject}"


def _lock(path: Path) -> contextlib.AbstractContextManager[None]:
    return lock(path.with_name(f".lora-kit-{digest(path.name)[:12]}.lock"), path)


def _record_hash(path: Path) -> None:
    with contextlib.suppress(OSError):  # a read-only cache
        note_file(path, "files").parent.mkdir(parents=True, exist_ok=True)
        _forget(path)
        _ledger(path).add({path.name: path})


def _is_stream(path: Path) -> bool:
    return path.exists() and not path.is_dir() and (not path.is_file() or path.parent == Path("/dev"))


def _matches(path: Path, pattern: str) -> bool:
    parts = Path(os.path.expanduser(pattern)).resolve().parts  # noqa: PTH111 - pathlib's raises on an unknown user
    is_as_deep = "**" in parts or len(parts) == len(path.parts)
    return is_as_deep and fnmatch.fnmatch(str(path), str(Path(*parts)).replace(f"**{os.sep}", "*"))


def _has_only(path: Path, is_ours: Callable[[bytes], bool], every_line: bool) -> bool:
    with path.open("rb") as file:
        lines = iter(lambda: file.readline(_LONGEST_LINE), b"")
        return is_ours(next(lines)) and (not every_line or all(map(is_ours, lines)))


def _ledger(path: Path) -> Ledger:
    bare = note_file(path, "hash")  # as 0.2.0 kept it
    return Ledger(note_file(path, "files"), "result", lambda: {path.name: bare.read_text()} if bare.exists() else {})


def _forget(path: Path) -> None:
    _ledger(path).delete()
    note_file(path, "hash").unlink(missing_ok=True)


def _version(path: Path) -> tuple[int, int] | None:
    return (path.stat().st_mtime_ns, path.stat().st_size) if path.exists() else None
