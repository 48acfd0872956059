"""The options of each function, for editors and type checkers. `make docs` writes this file."""

from collections.abc import Mapping
from typing import Any, Literal

import torch

from lora_kit.keywords import DataOptions, DecodeOptions, LoadOptions, LoopOptions, PlanOptions


class DrafterOptions(LoopOptions, DecodeOptions, LoadOptions, PlanOptions, DataOptions, total=False):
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
    own_answers: bool | None
    """Learn on the rows' answers, and not on the model's."""
    system: str | None
    """System prompt, for conversations that have none."""
    draft_block: int | None
    """How many tokens it learns to draft at once. Default: 4."""
    noise_draws: int | None
    """Noisy copies of each answer, beside one clean copy. Default: 2."""
    generation_steps: int | None
    """Diffusion: denoising passes per answer."""
    generation_seed: int | None
    """Seed of the sampling. Default: --seed."""
    generation_batch_size: int | None
    """Most answers at once. Default: 64."""
    generation_token_budget: int | None
    """Most tokens in one pass while generating. Default: 4096."""
    config: Any | None
    """Any of these options: a TOML or YAML file, a dict, or a `TrainingArguments`. Keywords win."""
    peft_config: Any | None
    """The adapter's options, as a `LoraConfig` or its dict."""
