"""Turns what the user typed into files and Hub data sets."""

import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from lora_kit.common import LoraKitError, name_some
from lora_kit.common.files import note_local_owner, suggest_path
from lora_kit.data.reading.arrow_data import HubData, SavedData
from lora_kit.data.reading.in_memory import InMemory
from lora_kit.data.reading.streams import unreadable

FORMATS = {
    **dict.fromkeys((".jsonl", ".json", ".ndjson"), "json"),
    ".csv": "csv",
    ".tsv": "tsv",
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    ".txt": "text",
}
_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w.-]+))??(?::([\w.+-]+(?:\[[\d%:-]+\])?))?", re.ASCII)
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


class Indexed(Protocol):
    """Such as a list or a `datasets.Dataset`."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Any: ...


Data = str | os.PathLike[str] | Indexed
"""A file, a folder, a Hub data set, a list of dicts or a `datasets.Dataset`; or a list of those.
For training, also a sequence of ready examples.
"""
Part = Path | HubData | SavedData | InMemory


def as_sources(data: Data | None) -> list[str]:
    """The names in `data`. Empty if it holds anything else. `data_sources` also takes rows in memory."""
    if isinstance(data, str | os.PathLike):
        return [os.fspath(data)]
    if not data or not isinstance(data[0], str | os.PathLike):
        return []
    return [os.fspath(data[index]) for index in range(len(data))]


def format_of(path: Path) -> str | None:
    """The format that a file's name promises."""
    return FORMATS.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def resolve(source: str | os.PathLike[str]) -> Sequence[Part]:
    """What a source stands for. Anything on the disk comes before the Hub."""
    if isinstance(source, InMemory):
        return [source]
    typed = os.fspath(source)
    if not typed.strip():
        raise LoraKitError("The name of the data is empty. Give a file, a folder or a Hub data set.")
    if typed.startswith("hf:"):
        return [_hub_data(typed.removeprefix("hf:"))]
    path = Path(os.path.expanduser(typed))  # noqa: PTH111 - pathlib's raises on an unknown user
    try:
        if path.is_dir():
            return _saved_data(path) or _folder_files(path)
        if path.is_file():
            return [path]
        if path.exists():
            raise LoraKitError(f"{typed} is a pipe or a device, and data is read more than once. Save it to a file.")
        if isinstance(source, str) and _is_hub_name(typed):
            note_local_owner((found := _hub_data(typed)).repository)
            return [found]
        if re.search(r"[*?[]", typed):
            return _matching_files(path)
        raise _no_such_file(path, typed)
    except OSError as error:
        raise unreadable(path, error) from error


def _is_hub_name(typed: str) -> bool:
    """owner/name, unless it reads as a mistyped path, with a file's ending."""
    match = _HUB_NAME.fullmatch(typed)
    return bool(match and not re.fullmatch(r"\.[A-Za-z]{2,8}\d?", Path(match[1]).suffix))


def _hub_data(name: str) -> HubData:
    match = _HUB_NAME.fullmatch(name)
    if not match:
        raise LoraKitError(
            f"'{name}' is no Hub data set. Write owner/name, owner/name:split or owner/name:config:split."
        )
    return HubData(match[1], match[2], match[3] or "train")


def _no_such_file(path: Path, typed: str) -> LoraKitError:
    hub = f", or write hf:{typed} for a Hub data set" if _HUB_NAME.fullmatch(typed) and not format_of(path) else ""
    return LoraKitError(f"{typed}: no such file or folder.{suggest_path(path)} Check the path{hub}.")


def _data_files(paths: list[Path]) -> list[Path]:
    # A broken link is kept, so that it fails when read and no shard goes missing unnoticed.
    return sorted(path for path in paths if format_of(path) and not _NOT_DATA.match(path.name) and not path.is_dir())


def _matching_files(pattern: Path) -> list[Path]:
    matches = glob.glob(str(pattern), recursive=True)  # noqa: PTH207 - pathlib's takes no absolute pattern
    files = _data_files([Path(match) for match in matches])
    if not files:
        raise LoraKitError(f"{pattern}: no such file, and no data file ({', '.join(FORMATS)}) matches. Check the path.")
    return files


def _saved_data(folder: Path) -> list[SavedData]:
    if splits := sorted(
        path.parent.name for path in folder.glob("*/state.json") if (folder / "dataset_dict.json").exists()
    ):
        usual = "train" if "train" in splits else splits[0]
        raise LoraKitError(f"{folder} has the splits {name_some(splits)}. Give one, such as {folder / usual}.")
    return [SavedData(folder)] if (folder / "state.json").exists() and any(folder.glob("data-*.arrow")) else []


def _folder_files(folder: Path) -> list[Path]:
    files = _data_files(list(folder.iterdir()))
    if not files:
        raise LoraKitError(
            f"The folder {folder} has no data files ({', '.join(FORMATS)}). "
            f"Name a file, or reach into subfolders with a pattern such as '{folder / '**' / 'train*'}'."
        )
    choose = f"({name_some(file.name for file in files)}). Name the files you want, or a pattern such as"
    splits = {_split_of(file) for file in files}
    if len(splits) > 1 and splits - {"train", None}:
        raise LoraKitError(f"The folder {folder} mixes training and held-out files {choose} '{folder / '*train*'}'.")
    structured = [file for file in files if format_of(file) != "text"]
    if 0 < len(structured) < len(files):
        pattern = folder / f"*{structured[0].suffix}"
        raise LoraKitError(f"The folder {folder} has .txt files, which may be notes, among data {choose} '{pattern}'.")
    return files


def _split_of(file: Path) -> str | None:
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", file.name)]
    return next((_SPLITS[word] for word in reversed(words) if word in _SPLITS), None)
