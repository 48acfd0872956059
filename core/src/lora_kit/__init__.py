"""LoRA fine-tuning for diffusion language models. Importing this is cheap: torch loads on first use."""

import importlib
from typing import TYPE_CHECKING, Any

from lora_kit.errors import LoraKitError

if TYPE_CHECKING:
    from lora_kit.contract import check_backbone
    from lora_kit.evaluation import evaluate
    from lora_kit.inspection import inspect
    from lora_kit.loading import load
    from lora_kit.merging import merge
    from lora_kit.model import Model
    from lora_kit.pair import make_pair
    from lora_kit.random_models import init
    from lora_kit.training.job import train
    from lora_kit.training.preferences import dpo
    from lora_kit.training.self_play import spin

_HOMES = {
    "Model": "model",
    "check_backbone": "contract",
    "dpo": "training.preferences",
    "evaluate": "evaluation",
    "init": "random_models",
    "inspect": "inspection",
    "load": "loading",
    "make_pair": "pair",
    "merge": "merging",
    "spin": "training.self_play",
    "train": "training.job",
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
