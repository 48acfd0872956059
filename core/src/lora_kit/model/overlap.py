"""Tells whether held-out rows are held out: by their prompts, against all that an adapter was trained on."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lora_kit.adapters.trained_prompts import TrainedPrompts
from lora_kit.common import cached_folder, log
from lora_kit.data.prepare import code_digests
from lora_kit.data.reading.questions import prompt_key
from lora_kit.model.model import Model
from lora_kit.settings import ReadSettings


def prompt_keys(
    model: Model, sources: Sequence[str], settings: ReadSettings, limit: int | None = None
) -> NDArray[np.uint64]:
    """[rows]"""
    reading = ReadSettings.take_from(settings.given()).replace(skip_bad_rows=True)
    reader = model.chat.reader(sources, reading)

    def fill(folder: Path) -> None:
        np.save(folder / "keys.npy", np.fromiter(itertools.islice(reader.read(prompt_key), limit), np.uint64))

    facts = [reader.fingerprint(), reading.plain(), limit, model.chat.is_legacy, model.chat.template, code_digests()]
    return np.load(cached_folder("prompts", facts, fill) / "keys.npy")


def warn_of_overlap(trained: TrainedPrompts, held_out: NDArray[np.uint64], is_split: bool) -> int:
    """Return how many of the rows were trained on."""
    if count := trained.count_among(held_out):
        log.warning(
            f"{count:,} of {len(held_out):,} rows are not held out: their prompts are in the training data of this "
            "adapter, or of one that it came from, so the score may be too high. Give other rows, or the file, "
            "--eval-split and --split-seed that training had."
        )
    elif is_split and not trained.is_complete:
        log.warning(
            "These rows may not be held out: this adapter, or one that it came from, does not record its rows. They "
            "are only if each of its runs had this file, unchanged, with this --eval-split and --split-seed."
        )
    return count
