"""--eval-split: one source as two, for training and held out."""

import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeVar

from lora_kit.common import LoraKitError
from lora_kit.data.reading.questions import prompt_key
from lora_kit.data.reading.rows import Branch, Row, RowError
from lora_kit.settings import SplitSettings

S = TypeVar("S", bound=SplitSettings)


class Side(str):
    """One side of a source's split. It is that source's name, so it goes where names go."""

    whole: str
    settings: SplitSettings
    is_held_out: bool
    notice: str | None = None  # for the user, once the rows are read
    was_opened = False  # by a Reader. Anything else would take the name for the whole source

    def __new__(cls, whole: str, settings: SplitSettings, is_held_out: bool) -> Self:
        side = super().__new__(cls, whole)
        side.whole, side.settings, side.is_held_out = whole, settings, is_held_out
        return side

    def __getnewargs__(self) -> tuple[str, SplitSettings, bool]:  # type: ignore[override]
        return self.whole, self.settings, self.is_held_out

    def fingerprint(self) -> object:
        facts = self.settings.eval_split, self.settings.split_seed, self.is_held_out
        return facts if self.settings.split_by == "row" else (*facts, self.settings.split_by)

    def held_out(self, rows: Iterable[Row | RowError]) -> set[int]:
        """The numbers of the conversations that are held out."""
        by_prompt, keys = self.settings.split_by == "prompt", array.array("q")
        for number, row in numbered(rows):
            if number == len(keys):
                keys.append(prompt_key(row) if by_prompt and isinstance(row, Row) else -1 - number)
        found, wanted = held_out_numbers(keys, self.settings, self), _wanted(self.settings, len(keys))
        if self.is_held_out and not wanted / 2 <= len(found) <= 2 * wanted:
            self.notice = (
                f"--eval-split holds out {len(found):,} of the {len(keys):,} rows of {self.whole}, not {wanted:,}, "
                "since rows that share a prompt stay on one side. --split-by row splits them."
            )
        return found

    def select(self, rows: Iterable[Row | RowError], held_out: set[int]) -> Iterator[Row | RowError]:
        return (row for number, row in numbered(rows) if (number in held_out) == self.is_held_out)


def numbered(rows: Iterable[Row | RowError]) -> Iterator[tuple[int, Row | RowError]]:
    """Each row after its conversation's number, which the branches of a message tree share."""
    number = -1
    for row in rows:
        number += not isinstance(row, Branch)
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


def as_recorded(settings: S, training: Mapping[str, Any]) -> S:
    """With the kind of split that a run had. One that does not say was split by row."""
    kind = training.get("split_by", "row") if training.get("eval_split") and settings.eval_split else None
    return settings.with_defaults({"split_by": kind} if kind else {})


def side_of(sources: Sequence[str], settings: SplitSettings, is_held_out: bool) -> list[str]:
    return [Side(source, settings, is_held_out) for source in sources]


def check_opened(sources: Sequence[str]) -> None:
    if unsplit := [source for source in sources if isinstance(source, Side) and not source.was_opened]:
        raise LoraKitError(f"--eval-split cannot split {unsplit[0]}, which is not read as rows. Give --eval-data.")
