"""Splits a batch's spans among kernel calls."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from lora_kit.layers.attention_kernels import Bounds, load_kernel
from lora_kit.layers.batch import Span

_GATHERED_KEYS = 1 << 16  # the most that a variable-length call copies together, unless a single span has more
_PADDED_KEYS = 1 << 12  # the same for a padded call, which copies every head in float32 on a CPU
_SPARE_SCORES = 1 << 13  # computing this many padded scores costs about as much as one more call


class Call(Protocol):
    """Serves consecutive spans."""

    queries: slice
    keys: slice | Tensor

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Given its own `queries` and `keys` of each, [count, heads, size], the output for those queries."""


def plan_calls(spans: Sequence[Span], kernel: str, device: torch.device, window: int | None = None) -> list[Call]:
    """Only sdpa takes a `window`."""
    assert kernel == "sdpa" or not window
    spans = [piece for span in spans for piece in _within(span, window)] if window else spans
    groups = [[spans[0]]]
    if kernel != "sdpa" and all(span.keys == (span.queries,) and span.causal == spans[0].causal for span in spans):
        return [VariableLengthCall(spans, kernel, device)]  # nothing to copy, so no limit
    for span in spans[1:]:
        if (_pads_well if kernel == "sdpa" else _gathers_well)([*groups[-1], span]):
            groups[-1].append(span)
        else:
            groups.append([span])
    return [
        PaddedCall(group, device, window) if kernel == "sdpa" else VariableLengthCall(group, kernel, device)
        for group in groups
    ]


def _within(span: Span, window: int) -> Iterator[Span]:
    """The span, or pieces of a causal one, without the keys that the window hides from all of their queries."""
    count, before = len(span.queries), span.key_count - len(span.queries)
    step = window if span.causal else count
    offsets = list(itertools.accumulate(map(len, span.keys), initial=0))
    for first in range(0, count, step):
        start, stop = before + first - (window - 1), before + min(first + step, count)
        keys = (part[max(start - at, 0) : max(stop - at, 0)] for part, at in zip(span.keys, offsets, strict=False))
        yield Span(span.queries[first : first + step], tuple(filter(None, keys)), span.causal)


def _gathers_well(spans: list[Span]) -> bool:
    return spans[0].causal == spans[-1].causal and sum(span.key_count for span in spans) <= _GATHERED_KEYS


def _pads_well(spans: list[Span]) -> bool:
    queries, keys = [len(span.queries) for span in spans], [span.key_count for span in spans]
    spare = len(spans) * max(queries) * max(keys) - sum(q * k for q, k in zip(queries, keys, strict=True))
    return spare <= _SPARE_SCORES and len(spans) * max(keys) <= _PADDED_KEYS


def _key_rows(span: Span) -> NDArray[np.int64]:
    return np.concatenate([np.arange(part.start, part.stop) for part in span.keys])


def _selector(rows: NDArray[np.int64], device: torch.device) -> slice | Tensor:
    """A slice where one will do, since it copies nothing."""
    return slice(int(rows[0]), int(rows[-1]) + 1) if (np.diff(rows) == 1).all() else torch.from_numpy(rows).to(device)


class VariableLengthCall:
    def __init__(self, spans: Sequence[Span], kernel: str, device: torch.device) -> None:
        self.queries = slice(spans[0].queries.start, spans[-1].queries.stop)
        self.keys = _selector(np.concatenate([_key_rows(span) for span in spans]), device)
        counts = [len(span.queries) for span in spans], [span.key_count for span in spans]
        starts = (torch.tensor([0, *itertools.accumulate(each)], dtype=torch.int32, device=device) for each in counts)
        self._bounds = Bounds(next(starts), next(starts), max(counts[0]), max(counts[1]))
        self._kernel, self._causal = load_kernel(kernel), spans[0].causal

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return self._kernel(query, key, value, self._bounds, self._causal)


class PaddedCall:
    """One span, or several short ones of about one size, for PyTorch's fixed-length attention."""

    def __init__(self, spans: Sequence[Span], device: torch.device, window: int | None = None) -> None:
        self.queries = slice(spans[0].queries.start, spans[-1].queries.stop)
        self._count = len(spans)
        queries, keys = torch.tensor([[len(span.queries), span.key_count] for span in spans]).T[..., None, None]
        rows, columns = torch.arange(int(queries.max()))[:, None], torch.arange(int(keys.max()))
        padded = [np.pad(_key_rows(span), (0, len(columns) - span.key_count), mode="edge") for span in spans]
        self.keys = _selector(np.concatenate(padded), device)
        self._pad = self._unpad = self._mask = None
        if (queries < len(rows)).any():
            self._pad = (queries.cumsum(0) - queries + rows.minimum(queries - 1)).flatten().to(device)
            self._unpad = (rows < queries).flatten().nonzero()[:, 0].to(device)
        causal = torch.tensor([span.causal for span in spans])[:, None, None]
        # PyTorch's causal flag aligns the first query with the first key, and a span's aligns the last.
        self._is_causal = bool((causal & (queries == keys)).all()) and len(columns) <= (window or len(columns))
        if not self._is_causal and (causal.any() or (keys < len(columns)).any()):
            limit = torch.where(causal, rows + keys - queries + 1, keys).minimum(keys) if causal.any() else keys
            seen = (columns < limit) & (~causal | (columns >= limit - window)) if window else columns < limit
            self._mask = seen[:, None].to(device)  # [spans, 1, queries or 1, keys]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if self._pad is not None:
            query = query.index_select(0, self._pad)
        if not query.is_cpu:  # there, grouped heads can select the kernel that stores every score
            key, value = (t.repeat_interleave(query.shape[1] // t.shape[1], dim=1) for t in (key, value))
        query, key, value = (t.unflatten(0, (self._count, -1)).transpose(1, 2) for t in (query, key, value))
        output = F.scaled_dot_product_attention(  # [spans, heads, queries, size]
            query, key, value, attn_mask=self._mask, is_causal=self._is_causal, enable_gqa=query.is_cpu
        )
        output = output.transpose(1, 2).flatten(0, 1)
        return output if self._unpad is None else output.index_select(0, self._unpad)
