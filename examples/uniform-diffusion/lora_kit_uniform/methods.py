"""The objective and the decoder."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from lora_kit import Model
from lora_kit.decoding import Choice, Decoder, DecodingModel, Request
from lora_kit.layers import Segment
from lora_kit.objectives import Example, Mean, Objective, Scored, Step, token_losses
from lora_kit_uniform.options import NoiseOptions, RefineOptions


def random_tokens(model: DecodingModel, count: int, rng: np.random.Generator) -> NDArray[np.int64]:
    return rng.choice(np.flatnonzero(model.allowed_tokens.numpy()), count)


class UniformDiffusion(Objective):
    """The mean cross-entropy of every answer token, since the model cannot tell which ones were replaced.

    That is no bound on the likelihood, so it has no `likelihood`, and `dpo` says so.
    """

    example_type = Example

    def __init__(self, options: NoiseOptions) -> None:
        self.least_noise = options.least_noise

    def corrupt(self, model: Model, example: Example, rng: np.random.Generator) -> Scored:
        replaced = example.answer & (rng.random(len(example)) < rng.uniform(self.least_noise, 1))
        noisy, rows = np.where(replaced, random_tokens(model, len(example), rng), example.ids), example.answer.nonzero()
        return Scored(model.segment(noisy, rows[0]), example.ids[rows], np.ones(len(rows[0])))

    def run(self, model: Model, step: Step) -> Mapping[str, Mean]:
        seeded = [(example, step.rng(index)) for index, example in enumerate(step.examples)]
        items = [self.corrupt(model, example, rng) for example, rng in seeded * step.draws]
        tokens, loss = sum(len(item.targets) for item in items), Mean()
        for indices in step.passes([len(item) for item in items]):
            losses, _ = token_losses(model, [items[index] for index in indices])  # [rows]
            step.backward(losses.sum() / tokens)
            loss = loss.plus(losses.sum(), len(losses))
        return {"loss": loss}


class Refine(Decoder):
    """Starts from random tokens. Each pass predicts all of them, and replaces the unsure ones with noise again."""

    supported_options = ("steps",)

    def __init__(self, model: DecodingModel, request: Request) -> None:
        super().__init__(model, request)
        assert isinstance(request.settings, RefineOptions)
        self.keep_above, self.passes_left = request.settings.keep_above, request.settings.steps or 8
        self.canvas = random_tokens(model, request.length, request.rng)

    def segments(self) -> list[Segment]:
        ids = np.concatenate([self.request.prompt, self.canvas])
        return [self.model.segment(ids, rows=np.arange(len(self.request.prompt), len(ids)))]

    def update(self, choice: Choice) -> None:
        tokens, sure, self.passes_left = choice.tokens, choice.probability >= self.keep_above, self.passes_left - 1
        self.canvas = np.where(sure, tokens, random_tokens(self.model, len(tokens), self.request.rng))
        if sure.all() or not self.passes_left:
            self.answer = tokens.tolist()
