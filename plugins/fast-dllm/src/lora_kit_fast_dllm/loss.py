"""How Fast-dLLM v2's loss differs from block diffusion's, besides the backbone's defaults."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from lora_kit import Model
from lora_kit.commands import NoiseSettings
from lora_kit.objectives import Example, Scored, Step, Supervised, masked


class NoiseByBlock(Supervised):
    """Each block has a noise level of its own, and its first token is predicted from the noisy block before it."""

    def __init__(self, settings: NoiseSettings) -> None:
        super().__init__(settings)
        self._usual = Supervised(settings)

    def describe(self, model: Model) -> str:
        return self._usual.describe(model) + ", each with its own noise level" * (model.pattern != "full")

    def describe_metrics(self, model: Model) -> str:
        return self._usual.describe_metrics(model)

    def noise_quantile(self, step: Step, index: int) -> Any:
        if step.model.pattern == "full":
            return super().noise_quantile(step, index)
        blocks = np.arange(len(step.examples[index])) // step.model.block_size  # [length]
        (rng,) = step.rng(index).spawn(1)  # the mask is drawn from the first stream
        return rng.random(blocks[-1] + 1)[blocks]

    def noised(self, model: Model, example: Example, mask: NDArray[np.bool_], level: Any) -> Scored:
        return masked(model, example, mask, super().noised(model, example, mask, level).weights, reads_noisy=True)
