"""A batch in tensors of fixed sizes that never move, so that its pass can be captured once and replayed."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lora_kit.batch import Batch, KeyValueCache, Segment
from lora_kit.layers.attention_calls import attend_padded, key_rows, key_runs
from lora_kit.layers.attention_kernels import KERNELS
from lora_kit.layers.stacking import stacked_places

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
        keys = max(sum(map(len, key_runs(segment.spans))) for segment in segments)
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
        self._cache, self._lengths = cache, [tokens] * 6 + [sequences * queries, sequences * keys]
        self._numbers = torch.zeros(sum(self._lengths), dtype=torch.int64, device=device)  # one copy fills them all
        *by_token, self._pad, self.keys = self._numbers.split(self._lengths)
        self._ids, self._positions, self._slots, self.places, self.stacked, self._unpad = by_token
        self._seen = torch.zeros(sequences, 1, queries, keys, dtype=torch.bool, device=device)
        self._rows, self.queries = torch.arange(tokens, device=device), slice(0, tokens)
        self._masks: dict[int, Tensor] = {}

    def batch(self) -> Batch:
        """For one run of the model. Its rows are all its tokens."""
        self._masks = {}
        spans: Any = _HiddenSpans()
        plans: dict[object, Any] = {kernel: [self] for kernel in (*KERNELS, "sdpa")}
        return Batch(self._ids, self._positions, self._rows, spans, self._slots, self._cache, plans)

    def load(self, segments: Sequence[Segment], places: NDArray[np.int64]) -> NDArray[np.int64]:
        """Take a pass's segments, and each token's adapter as its place. Returns the rows that they want."""
        tokens, sequences, queries, keys = self.sizes
        starts = np.cumsum([0, *(len(segment.ids) for segment in segments)])
        pad, gathered = np.zeros((sequences, queries), np.int64), np.zeros((sequences, keys), np.int64)
        seen, by_token = np.zeros((sequences, queries, keys), np.bool_), []
        seen[..., 0] = True  # a spare query must see something
        for at, (segment, start, stacked) in enumerate(zip(segments, starts, stacked_places(segments), strict=False)):
            own, columns = np.arange(len(segment.ids)), _mark(segment, seen[at])
            columns += segment.cache_start if self._cache else start
            pad[at, : len(own)], gathered[at], gathered[at, : len(columns)] = start + own, columns[0], columns
            adapters = places[start + own], np.full(len(own), stacked)
            by_token.append([segment.ids, segment.positions, segment.cache_slots, *adapters, at * queries + own])
        numbers = np.concatenate(by_token, axis=1)[:, np.pad(np.arange(starts[-1]), (0, tokens - starts[-1]))]
        flat = np.concatenate([numbers.ravel(), pad.ravel(), gathered.ravel()], dtype=np.int64)
        self._numbers.copy_(torch.from_numpy(flat), non_blocking=True)
        self._seen.copy_(torch.from_numpy(seen)[:, None], non_blocking=True)
        return np.concatenate([segment.rows + start for segment, start in zip(segments, starts, strict=False)])

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """As an attention call: query [tokens, heads, size], key and value [sequences * keys, key heads, size]."""
        (_, sequences, queries, _), (_, heads, size), key_heads = self.sizes, query.shape, key.shape[1]
        group = heads // key_heads  # as many queries of one head, so that each key is read once
        if group not in self._masks:
            seen = self._seen.repeat_interleave(group, dim=2)
            self._masks[group] = torch.zeros_like(seen, dtype=query.dtype).masked_fill_(~seen, -torch.inf)
        folded = query.index_select(0, self._pad).view(-1, key_heads, group, size).transpose(1, 2).flatten(0, 1)
        output = attend_padded(folded, key, value, sequences, self._masks[group], False)
        by_query = output.view(sequences * queries, group, key_heads, size).transpose(1, 2)
        return by_query.index_select(0, self._unpad).flatten(1, 2)


def _mark(segment: Segment, seen: NDArray[np.bool_]) -> NDArray[np.int64]:
    """Returns the keys that any of its queries sees, and marks in seen [queries, keys] which each one does."""
    columns = key_rows(key_runs(segment.spans))
    seen[: len(segment.ids)] = False
    for span in segment.spans:
        own = np.searchsorted(columns, key_rows(span.keys))
        visible = np.tri(len(span.queries), len(own), len(own) - len(span.queries), np.bool_) if span.causal else True
        seen[span.queries.start : span.queries.stop, own] = visible
    return columns
