"""Clocks and memory gauges."""

import ctypes
import gc
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import torch

from lora_kit.devices import synchronize

Result = TypeVar("Result")
GIB = 2**30


def timed(device: torch.device, work: Callable[[], Result]) -> tuple[float, Result]:
    synchronize(device)
    started = time.perf_counter()
    result = work()
    synchronize(device)
    return time.perf_counter() - started, result


def peak_memory(device: torch.device) -> int:
    """Resident bytes on a CPU (Linux), allocated bytes on an accelerator."""
    if device.type != "cpu":
        return torch.accelerator.max_memory_allocated(device)
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def reset_peak_memory(device: torch.device) -> int:
    """Returns the memory in use now."""
    gc.collect()
    if device.type == "cpu":
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    else:
        torch.accelerator.reset_peak_memory_stats(device)
    return peak_memory(device)
