"""Which of a block's masks a pass fills."""

import math

import numpy as np
from numpy.typing import NDArray

from lora_kit.decoding.sampler import Choice
from lora_kit.settings import DecodeSettings


def masks_to_fill(choice: Choice, settings: DecodeSettings, quota: int, rng: np.random.Generator) -> NDArray[np.bool_]:
    """[masks]: those that any rule accepts, and then others in `settings.order` until there are `quota`."""
    chosen = choice.probability > (settings.threshold or math.inf)
    if settings.entropy_threshold is not None:
        chosen |= choice.entropy <= settings.entropy_threshold
    if settings.factor:  # Wu et al., arXiv 2505.22618, algorithm 1
        ranked = np.argsort(-choice.probability, kind="stable")
        passing = np.flatnonzero((np.arange(len(ranked)) + 2) * (1 - choice.probability[ranked]) < settings.factor)
        chosen[ranked[: passing.max(initial=-1) + 1]] = True
    if (short := quota - int(chosen.sum())) > 0:
        rank = -choice.confidence if settings.order == "confidence" else np.arange(len(chosen))
        rank = rng.permutation(rank) if settings.order == "random" else rank
        chosen[np.argsort(np.where(chosen, np.inf, rank), kind="stable")[:short]] = True
    return chosen
