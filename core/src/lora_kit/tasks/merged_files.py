"""The files of a merged model: its config, tokenizer and record, and its weights one tensor at a time."""

import functools
import shutil
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from lora_kit.adapters import Merger, checked_cast, saving
from lora_kit.adapters.card import CARD, card
from lora_kit.adapters.resizing import resized, resized_config
from lora_kit.common import LoraKitError, name_some, progress, write_json
from lora_kit.common.devices import dtype_name
from lora_kit.model import Model, base_identity, usage_record
from lora_kit.sources.folder import CONFIG, WEIGHTS
from lora_kit.sources.identity import config_changes
from lora_kit.sources.tokenizer import find_tokenizer, is_tokenizer_file, tokenizer_files
from lora_kit.sources.writing import write_checkpoint
from lora_kit.tasks.merged_chat import end_ids, write_chat_settings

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
_FREE_KEYS = ("tie_word_embeddings", "tied_head", "vocabulary")  # that a merge may change


def write_small_files(folder: Path, model: Model, unties: bool, dtype: torch.dtype | None) -> None:
    source = model.source
    for file in source.folder.iterdir() if source.folder else ():
        if file.is_file() and not (file.name == CARD or is_tokenizer_file(file) or any(map(file.match, _NOT_COPIED))):
            shutil.copyfile(file, folder / file.name)
    for file in model._adapters.tokenizer_files or tokenizer_files(find_tokenizer(source)):
        shutil.copyfile(file, folder / file.name)
    adapter = model.notes[model.active_adapter].folder
    for file in adapter.glob("*_config.json") if adapter else ():  # how other tools say that it is to be used
        if not (file.name == saving.CONFIG or is_tokenizer_file(file) or (folder / file.name).exists()):
            shutil.copyfile(file, folder / file.name)
    changes: dict[str, Any] = {"eos_token_id": end_ids(model)} | ({"tie_word_embeddings": False} if unties else {})
    if key := model.backbone.block_size_key:  # other engines read it there, and not in our record
        changes[key] = model.block_size
    if dtype:
        changes |= dict.fromkeys({"dtype", "torch_dtype"} & source.config.keys() or ["dtype"], dtype_name(dtype))
    write_json(folder / CONFIG, resized_config(source.config, model._sites) | changes)
    eos_token = write_chat_settings(folder, model)
    (record := usage_record(model, model.active_adapter).model_copy(update={"eos_token": eos_token})).write(folder)
    (folder / CARD).write_text(card(record, base_identity(model), source.config), encoding="utf-8")


def check_same_architecture(base: Model, merged: Model) -> None:
    sites = base._sites
    if merged.vocabulary_size != sites.vocabulary_size:
        raise LoraKitError(
            f"This adapter has a vocabulary of {sites.vocabulary_size:,} tokens, which the model's config has no key "
            "for. Keep it as an adapter, or merge in memory with load(..., merge=True)."
        )
    free = (*_FREE_KEYS, base.backbone.block_size_key)
    before = {key: value for key, value in resized_config(base._config_values, sites).items() if key not in free}
    if changes := config_changes(before, merged._config_values):
        raise LoraKitError(
            f"This adapter needs the head untied, which would change the model ({name_some(changes)}). "
            "Keep it as an adapter, or merge in memory with load(..., merge=True)."
        )


def write_weights(folder: Path, model: Model, merger: Merger, names: dict[str, str], dtype: torch.dtype | None) -> None:
    pieces = {name: p for p in sorted(merger.changed - names.keys()) for name in _stored_pieces(model, merger, p)}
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

        @functools.lru_cache(maxsize=2)  # the pieces of a layer's two fused parameters alternate
        def updates(parameter: str) -> dict[str, Tensor]:
            return _as_stored(model, parameter, merger.update(parameter))

        def tensor(name: str) -> Tensor:
            advance()
            base, parameter = model.source.read(origin[name]), parameter_of.get(name)
            if name in pieces:
                return merger.rounded(name, base, base.float() + updates(pieces[name])[name], dtype or base.dtype)
            if parameter in merger.changed:
                return merger.merged(parameter, base, dtype or base.dtype)
            base = resized(parameter or name, base, model._sites)
            is_weight = parameter or (name.endswith(".weight") and base.is_floating_point())
            return checked_cast(name, base, dtype) if dtype and is_weight else base

        write_checkpoint(folder, shards, tensor)


def _as_stored(model: Model, parameter: str, values: Tensor) -> dict[str, Tensor]:
    """Undo the renaming and the fusing of experts that transformers does on loading."""
    from transformers.core_model_loading import revert_weight_conversion

    module: Any = model.module
    return revert_weight_conversion(module, {parameter: values})


def _stored_pieces(model: Model, merger: Merger, parameter: str) -> list[str]:
    """The checkpoint's tensors that make up a parameter which it does not hold under that name."""
    stored, shape = model.source.tensors(), model._sites.parameter_shapes.get(parameter)
    if shape and merger.only_adds_to(parameter) and isinstance(model.module, PreTrainedModel):
        pieces = _as_stored(model, parameter, torch.empty(shape, device="meta"))
        if all(name in stored and stored[name].shape == piece.shape for name, piece in pieces.items()):
            return list(pieces)
    raise LoraKitError(
        f"The checkpoint stores {parameter} in another form, so it cannot be merged on disk. "
        "Use load(..., merge=True), then its module's save_pretrained."
    )
