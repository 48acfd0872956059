"""Other tools' keys whose fate depends on nothing but their own value."""

from typing import Any

RENAMED = {
    "model": ("model_name_or_path", "model_path", "model_name"),
    "data": ("train_dataset", "train_data"),
    "eval_data": ("eval_dataset",),
    "epochs": ("num_epochs",),
    "generation_steps": ("diffusion_steps",),
    "system": ("system_prompt",),
    "tokenizer": ("tokenizer_name_or_path",),
    "layers": ("layers_to_transform",),
}
"""For each of our options, further names. Those that every function takes are in the kernel's `SYNONYMS`."""

UNNEEDED = frozenset(
    """
    logging_steps logging_strategy logging_first_step logging_dir log_level log_level_replica log_on_each_node
    log_completions num_completions_to_print disable_tqdm run_name job_name project wandb_entity wandb_project
    include_num_input_tokens_seen include_tokens_per_second trackio_space_id
    save_strategy save_only_model save_safetensors load_best_model_at_end greater_is_better do_train eval_on_start
    hub_model_id hub_model_revision hub_strategy hub_always_push hub_private_repo
    per_device_eval_batch_size eval_accumulation_steps auto_find_batch_size prediction_loss_only
    packing packing_strategy eval_packing padding_free pad_to_multiple_of group_by_length remove_unused_columns
    dataset_num_proc num_proc disable_caching dataloader_num_workers dataloader_pin_memory dataloader_prefetch_factor
    dataloader_persistent_workers streaming
    gradient_checkpointing_kwargs attn_implementation use_liger_kernel use_cache tf32 bf16_full_eval
    use_bnb_nested_quant bnb_4bit_compute_dtype bnb_4bit_use_double_quant bnb_4bit_quant_storage
    ddp_timeout ddp_find_unused_parameters ddp_backend local_rank average_tokens_across_devices
    use_vllm vllm_mode vllm_device vllm_gpu_memory_utilization vllm_tensor_parallel_size vllm_server_host
    vllm_server_port vllm_server_timeout ref_model_sync_steps ref_model_mixup_alpha
    lora_task_type peft_task_type task_type peft_type peft_version inference_mode base_model_name_or_path auto_mapping
    fan_in_fan_out layers_pattern megatron_core qalora_group_size runtime_config right_shift_logits
    """.split()  # noqa: SIM905
)
"""They concern logs, files, speed or what the backbone knows, and not what is learnt."""

VALUES: dict[str, tuple[str, dict[Any, Any]]] = {
    "bf16": ("dtype", {True: "bf16", False: None}),
    "fp16": ("dtype", {True: "fp16", False: None}),
    "load_in_4bit": ("quantize", {True: "nf4", False: None}),
    "resume_from_checkpoint": ("resume", {True: True, False: None}),
    "overwrite_output_dir": ("overwrite", {True: True, False: None}),
    "use_cpu": ("device", {True: "cpu", False: None}),
    "truncation": ("overlong", {"right": "truncate", "filter": "drop"}),
    "truncation_mode": ("overlong", {"keep_start": "truncate"}),
    "loss_weight_type": ("weighting", {"scheduler": "inverse", "uniform": "none"}),
    "remasking": ("order", {"low_confidence": "confidence", "random": "random"}),
    "p_mask_prompt": ("estimator", {0.15: "diffu-grpo"}),
    "lr_scheduler_type": (
        "schedule",
        {"constant_with_warmup": "constant", **{name: name for name in ("constant", "cosine", "linear")}},
    ),
}
"""Our option, and its value for each of theirs. None needs nothing, and any other value is a problem."""

_OFF = (False, 0, "", "none", "no")
_ADAMW = "The optimiser is AdamW with betas 0.9 and 0.999. Leave it out."
_ANSWERS = "Only answers are trained on. Leave it out or, to train on all of a text, give it as `text`."
_LAUNCH = "Use --parallel fsdp, under torchrun."
_LACKING = "There is no such thing here. Leave it out."
_BY_LAYER = "Give layers their own rank and alpha with `select`."
ONLY: dict[str, tuple[tuple[Any, ...], str]] = {
    "adam_beta1": ((0.9,), _ADAMW),
    "adam_beta2": ((0.999,), _ADAMW),
    "optim": (
        tuple(f"{a}adamw{b}" for a in ("", "paged_") for b in ("", "_torch", "_torch_fused", "_hf", "_8bit", "_32bit")),
        _ADAMW,
    ),
    "lr_scheduler_kwargs": (_OFF, "The rate decays to zero. Leave it out."),
    **dict.fromkeys(("completion_only_loss", "assistant_only_loss", "mask_prompt_loss"), ((True,), _ANSWERS)),
    "bnb_4bit_quant_type": (("nf4",), "Use --quantize nf4."),
    "load_in_8bit": (_OFF, "Use --quantize nf4."),
    "metric_for_best_model": (("loss", "eval_loss"), "best/ goes by the loss, or by --best exact-match."),
    "push_to_hub": (_OFF, "Leave it out, and run `lora-kit push` afterwards."),
    "benchmarks": (_OFF, "Leave it out, and run `lora-kit benchmark` afterwards."),
    "callbacks": (_OFF, "Leave it out. Python's `train` takes functions as `callbacks`."),
    **dict.fromkeys(("deepspeed", "fsdp", "fsdp_config", "accelerate_config"), (_OFF, _LAUNCH)),
    "max_prompt_length": (
        _OFF,
        "Prompts are never cut. In its place give max_length, for a prompt and its answer together.",
    ),
    "chat_template": (_OFF, "Save the template with a tokenizer, and give that folder as --tokenizer."),
    "eos_token": (_OFF, "The chat template says what ends an answer. Leave it out."),
    "shuffle_dataset": ((True,), "Examples are always shuffled. Leave it out."),
    "data_seed": ((), "--seed also sets the examples' order. Leave it out."),
    "loss_norm_type": (("token",), "The loss is a mean over the step's tokens. Leave it out."),
    "random_masking": ((True,), "Each update has new masks. Leave it out."),
    "sync_ref_model": (_OFF, "The reference stays the policy as it starts. Leave it out."),
    "bias": (_OFF, "Biases are trained only by --modules-to-save or --full. Leave it out."),
    "init_lora_weights": ((True,), "Adapters start as PEFT's do by default. Leave it out."),
    "rank_pattern": (_OFF, _BY_LAYER),
    "alpha_pattern": (_OFF, _BY_LAYER),
    "target_parameters": (_OFF, "Use --targets all,experts."),
    "trainable_token_indices": (_OFF, "Use --add-tokens."),
    "load_preprocessed_data": (_OFF, "Give the rows as text. They are tokenised once, and cached."),
    **dict.fromkeys(
        ("neftune_noise_alpha", "label_smoothing_factor", "mask_truncated_completions", "dataloader_drop_last"),
        (_OFF, _LACKING),
    ),
}
"""The values that need nothing, and the advice for any other."""
