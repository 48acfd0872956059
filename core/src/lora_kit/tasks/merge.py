"""Writes a base with an adapter added into it, as a checkpoint of its own."""

import dataclasses
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lora_kit.adapters import Merger, checked_cast, read_record, saving
from lora_kit.common import LoraKitError, name_some, progress, staged_folder, write_json
from lora_kit.common.devices import dtype_name
from lora_kit.layers.weights import stored_name
from lora_kit.model import Model, ModelSpec, resolve, usage_record, verify_base
from lora_kit.settings import MergeSettings, SourceSettings, split_options
from lora_kit.sources.folder import CONFIG, INDEX, WEIGHTS, FolderSource
from lora_kit.sources.hub import locate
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


@dataclass(frozen=True)
class MergeResult:
    output: Path
    untied: bool
    drift: float
    """On a random probe input to each merged matrix: the error from rounding, as a share of the adapter's effect."""
    logit_drift: float | None
    """With `verify`: the largest difference between the logits of the merged model and of the base with the adapter."""


def merge(model: str | os.PathLike[str], output: str | os.PathLike[str], **options: Any) -> MergeResult:
    """Merge an adapter into its base, one tensor at a time. `options` are those of `lora-kit merge`."""
    model_settings, settings = split_options(options, SourceSettings, MergeSettings)
    if model_settings.quantize:
        raise LoraKitError(
            "A merge is written in full precision. Leave out --quantize, and use it when loading the result."
        )
    model_spec, folder = resolve(model, model_settings), Path(output).expanduser().resolve()
    if (stored := model_spec.adapter) is None:
        raise LoraKitError(f"There is no adapter to merge into {model}. Give one with --adapter.")
    _check_destination(
        folder, [model_spec.source.folder or Path(model_spec.source.name), stored.folder], settings.overwrite
    )
    meta_model = model_spec.meta_model()
    verify_base(meta_model, stored, model_settings.allow_different_base)
    names = _stored_names(meta_model)
    merger = Merger(
        *stored.fit(meta_model._adapters, lambda name: meta_model.source.read(names[name])), meta_model._sites
    )
    dtype = None if model_settings.dtype == "auto" else getattr(torch, model_settings.dtype)
    with staged_folder(folder) as staging:
        _write_small_files(staging, meta_model, merger.unties, dtype)
        _check_nothing_else_is_lost(folder, staging)
        merged = ModelSpec(
            FolderSource(locate(str(staging)), {}), model_spec.installed, model_spec.settings, None, None
        )
        _check_same_architecture(meta_model, merged.meta_model())
        _write_weights(staging, meta_model, merger, names, dtype)
        logit_drift = float((_probe(model_spec) - _probe(merged)).abs().max()) if settings.verify else None
    return MergeResult(folder, merger.unties, merger.report_drift(), logit_drift)


def _check_destination(folder: Path, inputs: list[Path], overwrite: bool) -> None:
    if any(path.resolve().is_relative_to(folder) for path in inputs):
        raise LoraKitError(f"{folder} holds the model or the adapter being merged. Choose another --output.")
    if not folder.is_file() and not any(folder.glob("*")):
        return
    record = read_record(folder) if folder.is_dir() else None
    if not (overwrite and record and not record.adapter and all(path.is_file() for path in folder.iterdir())):
        raise LoraKitError(
            f"{folder} is not empty. Choose another --output. --overwrite replaces only a merged model, with no folder "
            "inside it."
        )


def _check_nothing_else_is_lost(folder: Path, small_files: Path) -> None:
    replaced = {INDEX, *(file.name for file in small_files.iterdir())}
    others = [file.name for file in folder.glob("*") if file.name not in replaced and file.suffix != ".safetensors"]
    if others:
        raise LoraKitError(
            f"{folder} holds {name_some(sorted(others))}, which this merge would delete. Move that away, or choose "
            "another --output."
        )


def _stored_names(model: Model) -> dict[str, str]:
    """Each parameter's name in the checkpoint, which may hold it under a tied name."""
    found = {}
    for name in (*model._sites.parameter_shapes, *(f"{site}.weight" for site in model._sites.sites)):
        spellings = (stored_name(model.module, model.source, alias) for alias in (name, *model._sites.tied_to(name)))
        if match := next(filter(None, spellings), None):
            found[name] = match
    return found


def _write_small_files(folder: Path, model: Model, unties: bool, dtype: torch.dtype | None) -> None:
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


def _check_same_architecture(base: Model, merged: Model) -> None:
    before = {key: value for key, value in base._config_values.items() if key not in _TIE_KEYS}
    if changes := config_changes(before, merged._config_values):
        raise LoraKitError(
            f"This adapter needs the head untied, which would change the model ({name_some(changes)}). "
            "Keep it as an adapter, or merge in memory with load(..., merge=True)."
        )


def _write_weights(
    folder: Path, model: Model, merger: Merger, names: dict[str, str], dtype: torch.dtype | None
) -> None:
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


@torch.no_grad()
def _probe(model_spec: ModelSpec) -> Tensor:
    model = dataclasses.replace(model_spec, settings=model_spec.settings.replace(dtype="float32")).load()
    ids = [model.chat.vocabulary.encode_text("The quick brown fox jumps over the lazy dog, 1,234 times.")]
    return model.logits(ids, ids if model.chat.has_encoder else None)[0].cpu()
