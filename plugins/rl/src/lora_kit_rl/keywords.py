"""The options of each function, for editors and type checkers. `make docs` writes this file."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch

from lora_kit.keywords import DataOptions, DecodeOptions, LoadOptions, LoopOptions, PlanOptions


class DistillOptions(LoopOptions, DecodeOptions, LoadOptions, PlanOptions, DataOptions, total=False):
    backbone: str | None
    """Backbone to use in place of the detected one."""
    adapter: str | None
    """Adapter folder or Hub id to load on the model."""
    dtype: str | torch.dtype | None
    """bf16, fp16, fp32, or auto for one that is fast on the device. Default: auto."""
    device: str | int | torch.device | None
    """cuda, cuda:1, mps, cpu, or auto. Default: auto."""
    quantize: Literal["nf4"] | None
    """Hold the base's projections in 4 bits. One of: nf4."""
    device_map: str | Mapping[str, str | int] | None
    """Spread the layers over devices: auto, or a list such as cuda:0,cuda:1."""
    generation_steps: int | None
    """Diffusion: denoising passes per answer."""
    generation_seed: int | None
    """Seed of the sampling. Default: --seed."""
    generation_batch_size: int | None
    """Most answers at once. Default: 16."""
    generation_token_budget: int | None
    """Most tokens in one pass while generating. Default: 4096."""
    system: str | None
    """System prompt, for conversations that have none."""
    reward_weights: str | float | Sequence[float] | None
    """A weight for each --reward, such as 1,0.2. Default: 1 each."""
    entropy_weight: float | None
    """Weight of the entropy of tokens that are right. Default: 2.0."""
    max_entropy: float | None
    """The --entropy-threshold that the trained adapter decodes with. Default: 0.5."""
    min_reward: float | None
    """An answer whose --reward is lower is wrong. Default: 1.0."""
    keep_wrong: bool | None
    """Also learn the answers that the rows show to be wrong."""
    config: Any | None
    """Any of these options: a TOML or YAML file, a dict, or a `TrainingArguments`. Keywords win."""
    peft_config: Any | None
    """The adapter's options, as a `LoraConfig` or its dict."""


class GRPOOptions(LoopOptions, DecodeOptions, LoadOptions, PlanOptions, DataOptions, total=False):
    backbone: str | None
    """Backbone to use in place of the detected one."""
    adapter: str | None
    """Adapter folder or Hub id to load on the model."""
    dtype: str | torch.dtype | None
    """bf16, fp16, fp32, or auto for one that is fast on the device. Default: auto."""
    device: str | int | torch.device | None
    """cuda, cuda:1, mps, cpu, or auto. Default: auto."""
    quantize: Literal["nf4"] | None
    """Hold the base's projections in 4 bits. One of: nf4."""
    device_map: str | Mapping[str, str | int] | None
    """Spread the layers over devices: auto, or a list such as cuda:0,cuda:1."""
    system: str | None
    """System prompt, for conversations that have none."""
    reward_weights: str | float | Sequence[float] | None
    """A weight for each --reward, such as 1,0.2. Default: 1 each."""
    group_size: int | None
    """Answers for each prompt. Default: 8."""
    estimator: Literal["espo", "replay", "diffu-grpo"] | None
    """Diffusion: what stands for an answer's likelihood. Default: espo. One of: espo, replay, diffu-grpo."""
    draws: int | None
    """espo: masks for each answer, each with its complement. Default: 2."""
    stage_passes: int | None
    """replay: decoding passes that are replayed as one. Default: 1."""
    updates: int | None
    """Optimiser steps on each batch of rollouts. Default: 1."""
    epsilon: float | None
    """Clip the policy's ratio to 1 ± this. Default: 0.2, or 0.5 for diffu-grpo."""
    beta: float | None
    """Weight of the KL term to the policy as it starts. Default: 0.0."""
    scale_rewards: bool | None
    """Divide advantages by their group's standard deviation."""
    generation_steps: int | None
    """Diffusion: denoising passes per answer."""
    generation_seed: int | None
    """Seed of the sampling. Default: --seed."""
    generation_batch_size: int | None
    """Most rollouts at once. Default: 128."""
    generation_token_budget: int | None
    """Most tokens in one pass while generating. Default: 4096."""
    config: Any | None
    """Any of these options: a TOML or YAML file, a dict, or a `TrainingArguments`. Keywords win."""
    peft_config: Any | None
    """The adapter's options, as a `LoraConfig` or its dict."""
