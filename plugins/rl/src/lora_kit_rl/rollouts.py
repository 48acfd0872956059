"""Samples a group of answers for each prompt, and notes the pass that revealed each token."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lora_kit import Engine, Model, Prompt
from lora_kit.commands import DecodeSettings
from lora_kit.decoding import Generation
from lora_kit.objectives import Step
from lora_kit.processes import gather


class Rollout(NamedTuple):
    text: str
    ids: list[int]
    """Up to and with the first end token."""
    passes: int
    is_cut_off: bool
    canvas: list[int]
    """If the trajectory is kept: all that follows the prompt when decoding ends, masks included."""
    revealed: list[int]
    """For each of those, how many passes ended with it still a mask."""


def roll_out(
    model: Model, step: Step, settings: DecodeSettings, group_size: int, keep_trajectory: bool = False
) -> list[Rollout]:
    """Each prompt's answers in a row. The processes share the work, and each gets them all."""
    prompts: Sequence[Prompt] = step.examples
    own = sorted(index for group in step.passes([len(prompt.ids) for prompt in prompts]) for index in group)
    if model.settings.parallel == "fsdp":  # answers take different numbers of passes, which such processes cannot
        own = list(range(len(prompts)))
    engine = Engine(model, token_budget=settings.token_budget, batch_size=settings.batch_size)
    made = {
        index * group_size + sample: engine.add(prompts[index].ids, settings, stream=(step.first_place + index, sample))
        for index in own
        for sample in range(group_size)
    }
    revealed = {each: np.zeros_like(_canvas(each)) for each in made.values() if keep_trajectory}
    for generation, *_ in engine.run():
        if generation.error:
            raise generation.error
        if keep_trajectory:
            revealed[generation] += _canvas(generation) == model.mask_id
    rollouts = {
        place: Rollout(
            each.text,
            each.ids,
            each.passes,
            each.finish_reason == "length",
            _canvas(each).tolist() if keep_trajectory else [],
            revealed[each].tolist() if keep_trajectory else [],
        )
        for place, each in made.items()
    }
    every = {place: rollout for share in gather(rollouts) for place, rollout in share.items()}
    return [every[place] for place in range(len(every))]


def _canvas(generation: Generation) -> np.ndarray:
    """Of a `CanvasDecoder`. Its last block can reach beyond the longest answer."""
    decoder = generation.decoder
    return decoder.ids[len(decoder.request.prompt) :]  # type: ignore[attr-defined]
