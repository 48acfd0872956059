"""Running in several processes: who this one is, and how they talk. With one process, all of it is trivial."""

from lora_kit.common.ranks import is_main_process, process_count, rank
from lora_kit.processes.collectives import assert_same_on_all_ranks, gather, on_main_process, sync_errors

is_leader, lead, together = is_main_process, on_main_process, sync_errors  # their names in 0.2.0

__all__ = [
    "rank", "process_count", "is_main_process", "gather", "on_main_process", "sync_errors", "assert_same_on_all_ranks",
    "is_leader", "lead", "together",
]  # fmt: skip
