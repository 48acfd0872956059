"""Writes one adapter from several, by weight."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

from lora_kit.builtin.reports.card import CARD, card
from lora_kit.builtin.sharing.settings import CombineSettings
from lora_kit.commands import LoraKitError, OutputFolder, SourceSettings, read_json, split_options, takes
from lora_kit.keywords import CombineOptions
from lora_kit.model import LazyModel, write_combined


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
    names, folder = [os.fspath(each) for each in adapters], OutputFolder(output, "combined adapter")
    loading = SourceSettings.take_from(settings.given() | {"adapter": names[0]})
    folder.check_outside({**LazyModel(settings.base or names[0], loading).inputs, "adapter": names})
    with folder.locked():
        folder.check_vacant(settings.overwrite)
        with folder.staged(last="adapter_model.safetensors") as staging:
            error = write_combined(staging, names, weights, loading, base=settings.base, rank=settings.rank)
            record = read_json(staging / "lora_kit.json")
            (staging / CARD).write_text(card(record, record["base"]), encoding="utf-8")
            folder.delete(folder.recorded())
    ranks = [each["rank"] for each in record["adapter"]["modules"].values()]
    return CombineResult(folder.path, weights, max(ranks, default=0), error)
