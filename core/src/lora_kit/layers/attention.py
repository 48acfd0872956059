"""Attention over a packed batch, with no mask and in memory linear in its length."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lora_kit.devices import product_dtype
from lora_kit.layers.attention_kernels import Bounds, load_kernel
from lora_kit.layers.batch import Batch, Span

_GATHERED_KEYS = 1 << 16  # the most that one call copies together, unless a single span has more


class _Call:
    """Consecutive spans that one kernel call serves."""

    def __init__(self, spans: Sequence[Span], kernel: str, device: torch.device) -> None:
        self.queries = slice(spans[0].queries.start, spans[-1].queries.stop)
        self.causal = spans[0].causal
        parts = [part for span in spans for part in span.keys if part]
        self.keys: slice | Tensor = slice(parts[0].start, parts[-1].stop)
        if any(before.stop != after.start for before, after in itertools.pairwise(parts)):
            self.keys = torch.from_numpy(np.concatenate([np.arange(part.start, part.stop) for part in parts])).to(
                device
            )
        self.kernel = None if kernel == "sdpa" else load_kernel(kernel)
        if self.kernel:
            counts = [len(span.queries) for span in spans], [span.key_count for span in spans]
            starts = (torch.tensor([0, *itertools.accumulate(c)], dtype=torch.int32, device=device) for c in counts)
            self.bounds = Bounds(next(starts), next(starts), max(counts[0]), max(counts[1]))

    def inputs(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        dtype = torch.float32 if query.is_cpu and torch.is_grad_enabled() else product_dtype(query)
        return [query[self.queries].to(dtype), key[self.keys].to(dtype), value[self.keys].to(dtype)]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if self.kernel:
            return self.kernel(query, key, value, self.bounds, self.causal)
        queries, keys = len(query), len(key)
        mask = None
        if self.causal and 1 < queries < keys:  # PyTorch's causal flag aligns the first query and key, not the last
            mask = torch.ones(queries, keys, dtype=torch.bool, device=query.device).tril(keys - queries)
        if not query.is_cpu:  # there, grouped heads can select the kernel that stores every score
            key, value = (t.repeat_interleave(query.shape[1] // t.shape[1], dim=1) for t in (key, value))
        query, key, value = (t.transpose(0, 1)[None] for t in (query, key, value))  # [1, heads, length, size]
        output = F.scaled_dot_product_attention(
            query, key, value, attn_mask=mask, is_causal=self.causal and queries == keys, enable_gqa=query.is_cpu
        )
        return output[0].transpose(0, 1)


def _plan_calls(spans: Sequence[Span], kernel: str, device: torch.device) -> list[_Call]:
    if kernel == "sdpa":
        return [_Call([span], kernel, device) for span in spans]
    if all(span.keys == (span.queries,) and span.causal == spans[0].causal for span in spans):
        return [_Call(spans, kernel, device)]
    groups: list[list[Span]] = []
    keys = 0
    for span in spans:
        keys += span.key_count
        if not groups or keys > _GATHERED_KEYS or span.causal != groups[-1][0].causal:
            groups.append([])
            keys = span.key_count
        groups[-1].append(span)
    return [_Call(group, kernel, device) for group in groups]


class _AttendByCalls(torch.autograd.Function):
    """Runs the calls in turn and again in the backward pass, so that their copies of the keys are never all alive."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, calls: list[_Call]) -> Tensor:
        ctx.save_for_backward(query, key, value)
        ctx.calls = calls
        output = query.new_empty(query.shape)
        for call in calls:
            output[call.queries] = call(*call.inputs(query, key, value))
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value = (saved.detach() for saved in ctx.saved_tensors)
        grad_query = query.new_empty(query.shape)
        totals = [t.new_zeros(t.shape, dtype=torch.float32) for t in (key, value)]  # many spans add to one key
        for call in ctx.calls:
            with torch.enable_grad():
                inputs = [t.requires_grad_() for t in call.inputs(query, key, value)]
                output = call(*inputs)
            grad_query[call.queries], *parts = torch.autograd.grad(output, inputs, grad[call.queries].to(output.dtype))
            for total, part in zip(totals, parts, strict=True):
                if isinstance(call.keys, slice):
                    total[call.keys] += part
                else:
                    total.index_add_(0, call.keys, part.float())
        return grad_query, totals[0].to(key.dtype), totals[1].to(value.dtype), None


class PackedAttention(nn.Module):
    """softmax(q k / sqrt(size)) v within each span of a batch. Key heads may be fewer than query heads."""

    def __init__(self, kernel: str = "sdpa") -> None:
        super().__init__()
        self.kernel = kernel

    def forward(self, query: Tensor, key: Tensor, value: Tensor, batch: Batch) -> Tensor:
        """query [tokens, heads, size]; key, value [tokens, key heads, size] -> [tokens, heads * size]"""
        if batch.cache:
            key, value = batch.cache.update(self, batch.slots, key, value)
        if self.kernel not in batch.memo:
            batch.memo[self.kernel] = _plan_calls(batch.spans, self.kernel, query.device)
        calls = batch.memo[self.kernel]
        if len(calls) == 1 and calls[0].kernel and isinstance(calls[0].keys, slice):
            return calls[0](query, key[calls[0].keys], value[calls[0].keys]).flatten(1)
        return _AttendByCalls.apply(query, key, value, calls).flatten(1)
