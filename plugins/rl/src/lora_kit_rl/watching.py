"""What a run keeps an eye on: its rewards' figures, sample answers, and any collapse."""

import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lora_kit import Prompt
from lora_kit.commands import log
from lora_kit.objectives import Mean
from lora_kit.scores import Scores
from lora_kit_rl.rollouts import Rollout

_KEPT_SAMPLES = 1000
_WINDOW = 5  # batches of rollouts
# Of a fall that counts. Rollouts are compared far more often, and each time on other prompts.
_STANDARD_ERRORS = {"reward of the rollouts": 4, "held-out reward": 2}
_IDLE_BATCHES = 10


def _mean(values: Sequence[float] | NDArray[Any]) -> Mean:
    known = [float(value) for value in values if not math.isnan(value)]
    return Mean(sum(known), len(known))


def figures(scores: Scores, rollouts: Sequence[Rollout], group_size: int) -> dict[str, Mean]:
    """Under TRL's names. Spreads are within groups, since only those teach anything."""

    def spreads(values: NDArray[np.float64]) -> list[float]:
        groups = (group[~np.isnan(group)] for group in values.reshape(-1, group_size))
        return [float(known.std(ddof=1)) if len(set(known.tolist())) > 1 else 0.0 for known in groups]

    found: dict[str, Any] = {**scores.metrics, "reward": scores.total}
    found |= {f"rewards/{name}/mean": values for name, values in scores.parts.items()}
    if group_size > 1:
        found |= {f"rewards/{name}/std": spreads(values) for name, values in scores.parts.items()}
        found |= {"reward_std": (own := spreads(scores.total)), "frac_reward_zero_std": [not each for each in own]}
    found |= {
        "completions/mean_length": [len(each.ids) for each in rollouts],
        "completions/clipped_ratio": [each.is_cut_off for each in rollouts],
        "completions/mean_passes": [each.passes for each in rollouts],
    }
    # Where every reward was None, there is no mean.
    return {name: mean for name, values in found.items() if (mean := _mean(values)).count}


class Watch:
    """Its attributes are plain values, which checkpoints keep."""

    def __init__(self) -> None:
        self.samples: list[str] = []
        self.recent: list[list[float]] = []  # the last batches' groups' mean rewards
        self.peaks: dict[str, tuple[float, float]] = {}  # the best mean so far and its variance, by kind of reward
        self.fallen: list[str] = []  # the kinds whose collapse has been announced
        self.held_out: list[float] = []  # of the evaluation under way
        self.idle_batches = 0

    def see_rollouts(
        self, step: int, rows: Sequence[Prompt], rollouts: Sequence[Rollout], scores: Scores, group_size: int
    ) -> None:
        if np.isnan(scores.total).all():
            log.warning(f"In step {step:,}, every reward is None for every answer, so it teaches nothing.")
        groups = np.ma.masked_invalid(scores.total.reshape(-1, group_size))
        widest = int(groups.ptp(1).filled(0).argmax())
        for index in sorted(
            {widest * group_size + int(at) for at in (groups[widest].argmax(), groups[widest].argmin())}
        ):
            self.samples.append(_sample(step, rows[index], rollouts[index], scores, index))
        del self.samples[:-_KEPT_SAMPLES]
        self.recent = [*self.recent, groups.mean(1).compressed().tolist()][-_WINDOW:]
        if len(self.recent) == _WINDOW:
            self._compare("reward of the rollouts", [mean for batch in self.recent for mean in batch])
        self.idle_batches = 0 if groups.ptp(1).filled(0).any() else self.idle_batches + 1
        if self.idle_batches == _IDLE_BATCHES:
            log.warning(
                f"For {_IDLE_BATCHES} batches, every answer has had the same reward as the rest of its group, so "
                "nothing was learned. Unless the task is solved, give partial credit, or `train` on it first."
            )

    def see_held_out(self, scores: Scores) -> None:
        self.held_out += scores.total[~np.isnan(scores.total)].tolist()

    def end_evaluation(self) -> None:
        rewards, self.held_out = self.held_out, []
        self._compare("held-out reward", rewards)

    def _compare(self, kind: str, rewards: list[float]) -> None:
        """Announce a fall from the peak that chance does not explain, once until the reward recovers."""
        if len(rewards) < 2:
            return
        mean, variance = float(np.mean(rewards)), float(np.var(rewards, ddof=1) / len(rewards))
        peak, peak_variance = self.peaks.get(kind, (-math.inf, 0.0))
        if mean >= peak:
            self.peaks[kind], self.fallen = (mean, variance), [other for other in self.fallen if other != kind]
        elif peak - mean > _STANDARD_ERRORS[kind] * math.sqrt(variance + peak_variance) and kind not in self.fallen:
            self.fallen.append(kind)
            log.warning(
                f"The {kind} has collapsed from {peak:.3g} to {mean:.3g}. With --eval-data, best/ keeps the best "
                "adapter after the start. Start again with a lower --lr, a larger --batch-size or a --beta."
            )


def _sample(step: int, row: Prompt, rollout: Rollout, scores: Scores, index: int) -> str:
    def value(values: NDArray[np.float64]) -> float | None:
        return None if np.isnan(values[index]) else float(values[index])

    line = {"step": step, "row": row.where, "prompt": row.messages[-1]["content"], "completion": rollout.text}
    rewards = {"reward": value(scores.total), "rewards": {name: value(own) for name, own in scores.parts.items()}}
    extras = {
        name: own[index] for name, own in scores.extras.items() if index < len(own) and name not in line | rewards
    }
    return json.dumps(line | rewards | extras, ensure_ascii=False, default=str) + "\n"
