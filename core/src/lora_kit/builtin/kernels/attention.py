"""The variable-length attention kernels, and the choice among them."""

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lora_kit.builtin.kernels.trials import problem_with, random_inputs
from lora_kit.commands import LoraKitError, log

KERNELS = ("flash3", "flash4", "flash2", "varlen")  # in the order of preference
_FLASH_MODULES = {
    "flash4": ("flash_attn.cute",),
    "flash3": ("flash_attn_3.flash_attn_interface", "flash_attn_interface"),
    "flash2": ("flash_attn",),
}
Bounds = tuple[Tensor, Tensor, int, int]  # as `Kernels.attention` describes them
Kernel = Callable[[Tensor, Tensor, Tensor, Bounds, bool], Tensor]


def choose_kernel(wanted: str, device: torch.device, dtype: torch.dtype, head_size: int) -> str:
    """The kernel to use: `wanted`, or for auto the first that passes a trial call, and else sdpa."""
    for name in KERNELS if wanted == "auto" else {wanted} - {"sdpa"}:
        known = obstacle(name, device, dtype, head_size)
        if not (problem := known or try_kernel(name, device, dtype, head_size)):
            return name
        if wanted != "auto":
            raise LoraKitError(f"--attention {wanted} is unavailable: {problem}. Fix that, or use --attention auto.")
        if not known:
            log.warning(f"{name} attention is not used: {problem}. `lora-kit doctor` says more.")
    return "sdpa"


def obstacle(name: str, device: torch.device, dtype: torch.dtype, head_size: int) -> str | None:
    """Why a kernel is not even tried. On the wrong GPU, some end the process in place of raising an error."""
    if device.type != "cuda":
        return "it needs a CUDA device"
    if dtype not in (torch.bfloat16, torch.float16):
        return "it needs --dtype bf16 or fp16"
    if head_size > 256 or head_size % 8:
        return "it needs a head size that is a multiple of 8, up to 256"
    generation = torch.cuda.get_device_capability(device)[0]
    if torch.version.hip:  # which also calls itself CUDA, and counts its generations otherwise
        if name in ("flash3", "flash4"):
            return "it needs an NVIDIA GPU"
    elif name == "flash3" and generation != 9:
        return "it needs a Hopper GPU"
    elif generation < (9 if name == "flash4" else 8):
        return f"it needs {'a Hopper' if name == 'flash4' else 'an Ampere'} GPU or a later one"
    try:
        load_kernel(name)
    except Exception as error:  # a build for another PyTorch or CUDA can raise anything
        return f"it is not installed, or was built for another PyTorch ({error})"
    return None


def try_kernel(name: str, device: torch.device, dtype: torch.dtype, head_size: int) -> str | None:
    """Two sequences with grouped heads, one with more keys than queries: open, and then causal."""
    queries, keys = (130, 7), (130, 20)
    starts = (torch.tensor([0, each[0], sum(each)], dtype=torch.int32, device=device) for each in (queries, keys))
    bounds, kernel = (next(starts), next(starts), 130, 130), load_kernel(name)

    def candidate(*inputs: Tensor) -> Tensor:
        query, key, value = inputs
        return torch.stack([kernel(query, key, value, bounds, causal) for causal in (False, True)])

    def plain(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        blocks = [torch.ones(size, device=device) for size in zip(queries, keys, strict=True)]
        causal = [block.tril(block.shape[1] - block.shape[0]) for block in blocks]
        masks = torch.stack([torch.block_diag(*blocks), torch.block_diag(*causal)]).log()[:, None]  # [2, 1, q, k]
        scores = torch.einsum("qhd,khd->hqk", query, key.repeat_interleave(2, dim=1)) / head_size**0.5
        return torch.einsum("chqk,khd->cqhd", (scores + masks).softmax(-1), value.repeat_interleave(2, dim=1))

    shapes = (sum(queries), 4, head_size), *[(sum(keys), 2, head_size)] * 2
    return problem_with(candidate, plain, random_inputs(device, dtype, *shapes))


def load_kernel(name: str) -> Kernel:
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
    names = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")  # their places differ by version

    def kernel(query: Tensor, key: Tensor, value: Tensor, bounds: Bounds, causal: bool) -> Tensor:
        output = function(query, key, value, **dict(zip(names, bounds, strict=True)), causal=causal)
        return output[0] if isinstance(output, tuple) else output  # some add the log-sum-exp

    return kernel


def _torch_kernel() -> Kernel:
    from torch.nn.attention.varlen import varlen_attn

    def kernel(query: Tensor, key: Tensor, value: Tensor, bounds: Bounds, causal: bool) -> Tensor:
        # A window that hides nothing keeps torch 2.14 from calling cuDNN, which builds a plan for each new shape.
        longest = max(bounds[2:])
        options: dict[str, Any] = {"window_size": (-1, 0) if causal else (longest, longest)}
        if (group := query.shape[1] // key.shape[1]) > 1:
            if _knows_groups(varlen_attn):
                options["enable_gqa"] = True
            else:
                key, value = key.repeat_interleave(group, dim=1), value.repeat_interleave(group, dim=1)
        output = varlen_attn(query, key, value, *bounds, **options)
        assert isinstance(output, Tensor)
        return output

    return kernel


@functools.cache
def _knows_groups(function: Callable[..., object]) -> bool:
    return "enable_gqa" in inspect.signature(function).parameters
