"""What a plugin's entry module needs. Importing this loads neither torch nor transformers."""

from lora_kit.backbone import Backbone, Command, Fillable, Loaded, LoadRequest, LoraTargets, MaskFormat, ParallelPlan
from lora_kit.hookspecs import hookimpl

__all__ = [
    "Backbone",
    "Command",
    "Fillable",
    "LoadRequest",
    "Loaded",
    "LoraTargets",
    "MaskFormat",
    "ParallelPlan",
    "hookimpl",
]
