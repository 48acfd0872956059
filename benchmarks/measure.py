"""Clocks and memory gauges."""

import ctypes
import gc
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lora_kit.common.devices import product_dtype, synchronize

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


class WidenedProducts(TorchDispatchMode):
    """Multiplies bfloat16 matrices in small float32 tiles, which leaves memory as it is.

    Without bfloat16 instructions, PyTorch's own products can be a hundred times slower.
    """

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_product = function in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default) and not kwargs
        if not is_product or product_dtype(args[-1]) == args[-1].dtype:
            return function(*args, **kwargs or {})
        *bias, left, right = args
        output = left.new_empty(len(left), right.shape[1])
        for columns, part in zip(right.split(512, 1), output.split(512, 1), strict=True):
            wide = columns.float()
            for rows, tile in zip(left.split(256), part.split(256), strict=True):
                tile.copy_(rows.float() @ wide)
        return output.add_(*bias) if bias else output


def reset_peak_memory(device: torch.device) -> int:
    """Returns the memory in use now."""
    gc.collect()
    if device.type == "cpu":
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    else:
        torch.accelerator.reset_peak_memory_stats(device)
    return peak_memory(device)
