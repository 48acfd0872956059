"""LoRA fine-tuning for diffusion language models. Importing this is cheap: torch loads on first use."""

import gc
import importlib
from types import ModuleType
from typing import TYPE_CHECKING, Any

from lora_kit.common.errors import LoraKitError

if TYPE_CHECKING:
    from lora_kit import commands, decoding, keywords, layers, objectives, plugin, processes, readers, scores, sources
    from lora_kit.builtin.evaluation.evaluate import evaluate
    from lora_kit.builtin.evaluation.untuned import Untuned
    from lora_kit.builtin.planning.plan import RunEstimate, plan
    from lora_kit.builtin.plugin_kit.conformance import check_backbone
    from lora_kit.builtin.plugin_kit.random_model import init
    from lora_kit.builtin.preference.dpo import dpo
    from lora_kit.builtin.preference.pair import Pair, make_pair
    from lora_kit.builtin.preference.spin import spin
    from lora_kit.builtin.prompts import Answer, Prompts, answer_all
    from lora_kit.builtin.reports.compare import Comparison, compare
    from lora_kit.builtin.scores.matching import extractor
    from lora_kit.builtin.sharing.combine import CombineResult, combine
    from lora_kit.builtin.sharing.merge import MergedWeights, MergeResult, merge
    from lora_kit.builtin.sharing.push import PushResult, push
    from lora_kit.model import *
    from lora_kit.tasks import *
    from lora_kit.training import *

__all__ = [
    "load", "Model", "LazyModel", "AdapterInfo", "Notes", "LoraKitError", "Likelihood", "inspect", "diagnose",
    "Engine", "evaluate", "extractor", "Prompts", "Prompt", "Answer", "answer_all", "Untuned", "held_out_sources",
    "train", "TrainResult", "Callback", "Monitor", "Rounds", "Round", "dpo", "spin", "make_pair", "Pair",
    "merge", "MergeResult", "MergedWeights", "MergedSource", "combine", "CombineResult", "write_combined",
    "push", "PushResult", "adapter_record", "compare", "Comparison", "init", "check_backbone",
    "plan", "RunEstimate", "Target",
]  # fmt: skip
_MODULES = "commands decoding keywords layers objectives plugin processes readers scores sources"
_HOMES = {  # of those that are not in `model`
    "training": "train TrainResult Callback Monitor Rounds Round",
    "tasks": "inspect diagnose",
    "builtin.evaluation.evaluate": "evaluate",
    "builtin.evaluation.untuned": "Untuned",
    "builtin.scores.matching": "extractor",
    "builtin.preference.dpo": "dpo",
    "builtin.preference.pair": "Pair make_pair",
    "builtin.preference.spin": "spin",
    "builtin.sharing.merge": "merge MergeResult MergedWeights",
    "builtin.sharing.combine": "combine CombineResult",
    "builtin.sharing.push": "push PushResult",
    "builtin.reports.compare": "compare Comparison",
    "builtin.prompts": "Prompts Answer answer_all",
    "builtin.planning.plan": "plan RunEstimate",
    "builtin.plugin_kit.random_model": "init",
    "builtin.plugin_kit.conformance": "check_backbone",
}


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
        if name in _MODULES.split():
            return _import(name)
        if name in __all__:
            return getattr(_import(next((home for home in _HOMES if name in _HOMES[home].split()), "model")), name)
        raise AttributeError(f"module 'lora_kit' has no attribute '{name}'")
