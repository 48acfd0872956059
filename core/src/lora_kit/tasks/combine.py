"""Writes one adapter from several, by weight."""

import functools
import itertools
import operator
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

from torch import Tensor

from lora_kit.adapters import BaseRecord, Record, StoredAdapter, saving
from lora_kit.adapters.card import CARD, card
from lora_kit.adapters.combining import Term, combined
from lora_kit.adapters.resizing import resized
from lora_kit.adapters.trained_prompts import TrainedPrompts
from lora_kit.common import LoraKitError, OutputFolder, log
from lora_kit.common.outputs import check_vacancy
from lora_kit.keywords import CombineOptions
from lora_kit.layers.weights import read_tied
from lora_kit.model import Model, base_identity, resolve, usage_record, verify_base
from lora_kit.settings import CombineSettings, SourceSettings, split_options, takes
from lora_kit.sources.hub import locate


@dataclass(frozen=True)
class CombineResult:
    """What `combine` wrote."""

    output: Path
    weights: tuple[float, ...]
    rank: int
    """The highest of any module."""
    error: float
    """What cutting to `rank` left out, as a share of the summed update's Frobenius norm."""


@takes(CombineSettings)
def combine(
    adapters: Sequence[str | os.PathLike[str]], output: str | os.PathLike[str], **options: Unpack[CombineOptions]
) -> CombineResult:
    """Write an adapter whose update is the weighted sum of these adapters' updates. One alone can be scaled or cut."""
    (settings,) = split_options(options, CombineSettings)
    if isinstance(adapters, str | os.PathLike) or not adapters:
        raise LoraKitError("Give a list of adapters, as folders or Hub ids.")
    weights = settings.weights or (1 / len(adapters),) * len(adapters)
    if len(weights) != len(adapters):
        raise LoraKitError(f"--weights has {len(weights)} numbers for {len(adapters)} adapters. Give one for each.")
    stored = [StoredAdapter(locate(os.fspath(each))) for each in adapters]
    loading = SourceSettings.take_from(settings.given() | {"adapter": stored[0].name})
    model_spec = resolve(settings.base or stored[0].name, loading)
    folder = OutputFolder(output, "combined adapter")
    folder.check_outside(model_spec.inputs() | {"adapter": [str(each.folder) for each in stored]})
    check_vacancy(folder, settings.overwrite, "adapter")
    model = model_spec.meta_model()
    base = _common_base(model, stored, settings)
    _check_usage(stored)

    def read_base(parameter: str) -> Tensor:
        return resized(parameter, read_tied(model.module, model.source, model._sites.tied_to(parameter)), model._sites)

    terms = [
        Term(each.name, weight, *each.fit(model._adapters, read_base))
        for each, weight in zip(stored, weights, strict=True)
    ]
    layout, tensors, error = combined(terms, model._sites, settings.rank, read_base)
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise LoraKitError("The combined adapter is not finite. Give smaller --weights.")
    record = usage_record(model, model.active_adapter)
    training = _shared_settings(stored) | {"combined": [each.name for each in stored], "weights": list(weights)}
    changes = {"base": base, "adapter": layout, "training": training, "decoding": _decoding(record, stored)}
    trained = functools.reduce(operator.or_, (TrainedPrompts.of(each.record) for each in stored))
    record = record.model_copy(update=changes | trained.fields())
    with folder.locked(), folder.staged(last=saving.WEIGHTS) as staging:
        check_vacancy(folder, settings.overwrite, "adapter")
        saving.write_adapter(staging, model._adapters, record, tensors)
        (staging / CARD).write_text(card(record, base), encoding="utf-8")
        folder.delete(folder.recorded())
    return CombineResult(folder.path, weights, max((each.rank for each in layout.modules.values()), default=0), error)


def _common_base(model: Model, stored: Sequence[StoredAdapter], settings: CombineSettings) -> BaseRecord:
    """If every adapter has a record, the records are compared, and the base's weights are not needed."""
    records = [each.record for each in stored if each.record]
    if settings.base or len(records) < len(stored):
        for each in stored:
            verify_base(model, each, settings.allow_different_base)
        return base_identity(model)
    first = records[0]
    assert first.base
    for each in stored:
        if (difference := each.check_base(first.base)) and not settings.allow_different_base:
            raise LoraKitError(
                f"The bases of {stored[0].name} and {each.name} differ in their {difference}. Combine adapters of one "
                "base, or pass --allow-different-base."
            )
    return first.base


def _check_usage(stored: Sequence[StoredAdapter]) -> None:
    usages = [(each.name, each.record.usage | {"backbone": each.record.backbone}) for each in stored if each.record]
    for (first, ours), (second, theirs) in itertools.pairwise(usages):
        if odd := next((name for name in ours | theirs if ours.get(name) != theirs.get(name)), None):
            raise LoraKitError(
                f"{first} was trained with {odd} {ours.get(odd)}, and {second} with {theirs.get(odd)}, so no one model "
                "suits both. Combine adapters that were trained alike."
            )


def _shared_settings(stored: Sequence[StoredAdapter]) -> dict[str, Any]:
    """All their data, and the training settings on which they agree, which a retriever needs to be used."""
    every = [each.record.training if each.record else {} for each in stored]
    shared = {name: value for name, value in every[0].items() if all(other.get(name) == value for other in every)}
    shared = {name: value for name, value in shared.items() if name not in ("rank", "alpha", "rslora", "dropout")}
    return shared | {"data": list(dict.fromkeys(source for own in every for source in own.get("data", ())))}


def _decoding(first: Record, stored: Sequence[StoredAdapter]) -> dict[str, Any]:
    """The first adapter's options, with a canvas that holds any adapter's answers."""
    every = [each.record.decoding for each in stored if each.record]
    canvases = [own["max_new_tokens"] for own in every if "max_new_tokens" in own]
    found = first.decoding | ({"max_new_tokens": max(canvases)} if canvases else {})
    if any(found.get(name) != value for own in every for name, value in own.items() if name != "max_new_tokens"):
        log.warning(f"The adapters record different decoding rules. The result has that of {stored[0].name}.")
    return found
