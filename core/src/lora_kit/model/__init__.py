"""A loaded model, and what works on one. These names are all public, as those of `lora_kit`."""

from lora_kit.adapters import AdapterInfo
from lora_kit.data.reading.standard import Prompt
from lora_kit.decoding.engine import Engine
from lora_kit.model.combining import write_combined
from lora_kit.model.loading import LazyModel, load
from lora_kit.model.merged import MergedSource
from lora_kit.model.model import Likelihood, Model
from lora_kit.model.overlap import held_out_sources
from lora_kit.model.records import adapter_record
from lora_kit.network.targets import Target

Notes = AdapterInfo  # its name in 0.1.0

__all__ = [
    "load", "Model", "LazyModel", "AdapterInfo", "Notes", "Likelihood", "adapter_record", "MergedSource",
    "write_combined", "Engine", "Prompt", "held_out_sources", "Target",
]  # fmt: skip
