"""This process's place among those that a launcher such as torchrun started. Importing this loads no torch."""

import os


def is_launched() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def rank() -> int:
    """This process's number, from 0."""
    return int(os.environ["RANK"]) if is_launched() else 0


def process_count() -> int:
    """How many processes were launched together."""
    return int(os.environ["WORLD_SIZE"]) if is_launched() else 1


def is_main_process() -> bool:
    """Whether this is the one process that logs and writes."""
    return rank() == 0


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def local_count() -> int:
    """Processes on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))
