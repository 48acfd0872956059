"""Uploads an adapter or a merged model to the Hub: what loading needs and its card, with no local path."""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

import huggingface_hub as hub

from lora_kit.builtin.checkpoint_files import CONFIG, INDEX
from lora_kit.builtin.reports.card import CARD, HERE, RECORD, Record, card, code_span, without_paths
from lora_kit.builtin.sharing.merged_chat import GENERATION_CONFIG
from lora_kit.builtin.sharing.settings import PushSettings
from lora_kit.commands import (
    LoraKitError,
    OutputFolder,
    SourceSettings,
    log,
    name_some,
    read_json,
    split_options,
    takes,
)
from lora_kit.keywords import PushOptions
from lora_kit.model import LazyModel, adapter_record
from lora_kit.sources import is_tokenizer_file, small_files

_ADAPTER_CONFIG = "adapter_config.json"
_WEIGHTS = ("*.safetensors", INDEX, _ADAPTER_CONFIG, CONFIG)  # of which none may be left from an earlier push
_CONFIGS = "*_config.json"
_LICENCES = ("LICENSE*", "NOTICE*")
Files = dict[str, Path | bytes]


@dataclass(frozen=True)
class PushResult:
    """What `push` uploaded, or would."""

    url: str | None
    """None after a dry run."""
    files: dict[str, int]
    """Each one's size in bytes."""
    is_private: bool


@takes(PushSettings)
def push(folder: str | os.PathLike[str], repository: str, **options: Unpack[PushOptions]) -> PushResult:
    """Upload an adapter or a merged model to the Hub repository `owner/name`, in one commit. By default, privately."""
    (settings,) = split_options(options, PushSettings)
    try:
        hub.utils.validate_repo_id(repository)
    except ValueError as error:
        raise LoraKitError(f"'{repository}' cannot name a repository. Write owner/name.") from error
    if not (path := Path(folder).expanduser().resolve()).is_dir() or not (record := adapter_record(path)):
        raise LoraKitError(f"{folder} has no {RECORD}. Give a folder that `train`, `combine` or `merge` wrote.")
    files = _files(path, record, repository, settings.base)
    if left := sorted(each.name for each in path.glob("[!.]*") if each.name not in files):
        log.info(f"Leaving out {name_some(left, 8)}.")
    sizes = {name: len(each) if isinstance(each, bytes) else each.stat().st_size for name, each in files.items()}
    return PushResult(None if settings.dry_run else _upload(files, repository, settings), sizes, not settings.public)


def _files(folder: Path, record: Record, repository: str, base: str | None) -> Files:
    shared = _shared_record(record, folder, base)
    wanted = [file for file in folder.iterdir() if is_tokenizer_file(file) or any(map(file.match, _LICENCES))]
    if shared["base"]:
        wanted += [folder / "adapter_model.safetensors", *folder.glob("loss.png")]
        config, named = (
            None,
            {"base_model_name_or_path": shared["base"]["source"], "revision": shared["base"]["revision"]},
        )
        edited = {_ADAPTER_CONFIG: read_json(folder / _ADAPTER_CONFIG) | named}
    else:
        config = read_json(folder / CONFIG)
        wanted += [
            *{info.file for info in LazyModel(folder, SourceSettings()).source.tensors().values()},
            *folder.glob(INDEX),
        ]
        wanted += _companions(folder, has_code="auto_map" in config)
        edited = {CONFIG: _without_origins(config)}
    for file in (file for file in wanted if file.match(_CONFIGS)):
        if (cleaned := _without_origins(found := read_json(file))) != found:
            edited[file.name] = cleaned
    files: Files = {file.name: file for file in wanted}
    for name, value in (edited | {RECORD: shared}).items():
        files[name] = (json.dumps(value, indent=2) + "\n").encode()
    files[CARD] = _card(folder, record, shared, config, repository).encode()
    return dict(sorted(files.items()))


def _companions(folder: Path, has_code: bool) -> list[Path]:
    """A model's other configs and its code, less any that were put there after the merge."""
    written = OutputFolder(folder, "merged model").recorded()
    found = [*folder.glob(_CONFIGS), *(folder.glob("*.py") if has_code else ())]
    return [file for file in found if not written or file.name in (*written, GENERATION_CONFIG)]


def _shared_record(record: Record, folder: Path, base: str | None) -> Record:
    """With a base that others can find. Its identity stays, so a wrong --base is refused on loading."""
    # The hashes of its prompts would let anyone test whether a text was in the data.
    shared = {name: value for name, value in record.items() if name not in ("trained_prompts", "has_unlisted_prompts")}
    shared |= {name: without_paths(record[name]) for name in ("training", "stacked_on") if name in record}
    if record["base"] is None:
        if base:
            raise LoraKitError(f"--base is for an adapter, and {folder} is a whole model. Leave it out.")
        return shared
    if base and Path(base).expanduser().exists():
        raise LoraKitError(f"--base {base} is a local folder, which others lack. Give the Hub id of the same model.")
    if not base and not record["base"]["revision"]:
        raise LoraKitError(
            f"The base of this adapter is {record['base']['source']}, which others lack. Give its Hub id as --base "
            "(push it first, if it is your merge), or push a merged model."
        )
    has_own = {"tokenizer": any(map(is_tokenizer_file, folder.iterdir()))}
    supplied = {name: value for name, value in record["base"]["supplied"].items() if not has_own.get(name)}
    if private := [value for value in supplied.values() if without_paths(value) != value]:
        raise LoraKitError(f"This adapter needs {private[0]}, which others lack. Merge it, and push the merged model.")
    changes = {"supplied": supplied} | ({"source": base, "revision": small_files(base).name} if base else {})
    return shared | {"base": record["base"] | changes}


def _without_origins(config: Mapping[str, Any]) -> dict[str, Any]:
    """Libraries note where they read a file from. Other values, such as tokens, can only look like paths."""
    return {
        key: _without_origins(value)
        if isinstance(value, Mapping)
        else without_paths(value)
        if key.endswith(("_path", "_file", "_dir"))
        else value
        for key, value in config.items()
    }


def _card(folder: Path, record: Record, shared: Record, config: Mapping[str, Any] | None, repository: str) -> str:
    """The folder's, which its owner may have edited, or else a new one."""
    text = (
        (folder / CARD).read_text("utf-8-sig", "replace")
        if (folder / CARD).exists()
        else card(shared, shared["base"], config)
    )
    if record["base"] and shared["base"] and record["base"]["source"] != shared["base"]["source"]:
        text = text.replace(code_span(without_paths(record["base"]["source"])), code_span(shared["base"]["source"]))
        text = text.replace(
            "---\n",
            f"---\nbase_model: {shared['base']['source']}\n",
            text.startswith("---\n") and "base_model:" not in text,
        )
    for path in sorted({str(folder), *_paths(record | {"adapter": None, "usage": None})}, key=len, reverse=True):
        text = text.replace(path, without_paths(path))
    for start in ("generate ", "inspect ", "load("):
        text = text.replace(start + HERE, f'{start}"{repository}"')
    return text.replace("THIS_FOLDER", repository)  # as the first release wrote it


def _paths(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _paths(item)
    elif isinstance(value, str) and without_paths(value) not in (value, ""):
        yield value


def _upload(files: Files, repository: str, settings: PushSettings) -> str:
    api = hub.HfApi()
    try:
        url = api.create_repo(repository, private=not settings.public, exist_ok=True)
        there = api.model_info(url.repo_id)
        if there.private == settings.public:
            raise LoraKitError(
                f"{repository} exists and is private. Leave out --public, or change that in its settings on the Hub."
                if there.private
                else f"{repository} exists and is public. Pass --public to push there all the same."
            )
        names = [each.rfilename for each in there.siblings or () if "/" not in each.rfilename]
        if (
            any(Path(name).match(kind) for name in names for kind in ("*.safetensors", "*.bin"))
            and not settings.overwrite
        ):
            raise LoraKitError(f"{repository} holds a model already. Pass --overwrite to replace it, or name another.")
        stale = [name for name in names if name not in files and _would_be_loaded(Path(name))]
        operations: list[Any] = [
            *(hub.CommitOperationAdd(*each) for each in files.items()),
            *map(hub.CommitOperationDelete, stale),
        ]
        api.create_commit(url.repo_id, operations, commit_message="Upload with lora-kit")
    except LoraKitError:
        raise
    except Exception as error:  # the client's errors share no base class
        raise LoraKitError(
            f"The Hub did not take {repository} ({' '.join(str(error).split())[:300]}). Check the connection and the "
            "owner's name, and that `hf auth login` has a token that may write."
        ) from error
    return str(url)


def _would_be_loaded(file: Path) -> bool:
    return is_tokenizer_file(file) or any(map(file.match, _WEIGHTS))
