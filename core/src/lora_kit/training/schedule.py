"""Which examples, and which learning rate, each step gets. Both are functions of the step's number alone."""

import functools
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lora_kit.settings import TrainSettings


@dataclass(frozen=True)
class Schedule:
    settings: TrainSettings
    example_count: int
    repeats: int = 1  # steps in a row that get the same examples

    @property
    def total_examples(self) -> int:
        if self.settings.steps:
            return self.settings.steps * self.settings.batch_size
        count, size = max(1, round((self.settings.epochs or 1) * self.example_count)), self.settings.batch_size
        return count if self.repeats == 1 else math.ceil(count / size) * size * self.repeats

    @property
    def steps(self) -> int:
        return math.ceil(self.total_examples / self.settings.batch_size)

    @property
    def warmup_steps(self) -> int:
        warmup = self.settings.warmup
        return min(self.steps, math.ceil(warmup * self.steps if warmup < 1 else warmup))

    def learning_rate(self, step: int) -> float:
        """Steps count from 1. Neither the first nor the last has a rate of zero."""
        if step <= self.warmup_steps:
            return self.settings.lr * step / self.warmup_steps
        done = (step - 1 - self.warmup_steps) / (self.steps - self.warmup_steps)
        decay = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1}
        return self.settings.lr * decay[self.settings.schedule]

    def indices(self, first: int) -> list[int]:
        """The examples of the step that follows the run's `first` examples."""
        if self.repeats > 1:
            first = first // (self.settings.batch_size * self.repeats) * self.settings.batch_size
        numbers = range(first, min(first + self.settings.batch_size, self.total_examples))
        count = self.example_count
        return [int(_order(self.settings.seed, n // count, count)[n % count]) for n in numbers]

    def __str__(self) -> str:
        settings, epochs = self.settings, self.total_examples / self.example_count / self.repeats
        return (
            f"{self.steps:,} steps of {settings.batch_size} ({epochs:.3g} epochs), "
            f"{self.warmup_steps:,} of warm-up to {settings.lr:g}, then {settings.schedule}"
        )


@functools.lru_cache(maxsize=2)
def _order(seed: int, epoch: int, count: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, 0, epoch]).permutation(count)
