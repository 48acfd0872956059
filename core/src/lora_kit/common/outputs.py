"""A command's output folder: it is locked while in use, overlaps no input, and has a `Ledger` in a hidden file."""

import contextlib
import glob
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from filelock import FileLock, Timeout

from lora_kit.common.errors import LoraKitError, name_some
from lora_kit.common.files import is_partial, remove, staging_beside, sync
from lora_kit.common.hashing import file_digest
from lora_kit.common.ledger import Ledger
from lora_kit.common.logs import log
from lora_kit.common.ranks import SRUN, rank, separate_tasks

_LEDGER, _LOCK = ".lora-kit-files", ".lora-kit-lock"
_SECONDS_TO_JOIN = 60  # for writers that share a folder to begin, one after another
Inputs = Mapping[str, Iterable[str]]
"""Files, folders and patterns, by what they are for messages, such as "data". Hub ids are passed over."""


class OutputFolder:
    """`kind` says what it holds, such as "index". A folder that was recorded as another kind is all foreign.

    `unrecorded` finds the files of this kind in a folder with no record, as the first release wrote them.
    """

    def __init__(
        self, path: str | os.PathLike[str], kind: str, unrecorded: Callable[[Path], Iterable[Path]] = lambda _: ()
    ) -> None:
        def found() -> dict[str, str]:
            files = filter(Path.is_file, unrecorded(self.path)) if self.path.is_dir() else ()
            return {file.relative_to(self.path).as_posix(): file_digest(file) for file in files}

        if not isinstance(path, str | os.PathLike):
            raise LoraKitError(
                f"`output` is a {type(path).__name__}. Give a folder's name, and any options by keyword."
            )
        self.path, self._kind = Path(path).expanduser().resolve(), kind
        self._ledger = Ledger(self.path / _LEDGER, kind, found)
        self._locks, self._share = contextlib.ExitStack(), ""
        check_name(self.path)

    def __repr__(self) -> str:
        return f"<OutputFolder {self.path}, for a {self._kind}>"

    def recorded(self, prefix: str = "") -> list[str]:
        """The files written here that still exist, changed or not, by their paths in the folder."""
        return sorted(
            name for name in self._ledger.hashes if name.startswith(prefix) and os.path.lexists(self.path / name)
        )

    def owns(self, name: str) -> bool:
        """Whether this file was written here and is unchanged."""
        return self._ledger.vouches_for(name, self.path / name)

    def check(self, names: Iterable[str] | None = None) -> None:
        """Raise if any of these files, or by default anything that is not hidden, is there and may not be replaced."""
        if self.path.exists() and not self.path.is_dir():
            raise LoraKitError(f"{self.path} is a file. Give a folder as --output.")
        if names is None:
            names = {path.name for path in self.path.glob("[!.]*")} - {"lost+found"}
        if others := sorted(name for name in names if os.path.lexists(self.path / name) and not self.owns(name)):
            raise LoraKitError(
                f"{self.path} is not empty: it holds {name_some(others)}, which is not part of an earlier {self._kind} "
                "or was changed since, and so is never replaced. Move that away, or choose another --output."
            )

    def check_vacant(self, overwrite: bool) -> None:
        """For a folder that is written whole: raise if it holds anything but, with `overwrite`, an earlier result."""
        self.check()  # a loader could take any foreign file for a part of it
        if self.recorded() and not overwrite:
            raise LoraKitError(
                f"{self.path} is not empty. Use --overwrite to replace its {self._kind}, or another --output."
            )

    def check_outside(self, inputs: Inputs, only_if_ours: bool = False) -> None:
        """Raise if an input is this folder or lies in it, even through links."""
        for what, path in input_paths(inputs):
            ours = (self.path / name for name in self.recorded())
            if path.is_relative_to(self.path) and (not only_if_ours or any(p.is_relative_to(path) for p in ours)):
                raise LoraKitError(
                    f"The {what} lies in {self.path}, which this command writes to. Move it, or use another --output."
                )

    @contextlib.contextmanager
    def locked(self, shared: bool = False) -> Iterator[None]:
        """Keep other commands out. If `shared`, those that have called `share` may be at work already."""
        is_new = not self.path.exists()
        try:
            with self._locks:
                self._locks.enter_context(lock(self.path / _LOCK, self.path, _SECONDS_TO_JOIN * shared))
                self._ledger.reload()
                for other in () if shared else list(self.path.glob(f"{_LOCK}-*")):
                    self._locks.enter_context(lock(other, self.path))
                subfolders = {name.partition("/")[0] for name in self._ledger.hashes}
                for path in () if shared else [*self.path.glob(".*"), *self.path.glob("*/.*")]:
                    if is_partial(path) and (path.parent == self.path or path.parent.name in subfolders):
                        remove(path)  # a killed writer's
                yield
        finally:
            with contextlib.suppress(OSError):
                if is_new:
                    self.path.rmdir()

    def share(self, name: str) -> None:
        """Within `locked(shared=True)`: from now on, keep out only other writers of this name and unshared ones."""
        self._share = f"-{name}"
        if not rank():
            with self._locks.pop_all():
                self._locks.enter_context(lock(self.path / f"{_LOCK}{self._share}", self.path))

    @contextlib.contextmanager
    def staged(self, subfolder: str = "", *, last: str = "") -> Iterator[Path]:
        """Yield an empty folder to fill. If the block succeeds, its files are recorded and moved in, `last` last.

        A new subfolder appears whole. A foreign file that has come to be in the way is renamed, with a notice.
        """
        target = self.path / subfolder
        with staging_beside(target / "files" if target.exists() or not subfolder else target, target) as staging:
            staging.mkdir()
            yield staging
            files = sorted((p for p in staging.rglob("*") if p.is_file()), key=lambda p: (p.name == last, p))
            names = [(Path(subfolder) / file.relative_to(staging)).as_posix() for file in files]
            self._ledger.add(dict(zip(names, files, strict=True)), self._share + f"-{rank()}" * bool(rank()))
            for written in (*files, staging):
                sync(written)
            if not target.exists():
                staging.rename(target)
                return
            for name, file in zip(names, files, strict=True):
                if os.path.lexists(self.path / name) and not self.owns(name):
                    set_aside(self.path / name)
                (self.path / name).parent.mkdir(parents=True, exist_ok=True)
                file.replace(self.path / name)

    def write_text(self, name: str, text: str) -> None:
        subfolder, _, leaf = name.rpartition("/")
        with self.staged(subfolder) as staging:
            (staging / leaf).write_text(text, encoding="utf-8", errors="backslashreplace")

    def delete(self, names: Iterable[str]) -> None:
        """Delete those of these files that it owns, in order, and the subfolders that this leaves empty."""
        for name in filter(self.owns, list(names)):
            (self.path / name).unlink()
            with contextlib.suppress(OSError):
                for parent in Path(name).parents[:-1]:
                    (self.path / parent).rmdir()

    def forget(self) -> None:
        """Delete the record. Whatever is left in the folder is then the user's."""
        self._ledger.delete()


@contextlib.contextmanager
def new_folder(name: str | os.PathLike[str], kind: str | None = None) -> Iterator[Path]:
    """Yield a folder to fill, whose files then move to `name`, which must be empty. A `kind` has them recorded."""
    folder = OutputFolder(name, kind or "output")
    with folder.locked():
        if any(not path.name.startswith((_LOCK, _LEDGER, "lost+found")) for path in folder.path.iterdir()):
            raise LoraKitError(f"{folder.path} is not empty. Choose a new or empty folder for --output.")
        with folder.staged() as staging:
            yield staging
        if kind is None:
            folder.forget()


@contextlib.contextmanager
def lock(file: Path, output: Path, seconds: float = 0) -> Iterator[None]:
    """The system drops the lock when its process dies, however it dies."""
    held = FileLock(file)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        held.acquire(timeout=seconds)
    except Timeout:
        raise LoraKitError(
            f"Another run is using {output}. Wait for it, or choose another output.{srun_advice()}"
        ) from None
    except OSError as error:
        raise LoraKitError(f"Cannot write to {output}: {error}. Choose another output.") from error
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            file.unlink()
        held.release()


def srun_advice() -> str:
    """A sentence, with a leading space, for a task that may share its output with others unawares."""
    advice = f"Set {SRUN}=join to make them one run, or give each its own output."
    return f" srun's {count} tasks each work alone. {advice}" if (count := separate_tasks()) else ""


def input_paths(inputs: Inputs) -> Iterator[tuple[str, Path]]:
    """Where each input really is, and each file in it, since a folder's files can be links."""
    for what, names in inputs.items():
        for name in map(os.path.expanduser, names):
            for path in map(Path, [name] if Path(name).exists() else glob.glob(name, recursive=True)):  # noqa: PTH207
                files = filter(Path.is_file, path.iterdir()) if path.is_dir() else ()
                yield from ((what, each.resolve()) for each in (path, *files))


def set_aside(path: Path) -> None:
    names = (path.with_name(f"{path.name}.kept-{number}") for number in itertools.count(1))
    kept = path.rename(next(name for name in names if not os.path.lexists(name)))
    log.warning(f"{path} was in the way, and is not as lora-kit wrote it. It is kept as {kept.name}.")


def check_name(path: object) -> None:
    if any("\ud800" <= character <= "\udfff" for character in str(path)):
        raise LoraKitError(f"The name {path!s} is not valid UTF-8, so it cannot be recorded. Rename it.")
