"""The options of each function, for editors and type checkers. `make docs` writes this file."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

import torch

from lora_kit.settings import Selection

__all__ = [
    "CombineOptions",
    "DPOOptions",
    "DataOptions",
    "DecodeOptions",
    "EstimateOptions",
    "EvalOptions",
    "InitOptions",
    "LoadOptions",
    "LoopOptions",
    "MergeOptions",
    "PlanOptions",
    "PushOptions",
    "ReadOptions",
    "SourceOptions",
    "SpinOptions",
    "TrainOptions",
]


class PushOptions(TypedDict, total=False):
    public: bool | None
    """Let anyone see the repository."""
    base: str | None
    """The Hub id of an adapter's base, if it was trained on a local copy."""
    overwrite: bool | None
    """Replace the model that the repository holds."""
    dry_run: bool | None
    """List the files, and upload nothing."""


class ReadOptions(TypedDict, total=False):
    columns: str | Sequence[str] | None
    """Your column names, such as prompt=title,completion=answers.text[0]."""
    ignore_columns: str | Sequence[str] | None
    """Columns, and keys of messages, to read as if absent."""
    encoding: str | None
    """Text encoding of the files. Default: detected."""
    delimiter: str | None
    """Delimiter of CSV files. Default: detected."""
    skip_bad_rows: bool | None
    """Count and skip rows that are wrong, in place of stopping."""


class InitOptions(TypedDict, total=False):
    model_config: str | None
    """A whole config.json, or changes to the backbone's toy one."""
    tokenizer: str | None
    """Folder, Hub id or tokenizer.json. Default: one with a token for each byte."""
    mask_token: str | None
    """Token to use as the mask. Default: the backbone's."""
    dtype: str | torch.dtype | None
    """Precision of the stored weights. Default: bfloat16."""
    seed: int | None
    """Seed of the weights. Default: 0."""
    shard_megabytes: float | None
    """Size at which a new shard begins. Default: 4000."""


class CombineOptions(TypedDict, total=False):
    weights: str | float | Sequence[float] | None
    """A weight for each adapter, such as 1,-0.5. Default: their mean."""
    rank: int | None
    """Keep the closest update of this rank. Default: the ranks add up, exactly."""
    base: str | None
    """The base model. Default: that of the first adapter."""
    backbone: str | None
    """Backbone to use in place of the detected one."""
    mask_token: str | None
    """Token to use as the mask, for a checkpoint that has none."""
    allow_different_base: bool | None
    """Accept adapters of different bases of one shape."""
    overwrite: bool | None
    """Replace the combined adapter in the output folder."""


class DataOptions(ReadOptions, total=False):
    max_length: int | None
    """Most tokens in an example; never above the model's own limit. Default: 2048."""
    overlong: Literal["drop", "truncate", "split", "error"] | None
    """What to do with longer examples. split cuts plain text into pieces. One of: drop, truncate, split, error.
    Default: drop.
    """
    end_tail: int | None
    """Diffusion: most end tokens that are supervised after an answer. Default: 8."""


class PlanOptions(TypedDict, total=False):
    targets: str | Sequence[str] | None
    """Presets (all, attention, qv), roles (query, up, head, experts, ...) or module names. Default: all."""
    layers: str | int | Sequence[int] | None
    """Zero-based layers, such as 0-3,7. Default: every layer."""
    stack: Literal["encoder", "decoder"] | None
    """One half of an encoder-decoder. One of: encoder, decoder."""
    rank: int | None
    """LoRA rank. Rank 0 adds no adapter to these modules. Default: 16."""
    alpha: float | None
    """The update is scaled by alpha / rank. Default: twice the rank."""
    dropout: float | None
    """Dropout on the adapter's input. Default: 0.0."""
    adapter_dtype: str | torch.dtype | None
    """Precision of the adapter's weights while training. Default: float32."""
    tie: Literal["A", "B", "both"] | None
    """Share these factors across the selected layers. One of: A, B, both."""
    full: bool | None
    """Train every weight, with no LoRA. --lr is then 2e-05 by default."""
    select: Sequence[Mapping[str, Any] | Selection] | None
    """Per-layer selections (config file and Python only)."""
    rslora: bool | None
    """Scale by alpha / sqrt(rank)."""
    dora: bool | None
    """Learn each output's magnitude apart from its direction."""
    modules_to_save: str | Sequence[str] | None
    """Modules to train whole, by name or as embedding or head."""


class LoadOptions(TypedDict, total=False):
    no_adapter: bool | None
    """Leave off the adapter that MODEL's folder holds."""
    allow_different_base: bool | None
    """Accept an adapter trained on another base of this shape."""
    revision: str | None
    """Hub branch, tag or commit."""
    model_config: str | None
    """A config.json whose values add to the model's own, and overrule them."""
    tokenizer: str | None
    """Folder, Hub id or tokenizer.json to use in place of the model's own tokenizer."""
    mask_token: str | None
    """Token to use as the mask, for a checkpoint that has none."""
    add_tokens: str | Sequence[str] | None
    """Tokens to add to the vocabulary. A new adapter trains their rows, and keeps them."""
    block_size: int | None
    """Block size of a backbone that has blocks."""
    full_attention: bool | None
    """Let a backbone that has blocks see every token."""
    template: Literal["auto", "plain", "raw"] | None
    """auto: the tokenizer's chat template. plain: 'User:' and 'Assistant:'. raw: the text alone. One of: auto,
    plain, raw. Default: auto.
    """
    template_options: str | Mapping[str, Any] | None
    """Variables for the chat template, such as enable_thinking=false, or a JSON object."""
    processor_options: str | Mapping[str, Any] | None
    """Settings for the image processor, such as do_image_splitting=false."""
    parse_control_tokens: bool | None
    """Take control tokens that are typed in text as those tokens, not as text."""
    legacy_reading: bool | None
    """Read data as lora-kit 0.1.0 did, to resume a run that it began."""
    trust_remote_code: bool | None
    """Let transformers run code that comes with the checkpoint."""
    parallel: Literal["ddp", "fsdp", "tp"] | None
    """Under torchrun: a model for each process (the default), its weights sharded, or split. One of: ddp, fsdp,
    tp.
    """
    tp_size: int | None
    """With --parallel tp: processes that split one model. Default: all."""
    attention: Literal["auto", "flash3", "flash4", "flash2", "varlen", "sdpa"] | None
    """Attention kernel. auto takes the first of these that passes a trial call. One of: auto, flash3, flash4,
    flash2, varlen, sdpa. Default: auto.
    """
    kernels: Literal["auto", "plain"] | None
    """auto: fused kernels, CUDA graphs and packed weights, if they pass a trial. plain: none. One of: auto, plain.
    Default: auto.
    """
    compile: bool | None
    """Use torch.compile."""


class SourceOptions(TypedDict, total=False):
    backbone: str | None
    """Backbone to use in place of the detected one."""
    adapter: str | None
    """Adapter folder or Hub id to load on the model."""
    no_adapter: bool | None
    """Leave off the adapter that MODEL's folder holds."""
    allow_different_base: bool | None
    """Accept an adapter trained on another base of this shape."""
    revision: str | None
    """Hub branch, tag or commit."""
    model_config: str | None
    """A config.json whose values add to the model's own, and overrule them."""
    tokenizer: str | None
    """Folder, Hub id or tokenizer.json to use in place of the model's own tokenizer."""
    dtype: str | torch.dtype | None
    """bf16, fp16, fp32, or auto for one that is fast on the device. Default: auto."""
    device: str | int | torch.device | None
    """cuda, cuda:1, mps, cpu, or auto. Default: auto."""
    quantize: Literal["nf4"] | None
    """Hold the base's projections in 4 bits. One of: nf4."""
    mask_token: str | None
    """Token to use as the mask, for a checkpoint that has none."""
    add_tokens: str | Sequence[str] | None
    """Tokens to add to the vocabulary. A new adapter trains their rows, and keeps them."""
    block_size: int | None
    """Block size of a backbone that has blocks."""
    full_attention: bool | None
    """Let a backbone that has blocks see every token."""
    template: Literal["auto", "plain", "raw"] | None
    """auto: the tokenizer's chat template. plain: 'User:' and 'Assistant:'. raw: the text alone. One of: auto,
    plain, raw. Default: auto.
    """
    template_options: str | Mapping[str, Any] | None
    """Variables for the chat template, such as enable_thinking=false, or a JSON object."""
    processor_options: str | Mapping[str, Any] | None
    """Settings for the image processor, such as do_image_splitting=false."""
    parse_control_tokens: bool | None
    """Take control tokens that are typed in text as those tokens, not as text."""
    legacy_reading: bool | None
    """Read data as lora-kit 0.1.0 did, to resume a run that it began."""
    trust_remote_code: bool | None
    """Let transformers run code that comes with the checkpoint."""


class DecodeOptions(TypedDict, total=False):
    decoder: str | type | None
    """A decoder that a plugin offers or, in Python, its class. Default: the backbone's."""
    max_new_tokens: int | None
    """Most tokens to generate. Default: the adapter's or the backbone's, else 256."""
    grow_by: int | None
    """Full attention: start with a canvas this long, and add as much again until the answer ends."""
    steps: int | None
    """Diffusion: denoising passes, with at least one for each block. Default: as few as --threshold allows. A
    backbone with blocks may take passes for all of its last one, even beyond --max-new-tokens.
    """
    block_length: int | None
    """Full attention: fill the canvas in blocks of this length. Default: the backbone's."""
    confidence: Literal["probability", "margin", "entropy"] | None
    """Diffusion: how sure a mask's token is, for --order confidence. One of: probability, margin, entropy.
    Default: probability.
    """
    threshold: float | None
    """Diffusion: also fill every mask whose token is more probable than this. Default, unless another rule is
    given: the backbone's.
    """
    factor: float | None
    """Diffusion: also fill the n most probable masks, for the largest n with (n + 1)(1 - p) below this. Usually 1."""
    entropy_threshold: float | None
    """Diffusion: also fill every mask whose entropy is at most this many nats."""
    order: Literal["confidence", "random", "left-to-right"] | None
    """Diffusion: the order in which a block's masks are filled. One of: confidence, random, left-to-right.
    Default: confidence.
    """
    guidance: float | None
    """Diffusion: weight of classifier-free guidance, which doubles the work. Default: 0.0."""
    cache: Literal["none", "prefix", "dual"] | None
    """Full attention: within a block, reuse the keys before it, or on both sides. Approximate. One of: none,
    prefix, dual. Default: none.
    """
    cache_refresh: int | None
    """With --cache: also compute all keys again after this many passes."""
    temperature: float | None
    """0 takes the most probable token. Default: 0.0."""
    top_k: int | None
    """Sample among this many tokens."""
    top_p: float | None
    """Sample among the tokens that make up this probability."""
    end_penalty: float | None
    """Subtracted from the end tokens' logits, for longer answers. Default: 0.0."""
    stop: str | Sequence[str] | None
    """End the answer before this text. Can be repeated."""
    samples: int | None
    """Answers for each prompt. Default: 1."""
    seed: int | None
    """Seed of the sampling. Default: 0."""
    batch_size: int | None
    """Most answers in progress at once. Default: 16."""
    token_budget: int | None
    """Most tokens in one pass. The cache holds 8 times as many. Default: 4096."""


class MergeOptions(SourceOptions, total=False):
    verify: bool | None
    """Also load both models in float32, one at a time, and compare their logits."""
    overwrite: bool | None
    """Replace the model in the output folder."""


class LoopOptions(TypedDict, total=False):
    eval_split: float | None
    """The held-out rows of each --data: a share if below 1, else a count."""
    split_seed: int | None
    """Seed of --eval-split, apart from --seed. Default: 0."""
    split_by: Literal["prompt", "row"] | None
    """prompt keeps rows that ask the same on one side of --eval-split. One of: prompt, row. Default: prompt."""
    eval_every: int | None
    """Steps between evaluations. Default: a fifth of the run."""
    best: Literal["auto", "exact-match"] | None
    """The held-out measure that picks best/. auto: the loss, or for rewards the reward. One of: auto, exact-match.
    Default: auto.
    """
    extract: str | None
    """The part of an answer that exact match compares, as in `eval`."""
    patience: int | None
    """Stop early, after this many evaluations in a row with no new best."""
    show_answers: int | None
    """At each evaluation, show the answers to this many held-out prompts. Default: 0."""
    profile: bool | None
    """Split each step's time into data, forward, backward and optimiser."""
    report_to: str | Sequence[str] | None
    """Also log to tensorboard, wandb or both."""
    steps: int | None
    """Optimiser steps."""
    epochs: float | None
    """Passes over the data. Default: 1."""
    batch_size: int | None
    """Examples per optimiser step, over all processes. Default: 16."""
    mix: str | float | Sequence[float] | None
    """A weight for each --data, such as 3,1: its share of the examples. Default: its size."""
    lr: float | None
    """Peak learning rate. Default: 0.0002."""
    loraplus_ratio: float | None
    """Multiplies the learning rate of the B factors (LoRA+). Default: 1.0."""
    warmup: float | None
    """Warm-up: a share of the run if below 1, else steps. Default: 0.05."""
    schedule: Literal["cosine", "linear", "constant"] | None
    """Decay after the warm-up. One of: cosine, linear, constant. Default: cosine."""
    weight_decay: float | None
    """AdamW's weight decay. Default: 0.0."""
    adam_eps: float | None
    """AdamW's epsilon. Default: 1e-06."""
    clip: float | None
    """Largest gradient norm. 0 turns clipping off. Default: 1.0."""
    seed: int | None
    """Seed of the adapter, the order of the data and the noise. Default: 0."""
    token_budget: int | None
    """Most tokens in one pass. Default: as many as the free memory allows."""
    checkpointing: bool | None
    """Recompute activations in the backward pass. Default: if memory is short."""
    save_every: int | None
    """Steps between checkpoints. Default: 100."""
    keep_checkpoints: int | None
    """How many checkpoints to keep. Default: 3."""
    save_dtype: str | torch.dtype | None
    """Precision of the saved adapter. Default: as trained."""
    dry_run: bool | None
    """Check the data and the plan, print what the run would take, and stop."""
    resume: bool | None
    """Continue or extend the run in the output folder."""
    overwrite: bool | None
    """Replace the run in the output folder."""
    skip_memory_check: bool | None
    """Start even if the run seems not to fit."""


class EvalOptions(DecodeOptions, LoadOptions, DataOptions, total=False):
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
    eval_split: float | None
    """The held-out rows of each --data: a share if below 1, else a count."""
    split_seed: int | None
    """Seed of --eval-split, apart from --seed. Default: 0."""
    split_by: Literal["prompt", "row"] | None
    """prompt keeps rows that ask the same on one side of --eval-split. One of: prompt, row. Default: prompt."""
    extract: str | None
    """Compare only the last non-empty match of this regular expression; 'number' for the final number."""
    reward_weights: str | float | Sequence[float] | None
    """A weight for each --reward, such as 1,0.2. Default: 1 each."""
    system: str | None
    """System prompt, for conversations that have none."""
    compare_base: bool | None
    """Also measure the model as it was before tuning."""
    plot: str | None
    """PNG file for --sweep. The command's default: sweep.png."""
    draws: int | None
    """Diffusion: noise draws per example for the loss bound. Default: 4."""
    loss_only: bool | None
    """Skip generation and exact match."""
    limit: int | None
    """Use only the first N examples."""
    predictions: str | None
    """Write each prediction to this JSON Lines file."""


class TrainOptions(LoopOptions, LoadOptions, PlanOptions, DataOptions, total=False):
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
    weighting: Literal["inverse", "none", "context"] | None
    """Weight of a masked token: 1/t, 1, or by its unmasked neighbours. One of: inverse, none, context. Default:
    inverse.
    """
    min_noise: float | None
    """Lowest t. Default: 0.001, or 0.3 with no weighting."""
    max_noise: float | None
    """Highest t. Default: 1, or 0.8 with no weighting."""
    noise_draws: int | None
    """Noisy copies of each example. In block diffusion they share one clean copy. Default: 1."""
    complementary: bool | None
    """Also train on the complement of each mask."""
    long_canvas: int | None
    """Pad one answer in four with end tokens up to this length, to decode on such a canvas later."""
    config: Any | None
    """Any of these options: a TOML or YAML file, a dict, or a `TrainingArguments`. Keywords win."""
    peft_config: Any | None
    """The adapter's options, as a `LoraConfig` or its dict."""


class DPOOptions(LoopOptions, LoadOptions, PlanOptions, DataOptions, total=False):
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
    beta: float | None
    """How strongly the policy is held to the reference. Default: 0.1."""
    draws: int | None
    """Diffusion: noise draws for each answer's likelihood bound. Default: 2."""
    length_normalize: bool | None
    """Divide each log-likelihood by its answer's length."""
    sft_weight: float | None
    """Weight of the chosen answer's loss per token, added. Default: 0.0."""
    policy_name: str | None
    """Name of the trained adapter in Python. Default: policy."""
    reference_name: str | None
    """Name of the frozen adapter in Python. Default: reference."""
    reference: str | None
    """Reference adapter. Default: the policy as it starts."""
    config: Any | None
    """Any of these options: a TOML or YAML file, a dict, or a `TrainingArguments`. Keywords win."""
    peft_config: Any | None
    """The adapter's options, as a `LoraConfig` or its dict."""


class EstimateOptions(TrainOptions, total=False):
    gpu: str | None
    """A GPU's name, such as T4, A100-80GB or H100, or its memory, such as 24GB."""
    gpus: int | None
    """How many of them. Default: 1."""


class SpinOptions(LoopOptions, DecodeOptions, LoadOptions, DataOptions, total=False):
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
    beta: float | None
    """How strongly the policy is held to the reference. Default: 0.1."""
    draws: int | None
    """Diffusion: noise draws for each answer's likelihood bound. Default: 2."""
    length_normalize: bool | None
    """Divide each log-likelihood by its answer's length."""
    sft_weight: float | None
    """Weight of the chosen answer's loss per token, added. Default: 0.0."""
    policy_name: str | None
    """Name of the trained adapter in Python. Default: policy."""
    reference_name: str | None
    """Name of the frozen adapter in Python. Default: reference."""
    rounds: int | None
    """Rounds. --steps and --epochs count within each. Default: 2."""
    generation_steps: int | None
    """Diffusion: denoising passes per answer."""
    generation_seed: int | None
    """Seed of the sampling. Default: --seed."""
    generation_batch_size: int | None
    """Most answers at once. Default: 16."""
    generation_token_budget: int | None
    """Most tokens in one pass while generating. Default: 4096."""
    config: Any | None
    """Any of these options: a TOML or YAML file, a dict, or a `TrainingArguments`. Keywords win."""
    peft_config: Any | None
    """The adapter's options, as a `LoraConfig` or its dict."""
