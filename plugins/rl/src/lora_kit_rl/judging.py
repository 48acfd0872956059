"""Which of the model's answers `distill` learns, and how good they are before and after."""

import operator
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from lora_kit import Answer, LoraKitError, Model, Prompt
from lora_kit.commands import log
from lora_kit.scores import Matcher, Rewards, RewardSource
from lora_kit_rl.settings import DistillSettings

_CHANCE_MATCHES = 0.05


class Judge:
    """It goes by the reward if there is one, and else by the rows' answers."""

    def __init__(self, settings: DistillSettings, reward: RewardSource | Sequence[RewardSource] | None) -> None:
        self._settings, self._matcher = settings, Matcher(settings.extract)
        self.rewards = Rewards(reward, settings.reward_weights) if reward else None
        if not reward and (settings.reward_weights or settings.min_reward != 1):
            raise LoraKitError("--reward-weights and --min-reward need a reward. Give --reward, or leave them out.")

    def check(self, model: Model, prompt: Prompt) -> None:
        if self.rewards:
            self.rewards.check(model, prompt)
        if prompt.references:
            self._matcher.references(model, prompt)

    def keeps(
        self, model: Model, prompts: Sequence[Prompt], answers: Sequence[Answer], is_training: bool
    ) -> list[bool]:
        """An answer that nothing shows to be wrong is kept."""
        if self._settings.keep_wrong:
            return [True] * len(prompts)
        scores = (
            self.rewards.score(model, prompts, answers).total
            if self.rewards
            else self._matches(model, prompts, answers)
        )
        is_wrong = scores < self._settings.min_reward
        if is_wrong.all() and self.rewards and is_training:
            raise LoraKitError(
                f"No answer's reward reaches --min-reward {self._settings.min_reward:g}: the highest is "
                f"{scores.max():g}. Lower it, or improve the adapter first."
            )
        fewest = 0 if self._settings.extract else _CHANCE_MATCHES
        if not self.rewards and np.mean(~is_wrong) <= fewest:  # as with free text, which a right answer seldom repeats
            if is_training:
                log.warning(
                    f"Only {np.sum(~is_wrong):,} of {len(prompts):,} answers match, so the rows cannot tell right from "
                    "wrong, and all are learnt. Give --extract or --reward to leave out the wrong ones."
                )
            return [True] * len(prompts)
        if is_training and is_wrong.any():
            log.warning(
                f"Left out {is_wrong.sum():,} of {len(prompts):,} answers, which are wrong. --keep-wrong keeps them."
            )
        return (~is_wrong).tolist()

    def measure(
        self, model: Model, prompts: Sequence[Prompt], answers: Sequence[Answer], first: Sequence[Answer]
    ) -> dict[str, float]:
        scores = {"passes": np.array([answer.passes for answer in answers])}
        scores["exact_match"] = self._matches(model, prompts, answers)
        if self.rewards:
            scores["reward"] = self.rewards.score(model, prompts, answers).total
        ours, theirs = (
            [self._matcher.read(model, prompt, answer) for prompt, answer in zip(prompts, own, strict=True)]
            for own in (answers, first)
        )
        scores["agreement"] = np.array(list(map(operator.eq, ours, theirs)))
        return {name: float(np.nanmean(values)) for name, values in scores.items() if not np.isnan(values).all()}

    def _matches(self, model: Model, prompts: Sequence[Prompt], answers: Sequence[Answer]) -> NDArray[np.float64]:
        """[answers], with NaN for a row that has none to compare with."""
        pairs = zip(prompts, answers, strict=True)
        return np.array(
            [self._matcher.is_right(model, row, each) if row.references else np.nan for row, each in pairs], float
        )
