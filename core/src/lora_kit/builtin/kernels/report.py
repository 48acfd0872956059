"""For `doctor`: whether each kernel works on a device."""

import functools
import importlib.util
from typing import Any

import numpy as np
import torch

from lora_kit.builtin.kernels import attention, fused, grouped
from lora_kit.builtin.kernels.nf4 import try_fused_nf4, try_nf4
from lora_kit.builtin.kernels.trials import problem_with, random_inputs, summary_of
from lora_kit.layers import PackedAttention, Segment, Span, dense_mask, pack

_HEAD_SIZE = 128  # as nearly every model's


def try_all(device: torch.device, dtype: torch.dtype) -> list[dict[str, Any]]:
    try:
        return [*_attention(device, dtype), *_others(device, dtype)]
    except RuntimeError as error:  # such as a PyTorch that was not built for this GPU
        return [_row("the plain path", None, summary_of(error), True)]


def _attention(device: torch.device, dtype: torch.dtype) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = []
    for name in (*attention.KERNELS, "sdpa"):
        obstacle = None if name == "sdpa" else attention.obstacle(name, device, dtype, _HEAD_SIZE)
        problem = None if obstacle else _try_attention(name, device, dtype)
        is_chosen = (name == "sdpa" or not (obstacle or problem)) and not any(row["chosen"] for row in rows)
        rows.append(_row(f"attention: {name}", obstacle, problem, is_chosen))
    return rows


def _try_attention(name: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """The trial that loading makes, then a packed batch of every pattern against one dense mask."""
    ids = np.arange(70)
    whole, blocks = Span(range(70), (range(70),)), (range(32), range(32, 64), range(64, 70))
    patterns = (whole,), (whole._replace(causal=True),), tuple(Span(each, (range(each.stop),)) for each in blocks)
    segments = [Segment(ids, ids, ids, spans) for spans in patterns]
    batch = pack(segments).to(device)
    mask = dense_mask(batch.spans, 210, 210).to(device)

    def plain(*inputs: torch.Tensor) -> torch.Tensor:
        query, key, value = inputs  # [tokens, heads, size]
        scores = torch.einsum("qhd,khd->hqk", query, key).masked_fill(~mask, -torch.inf) / _HEAD_SIZE**0.5
        return torch.einsum("hqk,khd->qhd", scores.softmax(-1), value).flatten(1)

    first = None if name == "sdpa" else attention.try_kernel(name, device, dtype, _HEAD_SIZE)
    inputs = random_inputs(device, dtype, *[(210, 2, _HEAD_SIZE)] * 3)
    return first or problem_with(functools.partial(PackedAttention(name), batch=batch), plain, inputs)


def _others(device: torch.device, dtype: torch.dtype) -> list[dict[str, Any]]:
    no_gpu = None if device.type == "cuda" else "it needs a CUDA device"
    no_nf4 = None if importlib.util.find_spec("bitsandbytes") else "bitsandbytes is not installed"
    no_triton = no_gpu or (None if importlib.util.find_spec("triton") else "Triton is not installed")
    nf4 = None if no_nf4 else try_nf4(device, dtype)
    steps = None if no_triton else fused.try_steps(fused.compiled(), device, dtype)
    triton = None if no_triton else grouped.try_triton(device, dtype, quantized=not (no_nf4 or nf4))
    takes_triton = not (no_triton or triton or grouped.has_native_kernel(device, dtype))
    takes_triton = takes_triton and grouped.is_faster(grouped.triton_kernel(device, dtype), device, dtype)
    no_fused_nf4 = no_nf4 or no_gpu
    fused_nf4 = None if no_fused_nf4 else nf4 or try_fused_nf4(device, dtype)
    own = grouped.try_kernel(grouped.TORCH, device, dtype, quantized=False)
    return [
        _row("fused kernels", no_triton, steps, not (no_triton or steps)),
        _row("experts: Triton", no_triton, triton, takes_triton),
        _row("experts: PyTorch", None, own, not takes_triton),
        _row("nf4", no_nf4, nf4, not no_nf4),
        _row("nf4: fused products", no_fused_nf4, fused_nf4, not (no_fused_nf4 or fused_nf4)),
    ]


def _row(kernel: str, obstacle: str | None, problem: str | None, chosen: bool) -> dict[str, Any]:
    status = "unavailable" if obstacle else "failed" if problem else "passed"
    return {"kernel": kernel, "status": status, "chosen": chosen, "reason": obstacle or problem}
