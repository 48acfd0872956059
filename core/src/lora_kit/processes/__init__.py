"""Running in several processes: who this one is, and how they talk. With one process, all of it is trivial."""

from lora_kit.common.ranks import is_leader, process_count, rank
from lora_kit.processes.collectives import gather, lead, together

__all__ = ["gather", "is_leader", "lead", "process_count", "rank", "together"]
