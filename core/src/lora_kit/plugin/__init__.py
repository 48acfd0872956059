"""What a plugin's entry module needs. Importing this loads neither torch nor transformers."""

from lora_kit.plugin.hookspecs import hookimpl
from lora_kit.plugin.methods import Method, Noise, Pattern
from lora_kit.plugin.records import (
    Backbone,
    Command,
    Fillable,
    Loaded,
    LoadRequest,
    LoraTargets,
    MaskFormat,
    ParallelPlan,
    Translation,
)
from lora_kit.plugin.registry import InstalledBackbone, find_backbone, installed_backbones, register, unregister

__all__ = [
    "hookimpl", "Backbone", "Command", "Method", "MaskFormat", "Noise", "Pattern",
    "LoadRequest", "Loaded", "Fillable", "LoraTargets", "ParallelPlan", "Translation",
    "register", "unregister", "installed_backbones", "find_backbone", "InstalledBackbone",
]  # fmt: skip
