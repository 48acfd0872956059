"""The list of the files that a command wrote. Only those, and only while they are unchanged, are ever replaced.

It is JSON lines: a header, then a path and a hash a line. A hash is added before its file moves in, in case of a kill.
"""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from lora_kit.common.errors import LoraKitError
from lora_kit.common.files import sync
from lora_kit.common.hashing import file_digest

_VERSION = 1


class Ledger:
    """Of files of one `kind`. It lies in `path`, and in any file whose name begins with that one's.

    If there is none, `unrecorded` gives each file's hash, as far as an earlier release left a way to know.
    """

    def __init__(self, path: Path, kind: str, unrecorded: Callable[[], Mapping[str, str]]) -> None:
        self._path, self._kind, self._unrecorded = path, kind, unrecorded
        self._hashes: dict[str, list[str]] | None = None

    @property
    def hashes(self) -> dict[str, list[str]]:
        """Every hash that each file was written with."""
        if self._hashes is None:
            parts = self._parts()
            self._hashes = {} if parts else {name: [each] for name, each in self._unrecorded().items()}
            for name, each in (entry for part in parts for entry in self._entries(part)):
                self._hashes.setdefault(name, []).append(each)
        return self._hashes

    def vouches_for(self, name: str, file: Path) -> bool:
        return (
            name in self.hashes and file.is_file() and not file.is_symlink() and file_digest(file) in self.hashes[name]
        )

    def add(self, files: Mapping[str, Path], writer: str = "") -> None:
        """Each `writer` has a part of its own, since appends from several machines can overwrite one another."""
        part, added = self._path.with_name(self._path.name + writer), {n: [file_digest(f)] for n, f in files.items()}
        for name, hashes in added.items():
            self.hashes.setdefault(name, []).extend(hashes)
        entries = added if part.exists() else self.hashes
        lines = [{"path": name, "hash": each} for name, hashes in entries.items() for each in hashes]
        with part.open("a") as file:
            file.write("\n" + "\n".join(map(json.dumps, [{"version": _VERSION, "kind": self._kind}, *lines])))
        sync(part)

    def reload(self) -> None:
        self._hashes = None

    def delete(self) -> None:
        for part in self._parts():
            part.unlink()
        self._hashes = {}

    def _parts(self) -> list[Path]:
        return sorted(self._path.parent.glob(f"{self._path.name}*"))

    def _entries(self, part: Path) -> Iterator[tuple[str, str]]:
        kind = None
        for line in part.read_bytes().splitlines():
            with contextlib.suppress(ValueError, TypeError, KeyError):  # a kill can cut a line short
                entry = json.loads(line)
                if "version" in entry and entry["version"] > _VERSION:
                    raise LoraKitError(f"{part} has format version {entry['version']}. Upgrade lora-kit.")
                kind = entry["kind"] if "kind" in entry else kind  # noqa: SIM401 - a damaged line may be no object
                path = Path(entry["path"])
                if kind == self._kind and not path.is_absolute() and ".." not in path.parts:
                    yield entry["path"], entry["hash"]
