"""What a plugin's entry module needs. Importing this loads neither torch nor transformers."""

from lora_kit.backbone import Backbone, Command, Loaded, LoadRequest, LoraTargets, MaskFormat
from lora_kit.hookspecs import hookimpl

__all__ = ["Backbone", "Command", "LoadRequest", "Loaded", "LoraTargets", "MaskFormat", "hookimpl"]
