"""Denoises one canvas of each answer, and predicts the clean text's next tokens, in one pass."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from lora_kit import Model
from lora_kit.layers import open_blocks
from lora_kit.objectives import Example, Mean, Objective, Scored, Step, token_losses
from lora_kit_diffusion_gemma.noise import random_tokens
from lora_kit_diffusion_gemma.options import CanvasOptions


class Draw(NamedTuple):
    """An example, with one canvas made noisy."""

    example: Example
    start: int
    canvas: NDArray[np.int64]
    is_conditioned: bool

    @property
    def scored(self) -> NDArray[np.int64]:
        """The canvas's positions that hold answer tokens."""
        return self.start + np.flatnonzero(self.example.answer[self.start : self.start + len(self.canvas)])


class CanvasLoss(Objective):
    """The mean cross-entropy over whole canvases, since the model cannot tell which tokens were replaced, plus the mean
    next-token cross-entropy over prompts and answers. Both means are over the whole step.
    """

    example_type = Example
    command = "train"

    def __init__(self, options: CanvasOptions) -> None:
        self.settings = options

    def options(self) -> dict[str, Any]:
        return self.settings.model_dump()

    def describe(self, model: Model) -> str:
        canvas = f"denoising random tokens on a canvas of {model.block_size}"
        return f"{canvas}, plus next-token prediction" if self.settings.next_token_weight else canvas

    def draw(self, model: Model, example: Example, rng: np.random.Generator) -> Draw:
        """Canvases count from the answer's start. Each token is replaced with probability t, which is uniform."""
        answer, size = np.flatnonzero(example.answer), model.block_size
        start = int(answer[0] + size * rng.choice(np.unique((answer - answer[0]) // size)))
        clean = example.ids[start : start + size]
        level = rng.random()
        replaced = example.answer[start : start + size] & (rng.random(len(clean)) < level)
        canvas = np.where(replaced, random_tokens(model, len(clean), rng), clean)
        return Draw(example, start, canvas, rng.random() < self.settings.self_conditioning)

    def run(self, model: Model, step: Step) -> Mapping[str, Mean]:
        seeded = [(example, step.rng(index)) for index, example in enumerate(step.examples)]
        draws = [self.draw(model, example, rng) for example, rng in seeded * step.draws]
        following = [
            _following(model, draw.example)[: None if self.settings.next_token_weight else 0] for draw in draws
        ]
        counts = list(map(len, following))
        row_weights = self.settings.next_token_weight / max(1, sum(counts)), 1 / sum(len(d.scored) for d in draws)
        items = [_scored(draw, own, row_weights) for draw, own in zip(draws, following, strict=True)]
        loss, canvases = Mean(), Mean()
        for group in step.passes([len(item) for item in items]):
            conditioned = [index for index in group if draws[index].is_conditioned]
            if self.settings.self_conditioning:  # even with none, since processes must run equally many passes
                for index, vectors in zip(conditioned, _predicted(model, [draws[n] for n in conditioned]), strict=True):
                    segment = dataclasses.replace(items[index].segment, vectors=vectors)
                    items[index] = dataclasses.replace(items[index], segment=segment)
            losses, weights = token_losses(model, [items[index] for index in group])  # [rows]
            step.backward(share := losses @ weights)
            loss = loss.plus(share * len(items), len(group))
            for index, own in zip(group, losses.split([len(items[n].targets) for n in group]), strict=True):
                canvases = canvases.plus(own[counts[index] :].sum(), len(own) - counts[index])
        return {"loss": loss, "cross_entropy": canvases}


def _following(model: Model, example: Example) -> NDArray[np.int64]:
    """The positions of the text's tokens but the first, up to and with the answer's end token.

    Those after it only fill the canvas, and those of an image cannot be predicted.
    """
    last_word = np.flatnonzero(~np.isin(example.ids, list(model.stop_ids))).max(initial=0)
    return 1 + np.flatnonzero(example.ids[1 : last_word + 2] < model.vocabulary_size)


def _scored(draw: Draw, following: NDArray[np.int64], weights: tuple[float, float]) -> Scored:
    """The next tokens at these positions, then the canvas, with a weight for each kind of row."""
    ids, scored = draw.example.ids, draw.scored
    clean, canvas = ids[: following.max(initial=draw.start)], {draw.start: draw.canvas}
    segment = open_blocks(clean, canvas, clean_rows=following - 1, open_rows=scored)
    return Scored(segment, ids[np.append(following, scored)], np.repeat(weights, [len(following), len(scored)]))


@torch.no_grad()
def _predicted(model: Model, draws: Sequence[Draw]) -> list[torch.Tensor]:
    """One pass: for each draw, the embeddings of what the model first makes of its canvas, [canvas, width]."""
    segments = [
        open_blocks(example.ids[:start], {start: canvas}, open_rows=start + np.arange(len(canvas)))
        for example, start, canvas, _ in draws
    ]
    states = model.states(segments).split([len(draw.canvas) for draw in draws])
    return [model.soft_embeddings(model.head(own).softmax(-1)) for own in states]
