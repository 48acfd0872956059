"""Plans, live adapters, their files and merging."""

from lora_kit.adapters.layout import Layout
from lora_kit.adapters.live import Adapters
from lora_kit.adapters.merging import Merger, checked_cast, merge_in_place
from lora_kit.adapters.plan import resolve_plan
from lora_kit.adapters.record import RECORD, BaseRecord, Record, read_record
from lora_kit.adapters.sites import Site, SiteMap
from lora_kit.adapters.stored import StoredAdapter, holds_adapter
