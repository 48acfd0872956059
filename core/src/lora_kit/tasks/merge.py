"""Writes a base with an adapter added into it, as a checkpoint of its own."""

import dataclasses
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lora_kit.adapters import Merger, read_record
from lora_kit.common import LoraKitError, name_some, staged_folder
from lora_kit.model import ModelSpec, resolve, verify_base
from lora_kit.settings import MergeSettings, SourceSettings, split_options
from lora_kit.sources.folder import INDEX, FolderSource
from lora_kit.sources.hub import locate
from lora_kit.tasks.merged_files import check_same_architecture, stored_names, write_small_files, write_weights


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
    names = stored_names(meta_model)
    merger = Merger(
        *stored.fit(meta_model._adapters, lambda name: meta_model.source.read(names[name])), meta_model._sites
    )
    dtype = None if model_settings.dtype == "auto" else getattr(torch, model_settings.dtype)
    with staged_folder(folder) as staging:
        write_small_files(staging, meta_model, merger.unties, dtype)
        _check_nothing_else_is_lost(folder, staging)
        merged = ModelSpec(
            FolderSource(locate(str(staging)), {}), model_spec.installed, model_spec.settings, None, None
        )
        check_same_architecture(meta_model, merged.meta_model())
        write_weights(staging, meta_model, merger, names, dtype)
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


@torch.no_grad()
def _probe(model_spec: ModelSpec) -> Tensor:
    model = dataclasses.replace(model_spec, settings=model_spec.settings.replace(dtype="float32")).load()
    ids = [model.chat.vocabulary.encode_text("The quick brown fox jumps over the lazy dog, 1,234 times.")]
    return model.logits(ids, ids if model.chat.has_encoder else None)[0].cpu()
