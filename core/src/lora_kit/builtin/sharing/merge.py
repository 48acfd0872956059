"""Writes a base with an adapter added into it, as a checkpoint of its own."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

import torch
from torch import Tensor

from lora_kit.builtin.checkpoint_files import CONFIG, INDEX, WEIGHTS, write_checkpoint
from lora_kit.builtin.evaluation.evaluate import evaluate
from lora_kit.builtin.reports.card import CARD, RECORD, card
from lora_kit.builtin.sharing.merged_chat import chat_template, end_ids, write_chat_settings
from lora_kit.builtin.sharing.settings import MergeSettings
from lora_kit.commands import (
    Data,
    LoraKitError,
    OutputFolder,
    SourceSettings,
    data_sources,
    split_options,
    takes,
    write_json,
)
from lora_kit.keywords import MergeOptions, SourceOptions
from lora_kit.model import LazyModel, MergedSource, Model, adapter_record
from lora_kit.sources import Source, is_tokenizer_file

_SAME_WRITE_SECONDS = 1
_NOT_COPIED = ("*.safetensors", "*.index.json", "*.bin", "*.pt", "*.pth", "*.h5", "*.msgpack", "*.onnx", "*.gguf")


class MergedWeights:
    """For writing a model in another format. `options` are the model options of `lora-kit merge`.

    With no adapter, it gives the base. No weight is downloaded or read before `is_tied` or `read` is used.
    """

    @takes(SourceSettings)
    def __init__(self, model: str | os.PathLike[str], **options: Unpack[SourceOptions]) -> None:
        self._merged = MergedSource(model, *split_options(options, SourceSettings))

    def __repr__(self) -> str:
        return f"<MergedWeights of {self._merged.name}>"

    @property
    def model(self) -> Model:
        """On the meta device: its structure, its tokenizer and its settings."""
        return self._merged.model

    @property
    def weights(self) -> dict[str, Any]:
        """Each parameter's `shape`, `roles` and `layer`, as in `MergedSource`."""
        return self._merged.weights

    @property
    def chat_template(self) -> str | dict[str, str]:
        """Jinja that prompts the model as it was trained, or several by name."""
        return chat_template(self.model)

    @property
    def is_tied(self) -> bool:
        """Whether the merged head is the merged embedding."""
        return self._merged.is_tied

    def read(self, name: str, dtype: torch.dtype | None = None) -> Tensor:
        """One of `weights`, on the CPU, as stored. One that the adapter changes is rounded once, to any `dtype`."""
        return self._merged.parameter(name, dtype)

    def report_kept(self) -> float | None:
        """The share of any adapter's update that rounding kept in the tensors read so far. Warns if it is low."""
        return drift[1] if (drift := self._merged.drift()) else None


@dataclass(frozen=True)
class MergeResult:
    """What `merge` wrote, and how close it is to the base with the adapter."""

    output: Path
    untied: bool
    """Whether the head no longer shares the embedding's weights."""
    drift: float
    """On a random probe input to each merged matrix: the error from rounding, as a share of the adapter's effect."""
    logit_drift: float | None
    """With `verify`: the largest difference between the logits of the merged model and of the base with the adapter."""
    kept: float = 1.0
    """The share of the adapter's update that rounding kept."""
    losses: tuple[float, float] | None = None
    """With `eval_data`: the held-out loss of the base with the adapter, and of the merged model."""


@takes(SourceSettings, MergeSettings)
def merge(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    eval_data: Data | None = None,
    **options: Unpack[MergeOptions],
) -> MergeResult:
    """Merge an adapter into its base, one tensor at a time. With `eval_data`, measure what that costs."""
    model_settings, settings = split_options(options, SourceSettings, MergeSettings)
    merged, loading = MergedSource(model, model_settings), model_settings.given()
    if "adapter" not in merged.inputs:
        raise LoraKitError(f"There is no adapter to merge into {model}. Give one with --adapter.")
    folder = OutputFolder(output, "merged model", lambda path: _unrecorded_merge(merged.model.source, path))
    folder.check_outside(merged.inputs | {"held-out data": [] if eval_data is None else data_sources(eval_data)})
    folder.check_vacant(settings.overwrite)
    before: Any = None if eval_data is None else evaluate(model, eval_data, loss_only=True, **loading)["loss"]
    running = {name: loading[name] for name in ("dtype", "device", "trust_remote_code") if name in loading}
    merged.check()
    with folder.locked(), folder.staged(last=CONFIG) as staging:
        folder.check_vacant(settings.overwrite)
        _write_small_files(staging, merged)
        _write_weights(staging, merged)
        change = _probe(model, loading) - _probe(staging, running) if settings.verify else None
        folder.delete([CONFIG, *folder.recorded()])  # with no config, half of one model is never taken for a whole
    drift, kept = merged.drift() or (0.0, 1.0)
    losses = (
        None if eval_data is None else (before, evaluate(folder.path, eval_data, loss_only=True, **running)["loss"])
    )
    logit_drift = None if change is None else float(change.abs().max())
    return MergeResult(folder.path, merged.unties, drift, logit_drift, kept, losses)


def _write_small_files(folder: Path, merged: MergedSource) -> None:
    model, adapter = merged.model, merged.model.adapter_info[merged.model.active_adapter].folder
    own = [file for file in merged.folder.iterdir() if not any(map(file.match, _NOT_COPIED))] if merged.folder else []
    # An adapter's other configs are how other tools say that it is to be used.
    for file in (*(adapter.glob("*_config.json") if adapter else ()), *own):
        if file.is_file() and not (file.name.startswith((".", "adapter_")) or is_tokenizer_file(file)):
            shutil.copyfile(file, folder / file.name)
    for file in filter(is_tokenizer_file, merged.tokenizer_folder().iterdir()):
        shutil.copyfile(file, folder / file.name)
    write_json(folder / CONFIG, merged.config | {"eos_token_id": end_ids(model)})
    eos_token = write_chat_settings(folder, model)
    write_json(folder / RECORD, record := model.record() | ({"eos_token": eos_token} if eos_token else {}))
    base = {"source": model.source.name, "revision": model.source.revision}
    (folder / CARD).write_text(card(record, base, model.source.config), encoding="utf-8")


def _write_weights(folder: Path, merged: MergedSource) -> None:
    shards: dict[str, list[str]] = {}
    for name, (_, file) in merged.tensors().items():
        shards.setdefault(file.name if file.suffix == ".safetensors" else WEIGHTS, []).append(name)
    write_checkpoint(folder, shards, merged.read, "Merging")


def _unrecorded_merge(base: Source, folder: Path) -> Iterator[Path]:
    """The files of a merged model with no record of them. Its weights were written last, so newer files are not its."""
    with contextlib.suppress(LoraKitError):
        record, found = adapter_record(folder), LazyModel(folder, SourceSettings()).source
        if record and not record["adapter"] and (record["training"] or _differs_in_part(found, base)):
            weights = {info.file for info in found.tensors().values()}
            small = (file for file in folder.iterdir() if file.suffix != ".safetensors")
            names = {CONFIG, INDEX, RECORD, *(file.name for file in (base.folder.iterdir() if base.folder else ()))}
            ours = (
                file for file in small if file.name in names or is_tokenizer_file(file) or file.match("*_config.json")
            )
            yield from (*weights, *(file for file in ours if not _is_newer(file, weights)))


def _is_newer(file: Path, others: set[Path]) -> bool:
    """By both clocks, since a file that is moved in keeps the time of its last edit."""
    return any(
        clock(file) >= max(map(clock, others)) + _SAME_WRITE_SECONDS for clock in (os.path.getmtime, os.path.getctime)
    )


def _differs_in_part(model: Source, base: Source) -> bool:
    """Whether it has the base's tensors, with only some matrices changed. One seed of `init` changes all or none."""
    ours, outcomes = model.tensors(), set()
    if any(name not in ours or ours[name].shape != info.shape for name, info in base.tensors().items()):
        return False
    for name in (name for name, info in base.tensors().items() if len(info.shape) == 2):
        outcomes.add(torch.equal(matrix := model.read(name), base.read(name).to(matrix.dtype)))
        if len(outcomes) == 2:
            return True
    return False


@torch.no_grad()
def _probe(source: str | os.PathLike[str], options: dict[str, Any]) -> Tensor:
    model = LazyModel(source, SourceSettings(**options).replace(dtype="float32")).load()
    ids = [model.chat.vocabulary.encode_text("The quick brown fox jumps over the lazy dog, 1,234 times.")]
    return model.logits(ids, ids if model.chat.has_encoder else None)[0].cpu()
