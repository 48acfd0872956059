"""Chooses devices and dtypes, and knows what each device is good at."""

import ctypes
import functools
import os
import platform
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import psutil
import torch
from numpy.typing import NDArray

from lora_kit.common.errors import LoraKitError, one_line
from lora_kit.common.logs import warn_once
from lora_kit.common.ranks import local_count, local_rank


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def choose_device(name: str | int) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name == "auto":
        name = accelerator.type if accelerator else "cpu"
        if not accelerator and (problem := unusable_gpu()):
            warn_once(f"{problem} Everything runs on the CPU, which is far slower. --device cpu says that you mean to.")
    try:
        device = torch.device(f"cuda:{name}" if str(name).isdigit() else str(name).lower())
    except RuntimeError:
        raise LoraKitError(f"'{name}' is not a device. Use auto, cpu, cuda, cuda:1 or mps.") from None
    if device.type == "cpu":
        return torch.device("cpu")
    count = torch.accelerator.device_count() if accelerator and accelerator.type == device.type else 0
    index = local_rank() if device.index is None else device.index
    if index >= count:
        raise LoraKitError(
            f"The device {device.type}:{index} is not available: PyTorch sees {count} of that kind. "
            + (unusable_gpu() or "Use --device auto, or check the driver and PyTorch's build.")
        )
    return torch.device(device.type, index)


def unusable_gpu() -> str | None:
    """Why PyTorch cannot use an NVIDIA GPU that this machine seems to have, and what to do."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if is_hidden or torch.cuda.is_available() or not shutil.which("nvidia-smi"):
        return None
    start = f"This machine has an NVIDIA driver, but PyTorch {torch.__version__}"
    if not torch.version.cuda:
        return f"{start} was built without CUDA. Install a CUDA build of it."
    try:
        torch.cuda.init()
    except RuntimeError as error:
        cause = one_line(error).partition(". ")[0].rstrip(".")
        return (
            f"{start} cannot use it ({cause}). Run nvidia-smi: this build needs a driver for CUDA {torch.version.cuda}."
        )
    return None


def check_usable(device: torch.device) -> None:
    """PyTorch lists a GPU that it has no kernels for, and would fail only once the weights were downloaded."""
    try:
        torch.ones(1, device=device).add_(1)
    except RuntimeError as error:
        raise LoraKitError(
            f"PyTorch {torch.__version__} cannot run on {device} ({str(error).splitlines()[0]}). Free that device, "
            "install a build of PyTorch for it, or pass --device cpu."
        ) from error


def choose_device_map(
    wanted: str | Mapping[str, str | int] | None,
) -> tuple[torch.device, ...] | dict[str, torch.device] | None:
    if wanted is None:
        return None
    if not isinstance(wanted, str):
        return {prefix: choose_device(name) for prefix, name in wanted.items()}
    if wanted != "auto":
        return tuple(choose_device(name.strip()) for name in wanted.split(","))
    first = choose_device("auto")
    if first.type == "cpu":
        return (first,)
    return tuple(torch.device(first.type, index) for index in range(torch.accelerator.device_count()))


def least_capable(devices: Iterable[torch.device]) -> torch.device:
    """The one that decides the kernels of a model that is spread over these."""
    return min(devices, key=lambda each: torch.cuda.get_device_capability(each) if each.type == "cuda" else (0, 0))


def choose_dtype(name: str, device: torch.device, quantized: bool = False) -> torch.dtype:
    if name != "auto":
        return getattr(torch, name)
    if device.type == "cpu":
        # Whoever quantises is short of memory, and `product_dtype` keeps bfloat16 weights fast enough.
        return torch.bfloat16 if quantized or _cpu_multiplies(torch.bfloat16) else torch.float32
    if device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.float16
    return torch.bfloat16


def product_dtype(tensor: torch.Tensor) -> torch.dtype:
    """The dtype to multiply this tensor in. Without 16-bit instructions a CPU is several times faster in float32."""
    return torch.float32 if tensor.is_cpu and not _cpu_multiplies(tensor.dtype) else tensor.dtype


def cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`tensor.to(dtype)`, without the cost of that call where it would do nothing."""
    return tensor if tensor.dtype is dtype else tensor.to(dtype)


def _cpu_multiplies(dtype: torch.dtype) -> bool:
    if dtype.itemsize >= 4:
        return True
    if dtype == torch.bfloat16 and (stated := os.environ.get("LORA_KIT_CPU_BF16")):
        return stated != "0"
    wanted = {"avx512_bf16", "amx_bf16", "bf16"} if dtype == torch.bfloat16 else {"amx_fp16"}
    return not wanted.isdisjoint(_cpu_flags())


@functools.cache
def _cpu_flags() -> frozenset[str]:
    cpuinfo = Path("/proc/cpuinfo")
    return frozenset(cpuinfo.read_text().split() if cpuinfo.exists() else ())


def free_memory(device: torch.device) -> int:
    """Bytes that this process could still take on the device."""
    if device.type not in ("cpu", "mps"):
        cached = torch.accelerator.memory_reserved(device) - torch.accelerator.memory_allocated(device)
        return torch.accelerator.get_memory_info(device)[0] + cached
    free = psutil.virtual_memory().available
    limit = Path("/sys/fs/cgroup/memory.max")  # a container's, which the system's figures do not show
    if limit.exists() and (text := limit.read_text().strip()).isdigit():
        free = min(free, int(text) - psutil.Process().memory_info().rss)
    return free // local_count()


def favour_memory(device: torch.device) -> None:
    """Make this process hand each freed CPU tensor back to the system, at some cost in speed.

    By default glibc keeps them in its heap, where the gaps between stored activations add half again to their size.
    """
    if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        mmap_threshold = -3
        ctypes.CDLL(None).mallopt(mmap_threshold, 1 << 20)


def to_device(values: torch.Tensor | NDArray[Any], device: torch.device) -> torch.Tensor:
    """Copy a small array without waiting for the work that the device has queued."""
    tensor = torch.as_tensor(values)
    return tensor.to(device, non_blocking=tensor.is_cpu and device.type != "mps")  # MPS would read it too late


def synchronize(device: torch.device) -> None:
    if device.type not in ("cpu", "meta"):
        torch.accelerator.synchronize(device)
