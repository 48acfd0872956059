"""`doctor`: what is installed, which devices there are, and whether each kernel works on one of them."""

import os
import platform
from importlib import metadata
from typing import Any

import torch

from lora_kit.common import size_text
from lora_kit.common.devices import choose_device, choose_dtype, dtype_name, free_memory, unusable_gpu
from lora_kit.common.errors import one_line
from lora_kit.layers.kernels import kernels_type
from lora_kit.plugin.registry import registry
from lora_kit.settings import ModelSettings

_PACKAGES = "lora-kit torch transformers peft triton bitsandbytes flash-attn flash-attn-3 flash-attn-4"


def diagnose(device_name: str = "auto", dtype_choice: str = "auto") -> dict[str, Any]:
    """What `lora-kit doctor --json` prints. Each of the `kernels` has passed, has failed or is unavailable."""
    device = choose_device(device_name)
    dtype = choose_dtype(ModelSettings(dtype=dtype_choice).dtype, device)
    installed = {each.name.replace("_", "-").lower(): each.version for each in metadata.distributions() if each.name}
    versions = {"python": platform.python_version(), "system": platform.platform()}
    versions |= {name: installed[name] for name in _PACKAGES.split() if name in installed}
    versions["torch"] = str(torch.__version__)  # with its build, which its package may leave out
    plugins = {each.package for each in registry().plugins} - {"lora-kit"}
    builds = {"cuda": torch.version.cuda, "rocm": torch.version.hip}
    return {
        "versions": versions | {name: version for name, version in builds.items() if version},
        "plugins": {name: installed.get(name.replace("_", "-").lower()) for name in sorted(plugins)},
        "problems": [*registry().problems, *filter(None, [unusable_gpu()])],
        "devices": _devices(),
        "device": str(device),
        "dtype": dtype_name(dtype),
        "kernels": kernels_type().trials(device, dtype),
    }


def _devices() -> dict[str, str]:
    names = {"cpu": f"{platform.machine()}, {os.cpu_count()} threads"}
    kind = torch.accelerator.current_accelerator(check_available=True)
    for index in range(torch.accelerator.device_count() if kind else 0):
        names[f"{kind}:{index}"] = str(kind)
        if str(kind) == "cuda":
            major, minor = torch.cuda.get_device_capability(index)
            names[f"cuda:{index}"] = f"{torch.cuda.get_device_name(index)}, capability {major}.{minor}"
    return {name: f"{what}, {_room(torch.device(name))}" for name, what in names.items()}


def _room(device: torch.device) -> str:
    try:
        return f"{size_text(free_memory(device))} free"
    except RuntimeError as error:  # a GPU that is full, or that another program has to itself
        return f"not usable ({one_line(error)[:200]})"
