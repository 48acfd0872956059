"""Tells whether held-out rows are held out: by their prompts, against all that an adapter was trained on."""

import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lora_kit.adapters.trained_prompts import TrainedPrompts
from lora_kit.common import cached_folder
from lora_kit.data.prepare import code_digests
from lora_kit.data.reading import Row
from lora_kit.data.reading.questions import every_prompt_key, last_prompt_keys
from lora_kit.model.model import Model
from lora_kit.settings import ReadSettings

UNKNOWN_ROWS = (
    "These rows may not be held out: this adapter, or one that it came from, does not record its rows. They are only "
    "if each of its runs had this file, unchanged, with this --eval-split and --split-seed."
)


class Overlap(NamedTuple):
    rows: int
    of: int

    def __str__(self) -> str:
        return (
            f"{self.rows:,} of {self.of:,} rows are not held out: their prompts are in the training data of this "
            "adapter, or of one that it came from."
        )


def prompt_keys(
    model: Model, sources: Sequence[str], settings: ReadSettings, limit: int | None = None
) -> NDArray[np.uint64]:
    """[rows, 2]: of each row's last prompt, with and without its system message."""
    return _keys(model, sources, settings, last_prompt_keys, limit).reshape(-1, 2)


def turn_keys(model: Model, sources: Sequence[str], settings: ReadSettings) -> NDArray[np.uint64]:
    """Of all that the rows ask, sorted and each once."""
    return np.unique(_keys(model, sources, settings, every_prompt_key))


def count_trained(trained: TrainedPrompts, held_out: NDArray[np.uint64]) -> Overlap | None:
    count = int(np.isin(held_out, trained.keys).any(1).sum())
    return Overlap(count, len(held_out)) if count else None


def _keys(
    model: Model,
    sources: Sequence[str],
    settings: ReadSettings,
    of_row: Callable[[Row], list[int]],
    limit: int | None = None,
) -> NDArray[np.uint64]:
    reading = ReadSettings.take_from(settings.given()).replace(skip_bad_rows=True)
    reader = model.chat.reader(sources, reading)

    def fill(folder: Path) -> None:
        keys = itertools.chain.from_iterable(itertools.islice(reader.read(of_row), limit))
        np.save(folder / "keys.npy", np.fromiter(keys, np.uint64))

    facts = [reader.fingerprint(), reading.plain(), limit, model.chat.is_legacy, model.chat.template, code_digests()]
    return np.load(cached_folder("prompts", [of_row.__name__, *facts], fill) / "keys.npy")
