"""LoRA fine-tuning for diffusion language models. Importing this is cheap: torch loads on first use."""

import gc
import importlib
from types import ModuleType
from typing import TYPE_CHECKING, Any

from lora_kit.common.errors import LoraKitError

if TYPE_CHECKING:
    from lora_kit import commands, decoding, keywords, layers, objectives, plugin, processes, scores, sources  # noqa: F401
    from lora_kit.builtin.plugin_kit.conformance import check_backbone
    from lora_kit.builtin.preference.dpo import dpo
    from lora_kit.builtin.preference.pair import Pair, make_pair
    from lora_kit.builtin.preference.spin import spin
    from lora_kit.model.answers import Answer, answer_all
    from lora_kit.model.engine import Engine
    from lora_kit.model.likelihood import Likelihood
    from lora_kit.model.loading import load
    from lora_kit.model.model import Model, Notes
    from lora_kit.model.prompts import Prompt, Prompts
    from lora_kit.model.untuned import Untuned
    from lora_kit.scores.matching import extractor
    from lora_kit.tasks.combine import CombineResult, combine
    from lora_kit.tasks.compare import Comparison, compare
    from lora_kit.tasks.evaluate import evaluate
    from lora_kit.tasks.init import init
    from lora_kit.tasks.inspect import inspect
    from lora_kit.tasks.merge import MergeResult, merge
    from lora_kit.tasks.merged_weights import MergedWeights
    from lora_kit.tasks.push import PushResult, push
    from lora_kit.training.callbacks import Callback
    from lora_kit.training.rounds import Round, Rounds
    from lora_kit.training.train import TrainResult, train

_HOMES = {
    "builtin.plugin_kit.conformance": ("check_backbone",),
    "builtin.preference.dpo": ("dpo",),
    "builtin.preference.pair": ("Pair", "make_pair"),
    "builtin.preference.spin": ("spin",),
    "model.engine": ("Engine",),
    "model.likelihood": ("Likelihood",),
    "model.answers": ("Answer", "answer_all"),
    "model.loading": ("load",),
    "model.model": ("Model", "Notes"),
    "tasks.evaluate": ("evaluate",),
    "scores.matching": ("extractor",),
    "tasks.compare": ("Comparison", "compare"),
    "tasks.combine": ("CombineResult", "combine"),
    "tasks.push": ("PushResult", "push"),
    "tasks.init": ("init",),
    "tasks.inspect": ("inspect",),
    "tasks.merge": ("MergeResult", "merge"),
    "tasks.merged_weights": ("MergedWeights",),
    "model.prompts": ("Prompt", "Prompts"),
    "model.untuned": ("Untuned",),
    "training.callbacks": ("Callback",),
    "training.rounds": ("Round", "Rounds"),
    "training.train": ("TrainResult", "train"),
}
__all__ = [
    "load", "Model", "Notes", "LoraKitError", "merge", "MergeResult", "inspect", "compare", "Comparison",
    "Likelihood", "MergedWeights", "combine", "CombineResult", "push", "PushResult",
    "Engine", "evaluate", "extractor", "Prompts", "Prompt", "Answer", "answer_all", "Untuned",
    "train", "TrainResult", "Callback", "Rounds", "Round", "dpo", "spin", "make_pair", "Pair", "init", "check_backbone",
]  # fmt: skip


def _import(module: str) -> ModuleType:
    """Without garbage collection, which would spend seconds walking what PyTorch and transformers define."""
    collects = gc.isenabled()
    gc.disable()
    try:
        return importlib.import_module(f"lora_kit.{module}")
    finally:
        if collects:
            gc.enable()


if not TYPE_CHECKING:  # or a mistyped name would pass

    def __getattr__(name: str) -> Any:
        if name in (
            "commands",
            "decoding",
            "keywords",
            "layers",
            "objectives",
            "plugin",
            "processes",
            "scores",
            "sources",
        ):
            return _import(name)
        if home := next((home for home, names in _HOMES.items() if name in names), None):
            return getattr(_import(home), name)
        raise AttributeError(f"module 'lora_kit' has no attribute '{name}'")
