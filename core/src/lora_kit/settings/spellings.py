"""What PEFT, TRL and dllm call our options, and what to use in place of those that we lack."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from lora_kit.common import LoraKitError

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

ADVICE = {
    ("gradient_accumulation_steps", "per_device_train_batch_size"): (
        "--batch-size counts the examples of a whole optimiser step, over all processes, and the step is cut into "
        "passes that fit in memory. Give it per-device batch size x accumulation steps x processes."
    ),
    ("per_device_eval_batch_size", "auto_find_batch_size"): "--token-budget sets the size of a pass.",
    ("model_name_or_path",): "Give the model first, as in `lora-kit train MODEL`, or in a config as `model`.",
    ("dataset_name", "dataset_args", "dataset_config", "dataset_train_split"): "Use --data owner/name:config:split.",
    (
        "dataset_test_split",
        "eval_strategy",
        "evaluation_strategy",
    ): "Use --eval-data or --eval-split, and --eval-every.",
    ("train_dataset", "eval_dataset"): "Use `data` and `eval_data`, which take a Dataset.",
    ("max_prompt_length",): "--max-length bounds the prompt and its answer together.",
    ("peft_config",): "Give its fields as options, such as --rank and --targets.",
    ("dataset_text_field",): "Use --columns text=NAME.",
    ("packing", "padding_free", "group_by_length"): "Batches are always packed, with no padding. Leave it out.",
    ("assistant_only_loss", "completion_only_loss", "mask_prompt_loss"): "Only answers are trained on. Leave it out.",
    ("use_peft", "lora", "lora_task_type"): "Every run trains an adapter. Leave it out.",
    ("bf16", "fp16", "torch_dtype"): "Use --dtype bf16, fp16 or fp32.",
    ("load_in_4bit", "load_in_8bit", "bnb_4bit_quant_type"): "Use --quantize nf4.",
    ("attn_implementation",): "The fastest kernel that works is chosen. --attention chooses another.",
    ("optim", "adam_beta1", "adam_beta2"): "The optimiser is AdamW with betas 0.9 and 0.999. Leave it out.",
    ("logging_steps", "logging_strategy"): "metrics.jsonl has every step. Leave it out.",
    ("save_strategy",): "Use --save-every.",
    ("load_best_model_at_end", "metric_for_best_model"): "best/ has the best adapter, by --best.",
    ("resume_from_checkpoint",): "Use --resume, with the same --output.",
    ("overwrite_output_dir",): "Use --overwrite.",
    ("deepspeed", "fsdp"): "Use --parallel fsdp, under torchrun.",
    ("truncation", "truncation_mode"): "Use --overlong drop, truncate or split.",
    ("loss_weight_type", "loss_norm_type"): "Use --weighting.",
    ("right_shift_logits",): "The backbone knows its own shift. Leave it out.",
    ("remasking",): "Use --order confidence or random.",
    ("push_to_hub", "hub_model_id"): "Run `lora-kit push` afterwards.",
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


def refuse_foreign(name: str, spelt: str | None = None) -> None:
    """For an option that is unknown here: raise, with what to use, if it is another tool's."""
    if advice := next((text for names, text in ADVICE.items() if name in names), None):
        raise LoraKitError(f"{spelt or name} does not apply. {advice}")
