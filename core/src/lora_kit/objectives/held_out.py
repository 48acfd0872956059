"""Runs an objective over held-out examples, with the same noise every time."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from lora_kit.network import Network
from lora_kit.objectives.base import Mean, Objective, Step
from lora_kit.progress import Advance

_BATCH = 64


def averages(metrics: Mapping[str, Mean]) -> dict[str, float]:
    return {name: float(mean.total) / mean.count if mean.count else 0.0 for name, mean in metrics.items()}


@torch.no_grad()
def held_out_metrics(
    model: Network, objective: Objective, examples: Sequence[Any], token_budget: int, advance: Advance | None = None
) -> dict[str, float]:
    totals: dict[str, Mean] = {}
    passes = functools.partial(model.group, budget=token_budget)
    with model.adapters.using(model.adapters.active, dropout=False):
        for start in range(0, len(examples), _BATCH):
            batch = [examples[index] for index in range(start, min(start + _BATCH, len(examples)))]
            step = Step(
                examples=batch, training=False, seed=0, first_place=start, passes=passes, backward=lambda _: None
            )
            for name, mean in objective.run(model, step).items():
                totals[name] = totals.get(name, Mean()).plus(*mean)
            if advance:
                advance(len(batch))
    return averages(totals)
