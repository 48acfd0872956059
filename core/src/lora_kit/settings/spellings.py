"""What PEFT, TRL and dllm call our options, and what to use in place of those that we lack."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from lora_kit.common import LoraKitError, suggest

SYNONYMS = {
    "rank": ("r", "lora_r"),
    "alpha": ("lora_alpha",),
    "dropout": ("lora_dropout",),
    "targets": ("target_modules", "lora_target_modules"),
    "modules_to_save": ("lora_modules_to_save",),
    "rslora": ("use_rslora",),
    "dora": ("use_dora",),
    "output": ("output_dir",),
    "revision": ("model_revision",),
    "max_length": ("max_seq_length",),
    "steps": ("max_steps",),
    "epochs": ("num_train_epochs",),
    "lr": ("learning_rate",),
    "warmup": ("warmup_ratio", "warmup_steps"),
    "schedule": ("lr_scheduler_type",),
    "clip": ("max_grad_norm",),
    "adam_eps": ("adam_epsilon",),
    "checkpointing": ("gradient_checkpointing",),
    "eval_every": ("eval_steps",),
    "save_every": ("save_steps",),
    "keep_checkpoints": ("save_total_limit",),
    "patience": ("early_stopping_patience",),
    "compile": ("torch_compile",),
    "min_noise": ("time_epsilon",),
    "guidance": ("cfg_scale",),
    "group_size": ("num_generations",),
    "updates": ("num_iterations",),
    "max_new_tokens": ("max_completion_length",),
}
"""For each of our options, the names that are taken for it."""

ADVICE = {  # for functions that load or generate. The others have the `translate` hook
    ("bf16", "fp16", "torch_dtype"): "Use --dtype bf16, fp16 or fp32.",
    ("load_in_4bit", "load_in_8bit", "quantization_config"): "Use --quantize nf4.",
    ("attn_implementation",): "The fastest kernel that works is chosen. --attention chooses another.",
    ("remasking",): "Use --order confidence or random.",
}
_OURS = {theirs: ours for ours, names in SYNONYMS.items() for theirs in names}


def our_name(name: str, known: Collection[str]) -> str:
    """The known option that `name` stands for, or else `name`."""
    return _OURS[name] if name not in known and _OURS.get(name) in known else name


def our_value(name: str, value: Any) -> Any:
    """What another tool's option means by this value, in the terms of ours."""
    if name != "warmup_ratio" or isinstance(value, bool):
        return value
    try:
        ratio = float(value)
    except (TypeError, ValueError, OverflowError):
        return value  # for the option's own check to explain
    if ratio > 1:
        raise LoraKitError(f"warmup_ratio cannot be {ratio:g}: it is a share of the run, up to 1. Use warmup_steps.")
    return math.nextafter(1, 0) if ratio == 1 else value  # from 1 up, `warmup` counts steps


def respelt(options: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    """The options under our names. None stands for one left out."""
    found: dict[str, Any] = {}
    for name, value in options.items():
        if found.get(ours := our_name(name, known)) is None:
            found[ours] = our_value(name, value) if ours != name else value
        elif value is not None:
            both = [each for each in options if our_name(each, known) == ours]
            raise LoraKitError(f"{' and '.join(both)} are the same option. Give one.")
    return found


def unknown(name: str, known: Collection[str]) -> str:
    """What to say of an option that is not among these."""
    if advice := next((text for names, text in ADVICE.items() if name in names), None):
        return f"{name} does not apply. {advice}"
    return f"Unknown option '{name}'.{suggest(name, known)} help() lists a function's options."
