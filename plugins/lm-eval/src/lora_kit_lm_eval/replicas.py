"""Shares requests among the processes of a launcher.

lm-eval is told of one process. Its own split changes the solved examples in prompts, and fails if a share is empty.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from lora_kit import Model
from lora_kit.objectives import content_digest
from lora_kit.processes import assert_same_on_all_ranks, gather, process_count, rank

Item = TypeVar("Item")
Result = TypeVar("Result")


def check_same(value: Any, what: str) -> None:
    if process_count() > 1:
        assert_same_on_all_ranks({what: content_digest(json.dumps(value))})


def shared_map(
    model: Model, work: Callable[[Sequence[Item]], list[Result]], items: Sequence[Item], size: int
) -> Iterator[Result]:
    """Each replica of the model calls `work` on up to `size` items at a time. Every process gets all the results."""
    settings = model.settings
    replica_size = 1 if settings.parallel in (None, "ddp") else settings.tp_size or process_count()
    replicas, own = process_count() // replica_size, rank() // replica_size
    for start in range(0, len(items), size * replicas):
        some = items[start : start + size * replicas]
        share = -(-len(some) // replicas)  # neighbours stay together, since a question's choices can share a pass
        for results in gather(work(some[own * share : (own + 1) * share]))[::replica_size]:
            yield from results
