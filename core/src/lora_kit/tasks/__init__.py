"""Describing a model or this installation. These names are all public, as those of `lora_kit`."""

from lora_kit.tasks.describing import inspect
from lora_kit.tasks.doctor import diagnose

__all__ = ["inspect", "diagnose"]
