"""Attention over a packed batch, with no mask and in memory linear in its length."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lora_kit.batch import Batch
from lora_kit.common.devices import cast, product_dtype
from lora_kit.layers.attention_calls import GATHERED_KEYS, SMALLEST_BLOCK, Call, VariableLengthCall, plan_calls


def _keys(call: Call, key: Tensor, value: Tensor, dtype: torch.dtype) -> list[Tensor]:
    keys = call.keys
    return [cast(t[keys] if isinstance(keys, slice) else t.index_select(0, keys), dtype) for t in (key, value)]


def _inputs(call: Call, query: Tensor, key: Tensor, value: Tensor, dtype: torch.dtype) -> list[Tensor]:
    return [cast(query[call.queries], dtype), *_keys(call, key, value, dtype)]


_cudnn_switch = threading.RLock()  # it is one for all threads, which could otherwise leave it off


@contextlib.contextmanager
def _without_cudnn() -> Iterator[None]:
    """On an H100 or B200 PyTorch prefers cuDNN, which builds a plan for each new shape. Ours all differ."""
    with _cudnn_switch:
        before = torch.backends.cuda.cudnn_sdp_enabled()
        torch.backends.cuda.enable_cudnn_sdp(False)
        try:
            yield
        finally:
            torch.backends.cuda.enable_cudnn_sdp(before)


def _attend(query: Tensor, key: Tensor, value: Tensor, calls: list[Call]) -> Tensor:
    dtype = product_dtype(query)
    with _without_cudnn():
        if len(calls) == 1:
            return cast(calls[0](cast(query, dtype), *_keys(calls[0], key, value, dtype)), query.dtype)
        output = query.new_empty(query.shape)
        for call in calls:
            output[call.queries] = call(*_inputs(call, query, key, value, dtype))
    return output


class _AttendByCalls(torch.autograd.Function):
    """Runs the calls in turn and again in the backward pass, so that their copies of the keys are never all alive."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, calls: list[Call]) -> Tensor:
        ctx.save_for_backward(query, key, value)
        ctx.calls = calls
        return _attend(query, key, value, calls).contiguous()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value = (saved.detach() for saved in ctx.saved_tensors)
        grad_query = query.new_empty(query.shape)
        totals = [t.new_zeros(t.shape, dtype=torch.float32) for t in (key, value)]  # many spans add to one key
        dtype = torch.float32 if query.is_cpu else query.dtype  # a CPU's 16-bit backward kernel is the slower one
        for call in ctx.calls:
            with torch.enable_grad(), _without_cudnn():
                inputs = [t.requires_grad_() for t in _inputs(call, query, key, value, dtype)]
                output = call(*inputs)
            grad_query[call.queries], *parts = torch.autograd.grad(output, inputs, grad[call.queries].to(output.dtype))
            for total, part in zip(totals, parts, strict=True):
                if isinstance(call.keys, slice):
                    total[call.keys] += part
                else:
                    total.index_add_(0, call.keys, part.float())
        return grad_query, totals[0].to(key.dtype), totals[1].to(value.dtype), None


class PackedAttention(nn.Module):
    """softmax(q k scale) v within each span of a batch. Key heads may be fewer than query heads.

    `scale` is 1 / sqrt(size) unless given. With a `window`, a causal query sees that many keys, its own included, and
    the queries of any other span see one another and the `window` - 1 keys before them.
    """

    gathered_keys, smallest_block = GATHERED_KEYS, SMALLEST_BLOCK
    """For estimating memory: the most keys that a call copies, and the least queries that get a copy on a GPU."""

    def __init__(self, kernel: str = "sdpa", *, window: int | None = None, scale: float | None = None) -> None:
        super().__init__()
        self.kernel, self.window, self.scale = kernel, window, scale

    def forward(self, query: Tensor, key: Tensor, value: Tensor, batch: Batch) -> Tensor:
        """query [tokens, heads, size]; key, value [tokens, key heads, size] -> [tokens, heads * size]"""
        if batch.cache:
            key, value = batch.cache.update(self, batch.slots, key, value)
        if self.scale is not None:
            query = query * (self.scale * query.shape[-1] ** 0.5)  # every kernel divides by that root
        if batch.attend and not self.window:
            with _without_cudnn():
                return batch.attend(query, key, value).flatten(1)
        if (plan := self.window or self.kernel) not in batch.memo:
            batch.memo[plan] = plan_calls(batch.spans, self.kernel, query.device, self.window)
        calls = batch.memo[plan]
        if not torch.is_grad_enabled():
            return _attend(query, key, value, calls).flatten(1)
        if len(calls) == 1 and isinstance(calls[0], VariableLengthCall) and isinstance(calls[0].keys, slice):
            return calls[0](query, key[calls[0].keys], value[calls[0].keys]).flatten(1)
        return _AttendByCalls.apply(query, key, value, calls).flatten(1)
