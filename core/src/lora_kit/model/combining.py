"""Writes one adapter from several, by weight."""

import functools
import itertools
import operator
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from lora_kit.adapters import AdapterRecord, BaseRecord, StoredAdapter, TrainedPrompts, saving
from lora_kit.adapters.combining import Term, combined
from lora_kit.common import LoraKitError, log
from lora_kit.layers.weights import read_tied
from lora_kit.model.loading import resolve
from lora_kit.model.records import base_identity, usage_record, verify_base
from lora_kit.network.resizing import resized
from lora_kit.parts import ModelParts, parts_of
from lora_kit.settings import SourceSettings
from lora_kit.sources.hub import locate


def write_combined(
    folder: Path,
    adapters: Sequence[str],
    weights: Sequence[float],
    settings: SourceSettings,
    *,
    base: str | None = None,
    rank: int | None = None,
) -> float:
    """Fill an empty folder with the adapter that `combine` describes. Returns the share that the cut to `rank` lost."""
    stored = [StoredAdapter(locate(each)).ordinary() for each in adapters]
    parts = parts_of(resolve(base or adapters[0], settings).meta_model())
    common, targets = _common_base(parts, stored, bool(base)), parts.network.targets
    _check_usage(stored)

    def read_base(parameter: str) -> Tensor:
        return resized(parameter, read_tied(parts.network.module, parts.source, targets.tied_to(parameter)), targets)

    terms = [Term(each.name, w, *each.fit(parts.adapters, read_base)) for each, w in zip(stored, weights, strict=True)]
    layout, tensors, error = combined(terms, targets, rank, read_base)
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise LoraKitError("The combined adapter is not finite. Give smaller --weights.")
    record = usage_record(parts, parts.adapters.active)
    training = _shared_settings(stored) | {"combined": [each.name for each in stored], "weights": list(weights)}
    changes = {"base": common, "adapter": layout, "training": training, "decoding": _decoding(record, stored)}
    trained = functools.reduce(operator.or_, (TrainedPrompts.of(each.record) for each in stored))
    record = record.model_copy(update=changes | trained.fields())
    saving.write_adapter(folder, targets, record, tensors, parts.tokens.files)
    return error


def _common_base(parts: ModelParts, stored: Sequence[StoredAdapter], is_named: bool) -> BaseRecord:
    """If every adapter has a record, the records are compared, and the base's weights are not needed."""
    records = [each.record for each in stored if each.record]
    if is_named or len(records) < len(stored):
        for each in stored:
            verify_base(parts, each, parts.settings.allow_different_base)
        return base_identity(parts)
    first = records[0]
    assert first.base
    for each in stored:
        if (difference := each.check_base(first.base)) and not parts.settings.allow_different_base:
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


def _decoding(first: AdapterRecord, stored: Sequence[StoredAdapter]) -> dict[str, Any]:
    """The first adapter's options, with a canvas that holds any adapter's answers."""
    every = [each.record.decoding for each in stored if each.record]
    canvases = [own["max_new_tokens"] for own in every if "max_new_tokens" in own]
    found = first.decoding | ({"max_new_tokens": max(canvases)} if canvases else {})
    if any(found.get(name) != value for own in every for name, value in own.items() if name != "max_new_tokens"):
        log.warning(f"The adapters record different decoding rules. The result has that of {stored[0].name}.")
    return found
