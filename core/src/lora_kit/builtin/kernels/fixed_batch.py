"""A batch in tensors of fixed sizes that never move, so that its pass can be captured once and replayed."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from lora_kit.layers import Batch, KeyValueCache, Segment

_LEAST_KEYS = 256


class NotFixedError(Exception):
    """The model reads something of a batch that is not in its tensors, which a replay would not follow."""


class _HiddenSpans:
    def _refuse(self, *_: object) -> NoReturn:
        raise NotFixedError("its attention has a window, or its layers read a batch's spans")

    __iter__ = __len__ = __getitem__ = _refuse


class Sizes(NamedTuple):
    tokens: int
    sequences: int
    queries: int  # of each sequence
    keys: int  # of each sequence

    @classmethod
    def of(cls, segments: Sequence[Segment]) -> "Sizes":
        """The smallest that hold the segments."""
        lengths = [len(segment.ids) for segment in segments]
        keys = max(len(_seen_keys(segment)) for segment in segments)
        return cls(
            _next_size(sum(lengths)), _next_size(len(lengths)), _next_size(max(lengths)), _next_size(keys, _LEAST_KEYS)
        )


def _next_size(count: int, least: int = 1) -> int:
    """Two sizes to each doubling: 1, 2, 3, 4, 6, 8, 12 and so on."""
    step = 1 << max(0, (count - 1).bit_length() - 2)
    return max(least, math.ceil(count / step) * step)


class FixedBatch:
    """Spare tokens repeat the first, so they store its keys again, and need no slots of their own."""

    def __init__(self, sizes: Sizes, cache: KeyValueCache | None, device: torch.device) -> None:
        tokens, sequences, queries, keys = self.sizes = sizes
        self._cache, self._lengths = cache, [tokens] * 3 + [2 * tokens, tokens, sequences * queries, sequences * keys]
        self._numbers = torch.zeros(sum(self._lengths), dtype=torch.int64, device=device)  # one copy fills them all
        *by_token, self._pad, self._keys = self._numbers.split(self._lengths)
        self._ids, self._positions, self._slots, adapters, self._unpad = by_token
        self.adapters = adapters.view(2, tokens)
        self._seen = torch.zeros(sequences, 1, queries, keys, dtype=torch.bool, device=device)
        self._rows = torch.arange(tokens, device=device)
        self._masks: dict[int, Tensor] = {}

    def batch(self) -> Batch:
        """For one run of the model. Its rows are all its tokens."""
        self._masks = {}
        spans: Any = _HiddenSpans()
        return Batch(self._ids, self._positions, self._rows, spans, self._slots, self._cache, attend=self._attend)

    def load(self, segments: Sequence[Segment], adapters: NDArray[np.int64]) -> NDArray[np.int64]:
        """Take a pass's segments, and its `adapters` [2, tokens]. Returns the rows that they want."""
        tokens, sequences, queries, keys = self.sizes
        starts = np.cumsum([0, *(len(segment.ids) for segment in segments)])
        pad, gathered = np.zeros((sequences, queries), np.int64), np.zeros((sequences, keys), np.int64)
        seen, by_token = np.zeros((sequences, queries, keys), np.bool_), []
        seen[..., 0] = True  # a spare query must see something
        for at, (segment, start) in enumerate(zip(segments, starts, strict=False)):
            own, columns = np.arange(len(segment.ids)), _mark(segment, seen[at])
            columns += segment.cache_start if self._cache else start
            pad[at, : len(own)], gathered[at], gathered[at, : len(columns)] = start + own, columns[0], columns
            by_token.append(
                [segment.ids, segment.positions, segment.cache_slots, *adapters[:, start + own], at * queries + own]
            )
        numbers = np.concatenate(by_token, axis=1)[:, np.pad(np.arange(starts[-1]), (0, tokens - starts[-1]))]
        flat = np.concatenate([numbers.ravel(), pad.ravel(), gathered.ravel()], dtype=np.int64)
        self._numbers.copy_(torch.from_numpy(flat), non_blocking=True)
        self._seen.copy_(torch.from_numpy(seen)[:, None], non_blocking=True)
        return np.concatenate([segment.rows + start for segment, start in zip(segments, starts, strict=False)])

    def _attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """query [tokens, heads, size]; key, value [tokens or slots, key heads, size] -> [tokens, heads, size]"""
        (_, sequences, queries, _), (_, heads, size), key_heads = self.sizes, query.shape, key.shape[1]
        group = heads // key_heads  # as many queries of one head, so that each key is read once
        if group not in self._masks:
            seen = self._seen.repeat_interleave(group, dim=2)
            self._masks[group] = torch.zeros_like(seen, dtype=query.dtype).masked_fill_(~seen, -torch.inf)
        folded = query.index_select(0, self._pad).view(-1, key_heads, group, size).transpose(1, 2).flatten(0, 1)
        inputs = folded, key.index_select(0, self._keys), value.index_select(0, self._keys)
        padded = [each.view(sequences, -1, key_heads, size).transpose(1, 2) for each in inputs]
        output = F.scaled_dot_product_attention(padded[0], padded[1], padded[2], attn_mask=self._masks[group])
        by_query = output.transpose(1, 2).reshape(sequences * queries, group, key_heads, size).transpose(1, 2)
        return by_query.index_select(0, self._unpad).flatten(1, 2)


def _seen_keys(segment: Segment) -> NDArray[np.int64]:
    """Those that any of its queries sees, in order."""
    runs = [run for span in segment.spans for run in span.keys]
    seen = np.zeros(max(run.stop for run in runs), np.bool_)
    for run in runs:
        seen[run.start : run.stop] = True
    return np.flatnonzero(seen)


def _mark(segment: Segment, seen: NDArray[np.bool_]) -> NDArray[np.int64]:
    """Returns its `_seen_keys`, and marks in seen [queries, keys] which each one does."""
    columns = _seen_keys(segment)
    seen[: len(segment.ids)] = False
    for span in segment.spans:
        own = np.searchsorted(columns, np.concatenate([np.arange(run.start, run.stop) for run in span.keys]))
        visible = np.tri(len(span.queries), len(own), len(own) - len(span.queries), np.bool_) if span.causal else True
        seen[span.queries.start : span.queries.stop, own] = visible
    return columns
