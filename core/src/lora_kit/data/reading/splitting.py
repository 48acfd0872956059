"""--eval-split: one source as two, for training and held out."""

import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from lora_kit.common import LoraKitError
from lora_kit.data.reading.rows import Row, RowError
from lora_kit.settings import SplitSettings


@dataclass
class Split:
    """One side of a source."""

    settings: SplitSettings
    is_held_out: bool
    is_read: bool = False  # by a `Reader`. Anything else would take the whole source

    def fingerprint(self) -> object:
        facts = self.settings.eval_split, self.settings.split_seed, self.is_held_out
        return facts if self.settings.split_by == "row" else (*facts, self.settings.split_by)

    def held_out(self, rows: Iterable[Row | RowError], name: str, key: Callable[[Row], int]) -> tuple[set[int], str]:
        """The numbers of the conversations that are held out, and any notice."""
        by_prompt, keys = self.settings.split_by == "prompt", array.array("q")
        for number, row in numbered(rows):
            if number == len(keys):
                keys.append(key(row) if by_prompt and isinstance(row, Row) else -1 - number)
        found, wanted = held_out_numbers(keys, self.settings, name), _wanted(self.settings, len(keys))
        notice = (
            f"--eval-split holds out {len(found):,} of the {len(keys):,} rows of {name}, not {wanted:,}, "
            "since rows that share a prompt stay on one side. --split-by row splits them."
        )
        return found, notice * (self.is_held_out and not wanted / 2 <= len(found) <= 2 * wanted)

    def select(self, rows: Iterable[Row | RowError], held_out: set[int]) -> Iterator[Row | RowError]:
        return (row for number, row in numbered(rows) if (number in held_out) == self.is_held_out)


def numbered(rows: Iterable[Row | RowError]) -> Iterator[tuple[int, Row | RowError]]:
    """Each row after its conversation's number, which the branches of a message tree share."""
    number = -1
    for row in rows:
        number += not (isinstance(row, Row) and row.is_branch)
        yield number, row


def held_out_numbers(keys: Sequence[int], settings: SplitSettings, name: str) -> set[int]:
    """Rows with equal keys stay together. They are taken in a random order, as long as they fit the count."""
    import numpy as np

    count, wanted = len(keys), _wanted(settings, len(keys))
    if wanted >= count:
        raise LoraKitError(
            f"--eval-split {settings.eval_split:g} leaves nothing of {name} to train on: it has {count:,}. "
            "Lower it, or give --eval-data."
        )
    order = np.random.default_rng(settings.split_seed).permutation(count)
    _, groups, sizes = np.unique(np.asarray(keys), return_inverse=True, return_counts=True)  # groups: [rows]
    if len(sizes) == 1:  # there is nothing to keep apart
        return set(order[:wanted].tolist())
    taken = set[int]()
    for group in groups[order]:
        if sizes[group] <= wanted and group not in taken:
            taken.add(group)
            wanted -= sizes[group]
    return set(np.flatnonzero(np.isin(groups, list(taken or {int(sizes.argmin())}))).tolist())


def _wanted(settings: SplitSettings, count: int) -> int:
    size = settings.eval_split or 0
    return max(1, round(size * count)) if size < 1 else int(size)
