"""A loaded model, and what works on one. These names are all public, as those of `lora_kit`."""

from lora_kit.adapters import AdapterInfo
from lora_kit.decoding.engine import Engine
from lora_kit.model.combining import write_combined
from lora_kit.model.likelihood import Likelihood
from lora_kit.model.loading import LazyModel, load
from lora_kit.model.merged import MergedSource
from lora_kit.model.model import Model
from lora_kit.model.overlap import held_out_sources
from lora_kit.model.prompts import Answer, Prompt, Prompts, answer_all
from lora_kit.model.records import adapter_record

Notes = AdapterInfo  # its name in 0.1.0

__all__ = [
    "load", "Model", "LazyModel", "AdapterInfo", "Notes", "Likelihood", "adapter_record", "MergedSource",
    "write_combined", "Engine", "Prompts", "Prompt", "Answer", "answer_all", "held_out_sources",
]  # fmt: skip
