"""A loaded model, and loading one: whole, sharded (fsdp) or split by tensor (tp)."""

from lora_kit.model.engine import Engine
from lora_kit.model.loading import ModelSpec, inspect_then_load, resolve
from lora_kit.model.model import Model, Notes
from lora_kit.model.records import base_identity, usage_options, usage_record, verify_base
