"""Turns what the user typed into files and Hub data sets."""

import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path

from lora_kit.common import LoraKitError, name_some
from lora_kit.common.files import note_local_owner, suggest_path
from lora_kit.data.reading.formats import FileFormat, RowStore, find_store, installed
from lora_kit.data.reading.json_files import JsonLines
from lora_kit.data.reading.sources import DataSource
from lora_kit.data.reading.streams import unreadable

_NOT_DATA = re.compile(
    r"[._]|~\$|(readme|licen[cs]e|notice|changelog|citation|requirements)(\.\w\w)?\.txt$|readme\."
    r"|(dataset_infos?|dataset_dict|dataset-metadata|state)\.json$",
    re.IGNORECASE,
)
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval", "heldout", "holdout"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
Part = Path | RowStore | DataSource


def file_formats() -> dict[str, tuple[str, type[FileFormat]]]:
    """Each ending's format, and its reader."""
    kinds: list[type[FileFormat]] = [JsonLines, *reversed(installed(FileFormat))]
    return {ending: (name, kind) for kind in kinds for ending, name in kind.endings.items()}


def format_of(path: Path) -> tuple[str | None, type[FileFormat] | None]:
    """The format that a file's name promises."""
    return file_formats().get(_ending(path), (None, None))


def _ending(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def resolve(source: DataSource, is_path: bool) -> Sequence[Part]:
    """What a source stands for. Anything on the disk comes before the Hub."""
    if source.rows is not None:
        return [source]
    if not (typed := source.name).strip():
        raise LoraKitError("The name of the data is empty. Give a file, a folder or a Hub data set.")
    path = Path(os.path.expanduser(typed))  # noqa: PTH111 - pathlib's raises on an unknown user
    try:
        if path.is_dir():
            return [store] if (store := find_store(path, typed)) else _folder_files(path)
        if path.is_file():
            return [path]
        if path.exists():
            raise LoraKitError(f"{typed} is a pipe or a device, and data is read more than once. Save it to a file.")
        if not is_path and (store := find_store(typed, typed)):
            note_local_owner(typed.partition(":")[0])
            return [store]
        if re.search(r"[*?[]", typed):
            return _matching_files(path)
        raise _no_such_file(path, typed)
    except OSError as error:
        raise unreadable(path, error) from error


def _no_such_file(path: Path, typed: str) -> LoraKitError:
    hub = f", or write hf:{typed} for a Hub data set" if typed.count("/") == 1 and not format_of(path)[0] else ""
    return LoraKitError(f"{typed}: no such file or folder.{suggest_path(path)} Check the path{hub}.")


def _data_files(paths: list[Path]) -> list[Path]:
    # A broken link is kept, so that it fails when read and no shard goes missing unnoticed.
    endings = file_formats()
    return sorted(p for p in paths if _ending(p) in endings and not _NOT_DATA.match(p.name) and not p.is_dir())


def _matching_files(pattern: Path) -> list[Path]:
    matches = glob.glob(str(pattern), recursive=True)  # noqa: PTH207 - pathlib's takes no absolute pattern
    files = _data_files([Path(match) for match in matches])
    if not files:
        raise LoraKitError(
            f"{pattern}: no such file, and no data file ({', '.join(file_formats())}) matches. Check the path."
        )
    return files


def _folder_files(folder: Path) -> list[Path]:
    files = _data_files(list(folder.iterdir()))
    if not files:
        raise LoraKitError(
            f"The folder {folder} has no data files ({', '.join(file_formats())}). "
            f"Name a file, or reach into subfolders with a pattern such as '{folder / '**' / 'train*'}'."
        )
    choose = f"({name_some(file.name for file in files)}). Name the files you want, or a pattern such as"
    splits = {_split_of(file) for file in files}
    if len(splits) > 1 and splits - {"train", None}:
        raise LoraKitError(f"The folder {folder} mixes training and held-out files {choose} '{folder / '*train*'}'.")
    structured = [file for file in files if _ending(file) != ".txt"]
    if 0 < len(structured) < len(files):
        pattern = folder / f"*{structured[0].suffix}"
        raise LoraKitError(f"The folder {folder} has .txt files, which may be notes, among data {choose} '{pattern}'.")
    return files


def _split_of(file: Path) -> str | None:
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", file.name)]
    return next((_SPLITS[word] for word in reversed(words) if word in _SPLITS), None)
