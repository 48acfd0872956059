"""`doctor`: what is installed, which devices there are, and whether each kernel works on one of them."""

import functools
import importlib.util
import os
import platform
from importlib import metadata
from typing import Any

import numpy as np
import torch

from lora_kit.batch import Segment, dense_mask, pack, pattern_spans
from lora_kit.common import size_text
from lora_kit.common.devices import choose_device, choose_dtype, dtype_name, free_memory, unusable_gpu
from lora_kit.common.errors import one_line
from lora_kit.layers import NF4Weight, PackedAttention, attention_kernels, grouped_products
from lora_kit.layers.few_rows import try_fused_nf4
from lora_kit.layers.products import multiply
from lora_kit.layers.trials import problem_with, random_inputs
from lora_kit.network import kernels
from lora_kit.plugin.registry import registry
from lora_kit.settings import ModelSettings

_PACKAGES = (
    "lora-kit",
    "torch",
    "transformers",
    "peft",
    "triton",
    "bitsandbytes",
    "flash-attn",
    "flash-attn-3",
    "flash-attn-4",
)
_HEAD_SIZE = 128  # as nearly every model's


def diagnose(device_name: str = "auto", dtype_choice: str = "auto") -> dict[str, Any]:
    """What `lora-kit doctor --json` prints. Each of the `kernels` has passed, has failed or is unavailable."""
    device = choose_device(device_name)
    dtype = choose_dtype(ModelSettings(dtype=dtype_choice).dtype, device)
    installed = {each.name.replace("_", "-").lower(): each.version for each in metadata.distributions() if each.name}
    versions = {"python": platform.python_version(), "system": platform.platform()}
    versions |= {name: installed[name] for name in _PACKAGES if name in installed}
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
        "kernels": _kernels(device, dtype),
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
        return f"not usable ({_brief(error)})"


def _kernels(device: torch.device, dtype: torch.dtype) -> list[dict[str, Any]]:
    try:
        return [*_attention(device, dtype), *_others(device, dtype)]
    except RuntimeError as error:  # such as a PyTorch that was not built for this GPU
        return [_row("the plain path", None, _brief(error), True)]


def _brief(error: Exception) -> str:
    return one_line(error)[:200]


def _attention(device: torch.device, dtype: torch.dtype) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = []
    for name in (*attention_kernels.KERNELS, "sdpa"):
        obstacle = None if name == "sdpa" else attention_kernels.obstacle(name, device, dtype, _HEAD_SIZE)
        problem = None if obstacle else _try_attention(name, device, dtype)
        is_chosen = (name == "sdpa" or not (obstacle or problem)) and not any(row["chosen"] for row in rows)
        rows.append(_row(f"attention: {name}", obstacle, problem, is_chosen))
    return rows


def _try_attention(name: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """The trial that loading makes, then a packed batch of every pattern against one dense mask."""
    ids = np.arange(70)
    segments = [Segment(ids, ids, ids, pattern_spans(each, 70, 32)) for each in ("full", "causal", "block-causal")]
    batch = pack(segments).to(device)
    mask = dense_mask(batch.spans, 210, 210).to(device)

    def plain(*inputs: torch.Tensor) -> torch.Tensor:
        query, key, value = inputs  # [tokens, heads, size]
        scores = torch.einsum("qhd,khd->hqk", query, key).masked_fill(~mask, -torch.inf) / _HEAD_SIZE**0.5
        return torch.einsum("hqk,khd->qhd", scores.softmax(-1), value).flatten(1)

    first = None if name == "sdpa" else attention_kernels.try_kernel(name, device, dtype, _HEAD_SIZE)
    inputs = random_inputs(device, dtype, *[(210, 2, _HEAD_SIZE)] * 3)
    return first or problem_with(functools.partial(PackedAttention(name), batch=batch), plain, inputs)


def _others(device: torch.device, dtype: torch.dtype) -> list[dict[str, Any]]:
    no_gpu = None if kernels.is_gpu(device) else "it needs a CUDA device"
    no_nf4 = None if importlib.util.find_spec("bitsandbytes") else "bitsandbytes is not installed"
    no_triton = no_gpu or (None if importlib.util.find_spec("triton") else "Triton is not installed")
    nf4 = None if no_nf4 else _try_nf4(device, dtype)
    fused = None if no_triton else kernels.try_fused(device, dtype)
    triton = None if no_triton else kernels.try_triton(device, dtype, quantized=not (no_nf4 or nf4))
    takes_triton = not (no_triton or triton or grouped_products.has_native_kernel(device, dtype))
    takes_triton = takes_triton and grouped_products.is_faster(
        grouped_products.triton_kernel(device, dtype), device, dtype
    )
    no_fused_nf4 = no_nf4 or no_gpu
    fused_nf4 = None if no_fused_nf4 else nf4 or try_fused_nf4(device, dtype)
    own = grouped_products.try_kernel(grouped_products.TORCH, device, dtype, quantized=False)
    return [
        _row("fused kernels", no_triton, fused, not (no_triton or fused)),
        _row("experts: Triton", no_triton, triton, takes_triton),
        _row("experts: PyTorch", None, own, not takes_triton),
        _row("nf4", no_nf4, nf4, not no_nf4),
        _row("nf4: fused products", no_fused_nf4, fused_nf4, not (no_fused_nf4 or fused_nf4)),
    ]


def _try_nf4(device: torch.device, dtype: torch.dtype) -> str | None:
    """On a matrix of values that four bits hold exactly."""
    try:
        weight = NF4Weight((32, 64), dtype, device)
        matrix = torch.stack([weight.code().repeat(4).roll(row) * (row + 1) for row in range(32)])
        weight.store(matrix)
    except Exception as error:  # a build for another CUDA can raise anything
        return f"quantising failed ({_brief(error)})"
    inputs = random_inputs(device, dtype, (9, 64))
    return problem_with(lambda x: multiply(x, weight), lambda x: x @ matrix.T, inputs, backward=False)


def _row(kernel: str, obstacle: str | None, problem: str | None, chosen: bool) -> dict[str, Any]:
    status = "unavailable" if obstacle else "failed" if problem else "passed"
    return {"kernel": kernel, "status": status, "chosen": chosen, "reason": obstacle or problem}
