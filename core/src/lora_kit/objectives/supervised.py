"""Instruction tuning: masked diffusion, or next-token prediction for backbones that are not diffusion models."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lora_kit.common import LoraKitError
from lora_kit.data.examples import Example
from lora_kit.model import Model
from lora_kit.objectives.base import Mean, Objective, Step
from lora_kit.objectives.scoring import Scored, masked, next_tokens, token_losses
from lora_kit.settings import NoiseSettings

_CONTEXT_DECAY = 0.3
_CONTEXT_REACH = 128  # a token further away would add less than 1e-20


def context_weights(mask: NDArray[np.bool_]) -> NDArray[np.float64]:
    """For each masked token, the sum over unmasked tokens at each distance d of 0.5 p (1 - p)^(d - 1)."""
    side = 0.5 * _CONTEXT_DECAY * (1 - _CONTEXT_DECAY) ** np.arange(_CONTEXT_REACH)
    return np.convolve(~mask, np.concatenate([side[::-1], [0], side]))[_CONTEXT_REACH:-_CONTEXT_REACH][mask]


class Supervised(Objective):
    """Loss = the sum of weighted cross-entropies / the answer tokens in the whole step (unweighted: the masked ones).

    Held-out loss is the negative log-likelihood per answer token or, for diffusion, the bound on it from `draws` draws.
    To change which tokens are masked, override `draw`; their weights, `noised`; the kind of noise, `training_input`.
    """

    example_type = Example
    command = "train"

    def __init__(self, noise: NoiseSettings | None = None, draws: int = 1) -> None:
        self._noise, self._draws = noise or NoiseSettings(), draws
        if not isinstance(self._noise, NoiseSettings):
            raise LoraKitError(f"The options of {type(self).__name__} must be NoiseSettings, or a subclass of it.")
        self._options = noise.model_dump() if noise else {}
        low, high = (0.3, 0.8) if self._noise.weighting == "none" else (0.001, 1.0)
        self._low, self._high = self._noise.min_noise or low, self._noise.max_noise or high
        if self._low > self._high:
            raise LoraKitError(
                f"The lowest noise, {self._low}, is above the highest, {self._high}. "
                "Set both --min-noise and --max-noise."
            )

    def options(self) -> dict[str, Any]:
        return self._options

    def describe(self, model: Model) -> str:
        if type(self) is not Supervised:  # which may have any noise
            return super().describe(model)
        if not model.backbone.is_diffusion:
            return "next-token prediction"
        return "masked diffusion" if model.pattern == "full" else f"block diffusion in blocks of {model.block_size}"

    def run(self, model: Model, step: Step) -> Mapping[str, Mean]:
        items, counts = self._score(model, step)
        loss, plain = Mean(), Mean()
        for group in step.passes([len(item) for item in items]):
            losses, weights = token_losses(model, [items[index] for index in group])
            total = losses @ weights
            step.backward(total / max(1, sum(counts)))
            loss = loss.plus(total, sum(counts[index] for index in group))
            plain = plain.plus(losses.sum(), len(losses))
        return {"loss": loss, "cross_entropy": plain}

    def _score(self, model: Model, step: Step) -> tuple[list[Scored], list[int]]:
        """What to score, and what each item adds to the loss's divisor."""
        answers = [int(example.answer.sum()) for example in step.examples]
        if step.training and model.backbone.is_diffusion:
            items = [self.training_input(model, step, index) for index in range(len(answers))]
            return items, [len(item.targets) for item in items] if self._noise.weighting == "none" else answers
        draws = max(self._draws, step.draws) if model.backbone.is_diffusion else 1
        seeded = [(example, step.rng(index)) for index, example in enumerate(step.examples)]
        return [self.likelihood(model, *pair) for pair in seeded * draws], answers * draws

    def training_input(self, model: Model, step: Step, index: int) -> Scored:
        """A training example with its noise. For another kind of noise, override this and `likelihood`."""
        return self.noised(model, step.examples[index], *self.draw(step, index))

    def likelihood(self, model: Model, example: Example, rng: np.random.Generator) -> Scored:
        """Of L answer tokens, mask exactly k, with k uniform in 1 to L, and weigh each by L / k (arXiv 2505.19223)."""
        if not model.backbone.is_diffusion:
            return next_tokens(model, example)
        answer = np.flatnonzero(example.answer)
        count = 1 + int(rng.random() * len(answer))
        mask = np.zeros(len(example), dtype=np.bool_)
        # Drawn so that equal generators mask two answers alike, even if their lengths differ.
        mask[answer[np.argsort(rng.random(len(answer)))[:count]]] = True
        return masked(model, example, mask, len(answer) / count)

    def draw(self, step: Step, index: int) -> tuple[NDArray[np.bool_], float]:
        """An example's mask and noise level. The step's levels are evenly spaced, from one random offset."""
        offset = np.random.default_rng([step.seed, 2, step.first_place]).random()
        level = self._high - (self._high - self._low) * ((offset + index / len(step.examples)) % 1)
        answer = step.examples[index].answer
        return answer & (step.rng(index).random(len(answer)) < level), level

    def noised(self, model: Model, example: Example, mask: NDArray[np.bool_], level: float) -> Scored:
        if self._noise.weighting == "context":
            return masked(model, example, mask, context_weights(mask))
        return masked(model, example, mask, 1 / level if self._noise.weighting == "inverse" else 1.0)
