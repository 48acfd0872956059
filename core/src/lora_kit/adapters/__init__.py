"""Plans, live adapters, their files and merging."""

from lora_kit.adapters.layout import AdapterLayout
from lora_kit.adapters.live import AdapterInfo, Adapters
from lora_kit.adapters.plan import resolve_plan
from lora_kit.adapters.record import RECORD, AdapterRecord, BaseRecord, TrainedPrompts, read_record
from lora_kit.adapters.stored import StoredAdapter, holds_adapter
