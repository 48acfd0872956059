"""Tells whether held-out rows are held out: by their prompts, against all that an adapter was trained on."""

import contextlib
import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lora_kit.adapters import TrainedPrompts
from lora_kit.common import LoraKitError, absolute, cached_folder, log
from lora_kit.data.chat import ChatFormat
from lora_kit.data.reading.formats import code_digests
from lora_kit.data.reading.sources import Data, data_sources, side_of
from lora_kit.model.model import Model
from lora_kit.parts import parts_of
from lora_kit.settings import ReadSettings, SplitSettings


def held_out_sources(
    model: Model, data: Data, reading: ReadSettings, split: SplitSettings, limit: int | None = None
) -> tuple[list[str], int]:
    """The rows of `data` that any `eval_split` holds out, and how many of the first `limit` the model was trained on.

    It warns if there are any, or if the model's record cannot tell.
    """
    adapters, sources = parts_of(model).adapters, data_sources(data)
    trained, run = adapters.trained_prompts(adapters.active), adapters.infos[adapters.active].training
    sources = side_of(sources, split.as_recorded(run), is_held_out=True) if split.eval_split else sources
    size, seed = run.get("eval_split"), run.get("split_seed", 0)
    same = [source for source in sources if absolute(source) in run.get("data", ())]
    is_unknown = not trained.is_complete and bool(split.eval_split)
    if (
        is_other := not trained.is_complete
        and same
        and (not size or (size, seed) != (split.eval_split, split.split_seed))
    ):
        how = f"--eval-split {size:g} --split-seed {seed}. Give those" if size else "no --eval-split. Give other --data"
        log.warning(f"These rows may not be held out: the model was trained on {same[0]} with {how}.")
    advice = "The score may be too high. Give other rows, or the file, --eval-split and --split-seed that training had."
    return sources, warn_of_overlap(model.chat, sources, reading, trained, advice, is_unknown and not is_other, limit)


def warn_of_overlap(
    chat: ChatFormat,
    sources: Sequence[str],
    reading: ReadSettings,
    trained: TrainedPrompts,
    advice: str,
    is_unknown: bool,
    limit: int | None = None,
) -> int:
    """Return how many rows were trained on, by their last prompt with or without its system message."""
    keys = np.empty((0, 2), dtype=np.uint64)
    with contextlib.suppress(LoraKitError):  # reading them for their use will say what is wrong
        keys = _keys(chat, sources, reading, True, limit).reshape(-1, 2)
    if count := int(np.isin(keys, trained.keys).any(1).sum()):
        log.warning(
            f"{count:,} of {len(keys):,} rows are not held out: their prompts are in the training data of this "
            f"adapter, or of one that it came from. {advice}"
        )
    elif is_unknown:
        log.warning(
            "These rows may not be held out: this adapter, or one that it came from, does not record its rows. They "
            "are only if each of its runs had this file, unchanged, with this --eval-split and --split-seed."
        )
    return count


def prompts_in(chat: ChatFormat, sources: Sequence[str], reading: ReadSettings) -> TrainedPrompts:
    with contextlib.suppress(LoraKitError):  # as for --columns that only the objective knows
        return TrainedPrompts(np.unique(_keys(chat, sources, reading, False)))
    return TrainedPrompts(is_complete=False)


def _keys(
    chat: ChatFormat, sources: Sequence[str], settings: ReadSettings, only_last: bool, limit: int | None = None
) -> NDArray[np.uint64]:
    reading = ReadSettings.take_from(settings.given()).replace(skip_bad_rows=True)
    reader = chat.reader(sources, reading)

    def fill(folder: Path) -> None:
        rows = itertools.islice(reader.read(chat.layouts.prompt_keys), limit)
        keys = ([last, bare] if only_last else [last, *earlier] for last, bare, *earlier in rows)
        np.save(folder / "keys.npy", np.fromiter(itertools.chain.from_iterable(keys), np.uint64))

    facts = [
        only_last,
        reader.fingerprint(),
        reading.plain(),
        limit,
        type(chat).__name__,
        chat.template,
        code_digests(),
    ]
    return np.load(cached_folder("prompts", facts, fill) / "keys.npy")
