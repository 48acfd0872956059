"""Turns a `TrainingArguments` or a `LoraConfig` into keys."""

import dataclasses
import enum
from collections.abc import Mapping
from typing import Any

from lora_kit.builtin.migrating.tables import ONLY
from lora_kit.commands import LoraKitError

# These count even at their defaults, which are not ours.
_ALWAYS = frozenset(
    """
    output_dir learning_rate num_train_epochs per_device_train_batch_size lr_scheduler_type warmup_steps adam_epsilon
    seed max_length beta temperature num_generations max_completion_length r lora_alpha
    """.split()  # noqa: SIM905
)
# What `__post_init__` fills in by itself.
_DERIVED = ("accelerator_config", "fsdp_config", "debug", "runtime_config", "peft_version", "disable_tqdm")


def keys_of(name: str, given: Any) -> dict[str, Any]:
    """Those that differ from their class's defaults, or whose default is not ours."""
    if isinstance(given, Mapping):
        # A whole `to_dict()` has many keys that are turned off.
        is_set = {key: value is not None and value is not False and value != {} for key, value in given.items()}
        return {key: value for key, value in given.items() if is_set[key] or (value is False and key in ONLY)}
    if not dataclasses.is_dataclass(given) or isinstance(given, type):
        wanted = "a LoraConfig or a dict" if name == "peft_config" else "a file's name, a dict or a TrainingArguments"
        raise LoraKitError(f"`{name.replace('args', 'config')}` is a {type(given).__name__}. Give {wanted}.")
    found = {}
    for field in (each for each in dataclasses.fields(given) if each.init and each.name not in _DERIVED):
        value = getattr(given, field.name)
        value = value.value if isinstance(value, enum.Enum) else sorted(value) if isinstance(value, set) else value
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        is_default = value == default or (value in ([], {}, False) and default in (None, "", "none"))
        if value is not None and (field.name in _ALWAYS or not is_default):
            found[field.name] = value
    return found
