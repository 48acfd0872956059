"""The files of a merged model: its config, tokenizer and record, and its weights one tensor at a time."""

import shutil
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lora_kit.adapters import Merger, checked_cast, saving
from lora_kit.common import LoraKitError, name_some, progress, write_json
from lora_kit.common.devices import dtype_name
from lora_kit.layers.weights import stored_name
from lora_kit.model import Model, usage_record
from lora_kit.sources.folder import CONFIG, WEIGHTS
from lora_kit.sources.identity import config_changes
from lora_kit.sources.tokenizer import copy_tokenizer, is_tokenizer_file
from lora_kit.sources.writing import write_checkpoint

_NOT_COPIED = (
    "*.safetensors",
    "*.index.json",
    "*.bin",
    "*.pt",
    "*.pth",
    "*.h5",
    "*.msgpack",
    "*.onnx",
    "*.gguf",
    ".*",
    "adapter_*",
)
_TIE_KEYS = ("tie_word_embeddings", "tied_head")


def stored_names(model: Model) -> dict[str, str]:
    """Each parameter's name in the checkpoint, which may hold it under a tied name."""
    found = {}
    for name in (*model._sites.parameter_shapes, *(f"{site}.weight" for site in model._sites.sites)):
        spellings = (stored_name(model.module, model.source, alias) for alias in (name, *model._sites.tied_to(name)))
        if match := next(filter(None, spellings), None):
            found[name] = match
    return found


def write_small_files(folder: Path, model: Model, unties: bool, dtype: torch.dtype | None) -> None:
    source = model.source
    for file in source.folder.iterdir() if source.folder else ():
        is_runs_card = file.name == "README.md" and file.with_name(saving.CONFIG).exists()
        if file.is_file() and not (is_runs_card or is_tokenizer_file(file) or any(map(file.match, _NOT_COPIED))):
            shutil.copyfile(file, folder / file.name)
    copy_tokenizer(source, folder)
    adapter = model.notes[model.active_adapter].folder
    for file in adapter.glob("*_config.json") if adapter else ():  # how other tools say that it is to be used
        if not (file.name == saving.CONFIG or is_tokenizer_file(file) or (folder / file.name).exists()):
            shutil.copyfile(file, folder / file.name)
    changes: dict[str, Any] = {"tie_word_embeddings": False} if unties else {}
    if dtype:
        changes |= dict.fromkeys({"dtype", "torch_dtype"} & source.config.keys() or ["dtype"], dtype_name(dtype))
    if changes or not source.folder or model.settings.config_file:
        write_json(folder / CONFIG, source.config | changes)
    usage_record(model, model.active_adapter).write(folder)


def check_same_architecture(base: Model, merged: Model) -> None:
    before = {key: value for key, value in base._config_values.items() if key not in _TIE_KEYS}
    if changes := config_changes(before, merged._config_values):
        raise LoraKitError(
            f"This adapter needs the head untied, which would change the model ({name_some(changes)}). "
            "Keep it as an adapter, or merge in memory with load(..., merge=True)."
        )


def write_weights(folder: Path, model: Model, merger: Merger, names: dict[str, str], dtype: torch.dtype | None) -> None:
    if lost := sorted(merger.changed - names.keys()):
        raise LoraKitError(
            f"The checkpoint stores {name_some(lost, 3)} in another form, so it cannot be merged on disk. "
            "Use load(..., merge=True), then its module's save_pretrained."
        )
    stored = model.source.tensors()
    origin = {name: name for name in stored}  # what each written tensor is read from
    parameter_of: dict[str, str] = {}
    for parameter, name in names.items():
        if not parameter.endswith(name):  # stored only under a tied name
            if not merger.unties:
                continue
            origin[parameter] = name
            name = parameter
        parameter_of[name] = parameter
    shards: dict[str, list[str]] = {}
    for name, read_from in origin.items():
        file = stored[read_from].file
        shards.setdefault(file.name if file.suffix == ".safetensors" else WEIGHTS, []).append(name)
    with progress("Merging", len(origin)) as advance:

        def tensor(name: str) -> Tensor:
            advance()
            base, parameter = model.source.read(origin[name]), parameter_of.get(name)
            if parameter in merger.changed:
                return merger.merged(parameter, base, dtype or base.dtype)
            return checked_cast(name, base, dtype) if dtype and parameter else base

        write_checkpoint(folder, shards, tensor)
