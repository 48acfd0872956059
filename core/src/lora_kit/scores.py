"""How an answer is read and scored, for `eval`, `--best`, rewards and `distill` alike."""

from lora_kit.builtin.scores.matching import Completion, Matcher
from lora_kit.builtin.scores.reward_sources import RewardSource
from lora_kit.builtin.scores.rewards import Rewards, Scores

__all__ = ["Completion", "Matcher", "Rewards", "RewardSource", "Scores"]
