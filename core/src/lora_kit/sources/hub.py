"""Turns a folder or a Hub id into a folder."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lora_kit.common import LoraKitError, log, name_some
from lora_kit.common.errors import one_line
from lora_kit.common.files import note_local_owner, suggest_path
from lora_kit.common.outputs import check_name
from lora_kit.sources.tokenizer import is_tokenizer_file

_SECONDS_BEFORE_BARS = 2
_WHAT_TO_GIVE = "Give one, a Hub id (owner/name) or a backbone's name."
_SMALL_FILES = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py", "LICENSE*")
# Without one of these, a model would load and be prompted or decoded wrongly. Other needed files have their own errors.
_DECISIVE_FILES, _DECISIVE_TOKENIZER_FILES = ("lora_kit.json",), ("tokenizer_config.json", "chat_template.jinja")


@dataclass(frozen=True)
class Repository:
    """A local folder, or a commit of a Hub repository whose large files are downloaded on demand."""

    name: str
    folder: Path
    revision: str | None = None

    def fetch(self, patterns: Sequence[str]) -> None:
        if self.revision:
            _download(self.name, self.revision, patterns)


def locate(name: str, revision: str | None = None) -> Repository:
    path = Path(name).expanduser()
    if path.exists():
        if not path.is_dir():
            raise LoraKitError(f"{name} is a file. Give the folder that holds it.")
        if revision:
            raise LoraKitError(f"--revision is for Hub ids, and {name} is a local folder. Leave it out.")
        check_name(path.resolve())
        return Repository(str(path.resolve()), path.resolve())
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        raise LoraKitError(f"There is no file or folder {name}.{suggest_path(path)} {_WHAT_TO_GIVE}")
    note_local_owner(name)
    try:
        folder = _download(name, revision, _SMALL_FILES)
    except LoraKitError as error:
        if not (cached := _partly_cached(name, revision, error.__cause__)):
            raise
        folder = cached
    return Repository(name, folder, revision=folder.name)


def _partly_cached(name: str, revision: str | None, failure: BaseException | None) -> Path | None:
    """The cached snapshot, if the Hub is out of reach and it lacks some small files. transformers fetches fewer."""
    import huggingface_hub as hub

    if not isinstance(failure, hub.errors.LocalEntryNotFoundError):
        return None
    try:
        listed = [Path(file.path) for file in hub.get_cached_repo_tree(name, revision=revision)]
        folder = Path(hub.snapshot_download(name, revision=revision, allow_patterns=[], local_files_only=True))
    except (hub.errors.CachedRepoTreeNotFoundError, hub.errors.LocalEntryNotFoundError):
        return None
    small = [file for file in listed if len(file.parts) == 1 and any(map(file.match, _SMALL_FILES))]
    missing = [file.name for file in small if not (folder / file).exists()]
    needed = _DECISIVE_FILES + _DECISIVE_TOKENIZER_FILES * any(map(is_tokenizer_file, folder.iterdir()))
    if lacking := [file for file in missing if file in needed]:
        raise LoraKitError(
            f"The Hub cannot be reached, and the cached copy of {name} lacks {name_some(lacking)}. Run this once with "
            "a connection, and without HF_HUB_OFFLINE."
        ) from failure
    log.warning(f"The Hub cannot be reached, so {name} is used as it is cached, without {name_some(missing)}.")
    return folder


def small_files(name: str, revision: str | None = None) -> Path:
    """The folder of that name, or one with a Hub repository's configs and tokenizer."""
    return locate(name, revision).folder


def locate_tokenizer(name: str | None) -> Path | None:
    """What --tokenizer names: a file or a folder."""
    if name is None:
        return None
    try:
        return Path(name).expanduser() if Path(name).expanduser().is_file() else small_files(name)
    except LoraKitError as error:
        cause = str(error).removesuffix(_WHAT_TO_GIVE).rstrip()
        raise LoraKitError(f"{cause} Give --tokenizer a folder, a Hub id or a tokenizer.json.") from error


def _download(name: str, revision: str | None, patterns: Sequence[str]) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class LateBar(tqdm):
        """The client also draws its bars for files that it has already, which takes a moment at most."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"delay": _SECONDS_BEFORE_BARS})

        def refresh(self, *arguments: Any, **options: Any) -> Any:
            return self.format_dict["elapsed"] >= _SECONDS_BEFORE_BARS and super().refresh(*arguments, **options)

    try:
        nested = [] if any("/" in pattern for pattern in patterns) else ["*/*"]  # which a star would also match
        wanted: dict[str, Any] = {"allow_patterns": list(patterns), "ignore_patterns": nested}
        return Path(snapshot_download(name, revision=revision, tqdm_class=LateBar, **wanted))
    except Exception as error:  # the client's errors share no base class
        reason = one_line(error)[:300]
        raise LoraKitError(
            f"{name} is not a local folder, and the Hub did not supply it ({reason}). "
            "Check the name and revision, the connection and, for a gated model, `hf auth login`."
        ) from error
