"""The variable-length attention kernels, and the choice among them."""

import importlib
import inspect
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from lora_kit.common import LoraKitError

_FLASH_MODULES = {"flash3": ("flash_attn_3.flash_attn_interface", "flash_attn_interface"), "flash2": ("flash_attn",)}


class Bounds(NamedTuple):
    """Where each sequence of a variable-length call starts, and the longest."""

    query_starts: Tensor  # [sequences + 1], int32
    key_starts: Tensor  # [sequences + 1], int32
    longest_query: int
    longest_key: int


Kernel = Callable[[Tensor, Tensor, Tensor, Bounds, bool], Tensor]


def choose_kernel(wanted: str, device: torch.device, dtype: torch.dtype, head_size: int) -> str:
    """The kernel to use: `wanted`, or for auto the first of flash3, flash2, varlen and sdpa that can run."""
    if wanted == "auto":
        usable = (name for name in ("flash3", "flash2", "varlen") if not _obstacle(name, device, dtype, head_size))
        return next(usable, "sdpa")
    if wanted != "sdpa" and (obstacle := _obstacle(wanted, device, dtype, head_size)):
        raise LoraKitError(f"--attention {wanted} is unavailable: {obstacle}. Fix that, or use --attention auto.")
    return wanted


def _obstacle(name: str, device: torch.device, dtype: torch.dtype, head_size: int) -> str | None:
    if device.type != "cuda":
        return "it needs a CUDA device"
    if dtype not in (torch.bfloat16, torch.float16):
        return "it needs --dtype bf16 or fp16"
    if head_size > 256 or head_size % 8:
        return "it needs a head size that is a multiple of 8, up to 256"
    generation = torch.cuda.get_device_capability(device)[0]
    if name == "flash3" and generation != 9:
        return "it needs a Hopper GPU"
    if generation < 8:
        return "it needs an Ampere GPU or a later one"
    try:
        load_kernel(name)
    except ImportError as error:
        return f"it is not installed, or was built for another PyTorch ({error})"
    return None


def load_kernel(name: str) -> Kernel:
    """A function of query [tokens, heads, size], key and value [keys, key heads, size], bounds and a causal flag."""
    if name == "varlen":
        return _torch_kernel()
    *preferred, last = _FLASH_MODULES[name]
    for module in preferred:
        try:
            return _flash_kernel(importlib.import_module(module).flash_attn_varlen_func)
        except ImportError:
            continue
    return _flash_kernel(importlib.import_module(last).flash_attn_varlen_func)


def _flash_kernel(function: Callable[..., Tensor]) -> Kernel:
    def kernel(query: Tensor, key: Tensor, value: Tensor, bounds: Bounds, causal: bool) -> Tensor:
        output = function(query, key, value, *bounds, causal=causal)
        return output[0] if isinstance(output, tuple) else output  # early flash-attn 3 adds the log-sum-exp

    return kernel


def _torch_kernel() -> Kernel:
    from torch.nn.attention.varlen import varlen_attn

    knows_groups = "enable_gqa" in inspect.signature(varlen_attn).parameters

    def kernel(query: Tensor, key: Tensor, value: Tensor, bounds: Bounds, causal: bool) -> Tensor:
        options: dict = {"window_size": (-1, 0) if causal else (-1, -1)}
        if (group := query.shape[1] // key.shape[1]) > 1:
            if knows_groups:
                options["enable_gqa"] = True
            else:
                key, value = key.repeat_interleave(group, dim=1), value.repeat_interleave(group, dim=1)
        output = varlen_attn(query, key, value, *bounds, **options)
        assert isinstance(output, Tensor)
        return output

    return kernel
