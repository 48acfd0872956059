"""Runs an objective over held-out examples, with the same noise every time."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from lora_kit.common import Advance
from lora_kit.model import Model
from lora_kit.objectives.base import Mean, Objective, run_step

_BATCH = 64


def averages(metrics: Mapping[str, Mean]) -> dict[str, float]:
    return {name: float(mean.total) / mean.count if mean.count else 0.0 for name, mean in metrics.items()}


@torch.no_grad()
def held_out_metrics(
    model: Model,
    objective: Objective,
    examples: Sequence[Any],
    token_budget: int,
    draws: int = 1,
    advance: Advance = lambda _: None,
) -> dict[str, float]:
    totals: dict[str, Mean] = {}
    same = {"training": False, "seed": 0, "token_budget": token_budget, "draws": draws, "backward": lambda _: None}
    with model.using_adapter(model.active_adapter, dropout=False):
        for start in range(0, len(examples), _BATCH):
            batch = [examples[index] for index in range(start, min(start + _BATCH, len(examples)))]
            for name, mean in run_step(model, objective, examples=batch, first_place=start, **same).items():
                totals[name] = totals.get(name, Mean()).plus(*mean)
            advance(len(batch))
    return averages(totals)
