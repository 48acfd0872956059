"""Direct preference optimisation (arXiv 2305.18290), on the bound with shared masks for diffusion
(arXiv 2505.19223).
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lora_kit.builtin.preference.settings import PreferenceSettings
from lora_kit.commands import DataSettings
from lora_kit.model import Model
from lora_kit.objectives import Example, Mean, Objective, Scored, Step, likelihood_draw, read_pairs, token_losses


def preference_loss(
    policy: Tensor, reference: Tensor, lengths: Tensor, settings: PreferenceSettings
) -> dict[str, Tensor]:
    """Log-likelihoods and answer lengths, each [pairs, 2], chosen first -> the loss and metrics, each [pairs]."""
    rewards = settings.beta * (policy - reference) / (lengths if settings.length_normalize else 1)
    margin = rewards[:, 0] - rewards[:, 1]
    return {
        "loss": -F.logsigmoid(margin) - settings.sft_weight * policy[:, 0] / lengths[:, 0],
        "margin": margin,
        "accuracy": (margin > 0).float(),
        "chosen_reward": rewards[:, 0],
        "rejected_reward": rewards[:, 1],
    }


class Preference(Objective):
    """Scores every pass without gradients, then replays the policy's with them: memory is that of one pass."""

    example_type = tuple

    def __init__(self, settings: PreferenceSettings) -> None:
        self.settings, self.adapter_name = settings, settings.policy_name
        self._evens_tails = True

    def read(self, model: Model, sources: Sequence[str], settings: DataSettings) -> Sequence[Any]:
        return read_pairs(model, sources, settings)

    def lengths(self, example: tuple[Example, Example]) -> Sequence[int]:
        return [len(side) for side in example]

    def options(self) -> dict[str, Any]:
        return self.settings.plain()

    def describe(self, model: Model) -> str:
        return f"DPO on {'the likelihood bound' if model.backbone.is_diffusion else 'the likelihood'}"

    def state_dict(self) -> dict[str, Tensor]:
        return {"evens_tails": torch.tensor(self._evens_tails)}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """A run that lora-kit 0.1.0 began keeps the loss that it had."""
        self._evens_tails = bool(state.get("evens_tails", False))

    def run(self, model: Model, step: Step) -> Mapping[str, Mean]:
        pairs, draws = len(step.examples), self.settings.draws if model.backbone.is_diffusion else 1
        items: list[Scored] = []
        examples = [_with_equal_tails(model, pair) if self._evens_tails else pair for pair in step.examples]
        for index, pair in enumerate(examples):
            # Both answers get the same random numbers, so that much of the noise cancels in their margin.
            seeds = step.rng(index).integers(2**63, size=draws)
            items += [likelihood_draw(model, side, np.random.default_rng(seed)) for side in pair for seed in seeds]
        passes = step.passes([len(item) for item in items])

        def score() -> Tensor:
            scores = torch.zeros(len(items), dtype=torch.float64)
            for group in passes:
                scores[group] = _log_likelihoods(model, [items[index] for index in group]).cpu().double()
            return step.total(scores).view(pairs, 2, draws).mean(-1)

        with torch.no_grad():
            with model.using_adapter(self.settings.reference_name, dropout=False):
                reference = score()
            with step.replayable():
                policy = score()
        lengths = torch.tensor([[side.answer.sum() for side in pair] for pair in examples])
        metrics = preference_loss(policy.requires_grad_(step.training), reference, lengths, self.settings)
        if step.training:
            gradients = (
                torch.autograd.grad(metrics["loss"].mean(), policy)[0].flatten().repeat_interleave(draws) / draws
            )
            for group in passes:
                scores = _log_likelihoods(model, [items[index] for index in group])
                step.backward(scores @ gradients[group].to(scores))
        return {name: Mean().plus(values.sum(), pairs) for name, values in metrics.items()}


def _with_equal_tails(model: Model, pair: Sequence[Example]) -> Sequence[Example]:
    """Both sides with as many end tokens as the one with fewer, so that answers of one length get the same masks."""
    if not model.backbone.is_diffusion or model.pattern != "full":  # a block's tail fills the block
        return pair
    is_end = [side.answer & np.isin(side.ids, list(model.stop_ids)) for side in pair]
    tails = [int(np.cumprod(each[::-1]).sum()) for each in is_end]
    kept = max(1, min(tails))  # a side that was cut off has none
    return [side.cut(len(side) - max(0, tail - kept)) for side, tail in zip(pair, tails, strict=True)]


def _log_likelihoods(model: Model, items: list[Scored]) -> Tensor:
    """[items]"""
    losses, weights = token_losses(model, items)
    weighted = -losses * weights
    return (
        torch.stack([part.sum() for part in weighted.split([len(item.targets) for item in items])])
        if items
        else weighted
    )
