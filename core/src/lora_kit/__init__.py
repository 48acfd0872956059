"""LoRA fine-tuning for diffusion language models. Importing this is cheap: torch loads on first use."""

import importlib
from typing import TYPE_CHECKING, Any

from lora_kit.common.errors import LoraKitError

if TYPE_CHECKING:
    from lora_kit.builtin.plugin_kit.conformance import check_backbone
    from lora_kit.builtin.preference.dpo import dpo
    from lora_kit.builtin.preference.pair import make_pair
    from lora_kit.builtin.preference.spin import spin
    from lora_kit.model.loading import load
    from lora_kit.model.model import Model
    from lora_kit.tasks.evaluate import evaluate
    from lora_kit.tasks.init import init
    from lora_kit.tasks.inspect import inspect
    from lora_kit.tasks.merge import merge
    from lora_kit.training.train import train

_HOMES = {
    "Model": "model.model",
    "check_backbone": "builtin.plugin_kit.conformance",
    "dpo": "builtin.preference.dpo",
    "evaluate": "tasks.evaluate",
    "init": "tasks.init",
    "inspect": "tasks.inspect",
    "load": "model.loading",
    "make_pair": "builtin.preference.pair",
    "merge": "tasks.merge",
    "spin": "builtin.preference.spin",
    "train": "training.train",
}
__all__ = [
    "LoraKitError",
    "Model",
    "check_backbone",
    "dpo",
    "evaluate",
    "init",
    "inspect",
    "load",
    "make_pair",
    "merge",
    "spin",
    "train",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'lora_kit' has no attribute '{name}'")
    return getattr(importlib.import_module(f"lora_kit.{_HOMES[name]}"), name)
