"""Certainty forcing (arXiv 2509.26488): be sure, early, of the tokens that are already predicted rightly."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lora_kit import Model
from lora_kit.commands import DecodeSettings
from lora_kit.objectives import Example, Mean, Objective, Scored, Step, masked
from lora_kit_rl.likelihoods import from_logits, to_device_of
from lora_kit_rl.prompts import block_origin, on_canvas

_TEMPERATURE = 0.5


class CertaintyForcing(Objective):
    """For a mask in one block and for its complement: the masked tokens' mean cross-entropy, plus `entropy_weight`
    times the mean entropy, at temperature 0.5, of those whose most probable token is right.
    """

    example_type = Example

    def __init__(self, entropy_weight: float, teacher: DecodeSettings, rule: Mapping[str, Any]) -> None:
        self._entropy_weight, self._teacher, self._rule = entropy_weight, teacher, dict(rule)

    def options(self) -> dict[str, Any]:
        return {"entropy_weight": self._entropy_weight}

    def describe(self, model: Model) -> str:
        return "certainty forcing"

    def decoding(self, examples: Sequence[Any]) -> dict[str, Any]:
        return self._rule

    def lengths(self, example: Example) -> Sequence[int]:
        return [int(example.answer.argmax()) + self._teacher.max_new_tokens] * 2

    def draw(self, model: Model, answer: Example, rng: np.random.Generator) -> list[Scored]:
        """One of the blocks that decoding reaches is half masked. Those before it are clean, and those after masked."""
        example, start = on_canvas(model, answer, self._teacher.max_new_tokens), int(answer.answer.argmax())
        origin, size = block_origin(model, start), model.block_size
        if model.pattern == "full":
            origin, size = start, self._teacher.block_length or self._teacher.max_new_tokens
        blocks = (np.arange(len(example)) - origin) // size
        chosen = rng.integers(blocks[start], blocks[len(answer) - 1] + 1)
        inside, half = example.answer & (blocks == chosen), rng.random(len(example)) < 0.5
        return [
            masked(model, example, mask, 1.0, np.where(mask | (blocks > chosen), model.mask_id or 0, example.ids))
            for mask in (inside & half, inside & ~half)
        ]

    def run(self, model: Model, step: Step) -> Mapping[str, Mean]:
        items = [item for index, each in enumerate(step.examples) for item in self.draw(model, each, step.rng(index))]
        metrics = dict.fromkeys(("loss", "cross_entropy", "entropy"), Mean())
        for group in step.passes([len(item) for item in items]):
            values = from_logits(model, [items[index] for index in group], _per_token)  # [rows, 3]
            counts = [len(items[index].targets) for index in group]
            sums = torch.stack([own.sum(0) for own in values.split(counts)]) if group else values  # [items, 3]
            cross_entropy = sums[:, 0] / to_device_of(sums, np.maximum(counts, 1))
            entropy = sums[:, 1] / sums[:, 2].clamp(min=1)
            loss = (cross_entropy + self._entropy_weight * entropy).sum()
            step.backward(loss / len(step.examples))
            metrics["loss"] = metrics["loss"].plus(loss, len(group) / 2)
            metrics["cross_entropy"] = metrics["cross_entropy"].plus(cross_entropy.sum(), len(group))
            metrics["entropy"] = metrics["entropy"].plus(entropy.sum(), len(group))
        return metrics


def _per_token(logits: Tensor, targets: Tensor) -> Tensor:
    """[rows, vocabulary] -> [rows, 3]: the cross-entropy, the entropy if the token is right, and whether it is."""
    is_right, sharpened = (logits.argmax(-1) == targets).float(), (logits / _TEMPERATURE).log_softmax(-1)
    entropy = -(sharpened.exp() * sharpened).sum(-1)
    return torch.stack([F.cross_entropy(logits, targets, reduction="none"), entropy * is_right, is_right], 1)
