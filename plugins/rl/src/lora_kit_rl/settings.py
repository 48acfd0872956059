"""The options of `grpo` and `distill`."""

from typing import Any, Literal

from pydantic import Field

from lora_kit.commands import GenerationSettings, Numbers, Settings, TrainSettings


class PromptSettings(Settings):
    system: str | None = Field(default=None, description="System prompt, for conversations that have none.")
    reward_weights: Numbers | None = Field(
        default=None, description="A weight for each --reward, such as 1,0.2. Default: 1 each."
    )


class GRPOSettings(PromptSettings):
    """The groups and the policy's loss."""

    group_size: int = Field(default=8, ge=2, le=2**16, description="Answers for each prompt.")
    estimator: Literal["espo", "replay", "diffu-grpo"] | None = Field(
        default=None, description="Diffusion: what stands for an answer's likelihood. Default: espo."
    )
    draws: int = Field(default=2, ge=1, le=2**10, description="espo: masks for each answer, each with its complement.")
    stage_passes: int = Field(default=1, ge=1, description="replay: decoding passes that are replayed as one.")
    updates: int = Field(default=1, ge=1, le=2**16, description="Optimiser steps on each batch of rollouts.")
    epsilon: float | None = Field(
        default=None, ge=0, description="Clip the policy's ratio to 1 ± this. Default: 0.2, or 0.5 for diffu-grpo."
    )
    beta: float = Field(default=0.0, ge=0, description="Weight of the KL term to the policy as it starts.")
    scale_rewards: bool = Field(default=False, description="Divide advantages by their group's standard deviation.")


class RolloutSettings(GenerationSettings):
    """How `grpo` samples its answers."""

    temperature: float = Field(default=1.0, gt=0, description="Sampling temperature of the rollouts.")
    batch_size: int = Field(default=128, ge=1, alias="generation_batch_size", description="Most rollouts at once.")


class GRPOTraining(TrainSettings):
    """A policy gradient is far noisier than a supervised one, so its steps are smaller."""

    batch_size: int = Field(default=8, ge=1, le=2**20, description="Prompts per optimiser step, over all processes.")
    lr: float = Field(default=2e-5, gt=0, description="Peak learning rate.")


class DistillSettings(PromptSettings):
    """The certainty-forcing loss, the rule that goes with it, and how the result is measured."""

    entropy_weight: float = Field(default=2.0, ge=0, description="Weight of the entropy of tokens that are right.")
    max_entropy: float = Field(
        default=0.5, ge=0, description="The --entropy-threshold that the trained adapter decodes with."
    )
    extract: str | None = Field(default=None, description="The part of an answer to compare, as in `eval`.")
    min_reward: float = Field(default=1.0, description="An answer whose --reward is lower is wrong.")
    keep_wrong: bool = Field(default=False, description="Also learn the answers that the rows show to be wrong.")


class DistillTraining(TrainSettings):
    lr: float = Field(default=2e-5, gt=0, description="Peak learning rate.")


def take_with_defaults(group: type[Settings], core: type[Settings], options: dict[str, Any]) -> dict[str, Any]:
    """Take the options of a subclass of one of core's groups, and add the defaults that it changes."""
    usual = core.options()
    own = {name: field.default for name, field in group.options().items() if field.default != usual[name].default}
    return own | group.take_from(options).given()
