"""What a plugin's entry module needs. Importing this loads neither torch nor transformers."""

from lora_kit.plugin.hookspecs import hookimpl
from lora_kit.plugin.records import (
    Backbone,
    Command,
    Fillable,
    Loaded,
    LoadRequest,
    LoraTargets,
    MaskFormat,
    ParallelPlan,
)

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
