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
    sizes: tuple[int, ...]  # how many examples there are: in all, or with `mix` in each source
    repeats: int = 1  # steps in a row that get the same examples

    @property
    def example_count(self) -> int:
        return sum(self.sizes)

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
    def epochs(self) -> float:
        return self.total_examples / self.example_count / self.repeats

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
        count, seed = self.example_count, self.settings.seed
        order = functools.partial(_mixed_order, self.sizes, self.shares) if self.settings.mix else _order
        return [int(order(seed, n // count, count)[n % count]) for n in numbers]

    @functools.cached_property
    def shares(self) -> tuple[float, ...]:
        """Of the examples, for each source."""
        weights = self.settings.mix or self.sizes
        return tuple(weight / sum(weights) for weight in weights)

    def __str__(self) -> str:
        settings, epochs = self.settings, self.epochs
        return (
            f"{self.steps:,} steps of {settings.batch_size} ({epochs:.3g} epoch{'s' * (epochs != 1)}), "
            f"{self.warmup_steps:,} of warm-up to {settings.lr:g}, then {settings.schedule}"
        )


@functools.lru_cache(maxsize=2)
def _order(seed: int, epoch: int, count: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, 0, epoch]).permutation(count)


@functools.lru_cache(maxsize=2)
def _mixed_order(
    sizes: tuple[int, ...], shares: tuple[float, ...], seed: int, epoch: int, count: int
) -> NDArray[np.int64]:
    """Each source is an endless shuffled stream, so none repeats an example before it has shown them all.

    Their examples are evenly spaced, so that every step has about the shares.
    """
    first, last = (_taken(shares, count * each) for each in (epoch, epoch + 1))
    indices, times = [], []
    for source, (size, share) in enumerate(zip(sizes, shares, strict=True)):
        places = np.arange(first[source], last[source])
        laps = range(first[source] // size, last[source] // size + 1)
        stream = np.concatenate([np.random.default_rng([seed, 6, source, lap]).permutation(size) for lap in laps])
        indices.append(sum(sizes[:source]) + stream[places - laps[0] * size])
        times.append((places + 0.5) / share)
    return np.concatenate(indices)[np.argsort(np.concatenate(times), kind="stable")]


def _taken(shares: tuple[float, ...], total: int) -> list[int]:
    """How many of the run's first `total` examples each source gives. No count ever falls as `total` grows."""
    counts = [max(0, int(share * (total - len(shares)))) for share in shares]
    while sum(counts) < total:
        counts[min(range(len(shares)), key=lambda source: (counts[source] + 0.5) / shares[source])] += 1
    return counts
