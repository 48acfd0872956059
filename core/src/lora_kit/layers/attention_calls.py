"""Splits a batch's spans among kernel calls."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from lora_kit.batch import Span
from lora_kit.common.devices import to_device
from lora_kit.layers.kernels import kernels_type

GATHERED_KEYS = 1 << 16  # the most that a variable-length call copies together, unless a single span has more
_PADDED_KEYS = 1 << 12  # the same for a padded call, which copies every head in float32 on a CPU
_SPARE_SCORES = 1 << 13  # computing this many padded scores costs about as much as one more call
_BAND_SPARE_SCORES = {True: 1 << 15, False: 1 << 19}  # the same for a band, by whether it runs on a CPU
_KEPT_SCORES = 1 << 15  # the largest mask of a band that is kept for a whole pass
_FEW_QUERIES = 128  # for one sequence, as in decoding a block
SMALLEST_BLOCK = 16  # for a variable-length kernel, whose backward pass keeps room for 128 queries of each sequence
_FEW_KEYS = 1 << 14  # for one sequence. Up to this, a copy costs less than leaving a variable-length kernel


class Call(Protocol):
    """Serves consecutive spans."""

    queries: slice
    keys: slice | Tensor

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Given its own `queries` and `keys` of each, [count, heads, size], the output for those queries."""


def plan_calls(spans: Sequence[Span], kernel: str, device: torch.device, window: int | None = None) -> list[Call]:
    """Only sdpa takes a `window`."""
    assert kernel == "sdpa" or not window
    if window and any(span.key_count > window for span in spans):
        return _side_by_side([piece for span in spans for piece in _within(span, window)], kernel, device, window)
    if kernel != "sdpa" and all(span.keys == (span.queries,) and span.causal == spans[0].causal for span in spans):
        return [VariableLengthCall(spans, kernel, device)]  # nothing to copy, so no limit
    sequences = [list(own) for _, own in itertools.groupby(spans, lambda span: span.keys[0].start)]
    calls: list[Call] = []
    for in_bands, alike in itertools.groupby(sequences, lambda own: _suits_bands(own, kernel)):
        some = list(itertools.chain(*alike))
        calls += _bands(some, device) if in_bands else _side_by_side(some, kernel, device)
    return calls


def _suits_bands(spans: list[Span], kernel: str) -> bool:
    """For one sequence's spans."""
    if len(spans) <= 2 or kernel == "sdpa":
        return len(spans) > 2
    are_small = sum(len(span.queries) < SMALLEST_BLOCK for span in spans) > 2
    return are_small or sum(span.key_count for span in spans) > _FEW_KEYS


def _bands(spans: list[Span], device: torch.device) -> list[Call]:
    """A band grows until too many of its scores would be masked."""
    bands: list[list[Span]] = []
    keys: list[range] = []
    queries = wanted = 0
    for span in spans:
        own = len(span.queries) * span.key_count
        keys, queries, wanted = _union([*keys, *span.keys]), queries + len(span.queries), wanted + own
        if bands and queries * sum(map(len, keys)) - wanted <= _BAND_SPARE_SCORES[device.type == "cpu"]:
            bands[-1].append(span)
        else:
            bands.append([span])
            keys, queries, wanted = list(span.keys), len(span.queries), own
    return [BandCall(band, device) for band in bands]


def _union(parts: list[range]) -> list[range]:
    joined: list[range] = []
    for part in sorted(filter(None, parts), key=lambda part: part.start):
        if joined and part.start <= joined[-1].stop:
            joined[-1] = range(joined[-1].start, max(joined[-1].stop, part.stop))
        else:
            joined.append(part)
    return joined


class _Totals(NamedTuple):
    """Of the spans in one call."""

    spans: int = 0
    keys: int = 0
    scores: int = 0
    most_queries: int = 0
    most_keys: int = 0

    def plus(self, span: Span) -> "_Totals":
        queries, keys = len(span.queries), span.key_count
        most = max(self.most_queries, queries), max(self.most_keys, keys)
        return _Totals(self.spans + 1, self.keys + keys, self.scores + queries * keys, *most)

    @property
    def gathers_well(self) -> bool:
        return self.keys <= GATHERED_KEYS

    @property
    def pads_well(self) -> bool:
        spare = self.spans * self.most_queries * self.most_keys - self.scores
        return spare <= _SPARE_SCORES and self.spans * self.most_keys <= _PADDED_KEYS


def _side_by_side(spans: list[Span], kernel: str, device: torch.device, window: int | None = None) -> list[Call]:
    """Each span with its own copy of its keys."""
    groups: list[list[Span]] = []
    totals = _Totals()
    for span in spans:
        totals = totals.plus(span)
        is_alike = bool(groups) and (kernel == "sdpa" or span.causal == groups[-1][0].causal)
        if is_alike and (totals.pads_well if kernel == "sdpa" else totals.gathers_well):
            groups[-1].append(span)
        else:
            groups.append([span])
            totals = _Totals().plus(span)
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


def _key_rows(runs: Sequence[range]) -> NDArray[np.int64]:
    return np.concatenate([np.arange(run.start, run.stop) for run in runs])


def _selector(rows: NDArray[np.int64], device: torch.device) -> slice | Tensor:
    """A slice where one will do, since it copies nothing."""
    return slice(int(rows[0]), int(rows[-1]) + 1) if (np.diff(rows) == 1).all() else to_device(rows, device)


class VariableLengthCall:
    def __init__(self, spans: Sequence[Span], kernel: str, device: torch.device) -> None:
        self.queries = slice(spans[0].queries.start, spans[-1].queries.stop)
        self.keys = _selector(np.concatenate([_key_rows(span.keys) for span in spans]), device)
        counts = [len(span.queries) for span in spans], [span.key_count for span in spans]
        starts = (to_device(np.cumsum([0, *each], dtype=np.int32), device) for each in counts)
        self._bounds = *starts, max(counts[0]), max(counts[1])
        self._kernel, self._causal = kernels_type().attention(kernel), spans[0].causal

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return self._kernel(query, key, value, self._bounds, self._causal)


class PaddedCall:
    """One span, or several short ones of about one size, for PyTorch's fixed-length attention."""

    def __init__(self, spans: Sequence[Span], device: torch.device, window: int | None = None) -> None:
        self.queries = slice(spans[0].queries.start, spans[-1].queries.stop)
        self._count = len(spans)
        queries, keys = torch.tensor([[len(span.queries), span.key_count] for span in spans]).T[..., None, None]
        rows, columns = torch.arange(int(queries.max()))[:, None], torch.arange(int(keys.max()))
        padded = [np.pad(_key_rows(span.keys), (0, len(columns) - span.key_count), mode="edge") for span in spans]
        self.keys = _selector(np.concatenate(padded), device)
        self._pad = self._unpad = self._mask = None
        if (queries < len(rows)).any():
            self._pad = to_device((queries.cumsum(0) - queries + rows.minimum(queries - 1)).flatten(), device)
            self._unpad = to_device((rows < queries).flatten().nonzero()[:, 0], device)
        causal = torch.tensor([span.causal for span in spans])[:, None, None]
        # PyTorch's causal flag aligns the first query with the first key, and a span's aligns the last.
        self._is_causal = bool((causal & (queries == keys)).all()) and len(columns) <= (window or len(columns))
        if not self._is_causal and (causal.any() or (keys < len(columns)).any()):
            limit = torch.where(causal, rows + keys - queries + 1, keys).minimum(keys) if causal.any() else keys
            seen = (columns < limit) & (~causal | (columns >= limit - window)) if window else columns < limit
            self._mask = to_device(seen[:, None], device)  # [spans, 1, queries or 1, keys]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if self._pad is not None:
            query = query.index_select(0, self._pad)
        output = _attend_padded(query, key, value, self._count, self._mask, self._is_causal)
        return output if self._unpad is None else output.index_select(0, self._unpad)


class BandCall:
    """Spans that share most of their keys, as the blocks of one sequence do: each key once, and a mask."""

    def __init__(self, spans: Sequence[Span], device: torch.device) -> None:
        self.queries = slice(spans[0].queries.start, spans[-1].queries.stop)
        rows = _key_rows(_union([run for span in spans for run in span.keys]))
        self.keys, self._columns = _selector(rows, device), to_device(rows.astype(np.int32), device)
        # Only the bounds are kept, since every band's mask together would be quadratic in the length.
        parts, counts = max(len(span.keys) for span in spans), [len(span.queries) for span in spans]
        runs = [[(run.start, len(run)) for run in span.keys] + [(0, 0)] * (parts - len(span.keys)) for span in spans]
        starts, lengths = np.repeat(runs, counts, axis=0).T  # each [parts, queries]
        stops, causal = np.repeat([(span.queries.stop, span.causal) for span in spans], counts, axis=0).T  # [queries]
        seen = lengths.sum(0) - (stops - 1 - np.arange(self.queries.start, self.queries.stop)) * causal
        bounds = np.stack([starts, starts + (seen - (lengths.cumsum(0) - lengths)).clip(0, lengths)])[..., None]
        self._bounds = to_device(bounds.astype(np.int32), device)  # [start and stop, parts, queries, 1]
        self._masks: dict[torch.dtype, Tensor] = {}  # a small one is made once for all layers

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if (mask := self._masks.get(query.dtype)) is None:
            seen = (self._bounds[0] <= self._columns) & (self._columns < self._bounds[1])  # [parts, queries, keys]
            mask = seen.any(0)[None, None]
            if mask.numel() <= _KEPT_SCORES:
                mask = self._masks[query.dtype] = query.new_zeros(mask.shape).masked_fill_(~mask, -torch.inf)
        return _attend_padded(query, key, value, 1, mask, False)


def _attend_padded(
    query: Tensor, key: Tensor, value: Tensor, count: int, mask: Tensor | None, is_causal: bool
) -> Tensor:
    """`count` sequences of one length, end to end: [count * length, heads, size]."""
    (tokens, heads, size), key_heads = query.shape, key.shape[1]
    group, length = heads // key_heads, tokens // count
    # The heads that share keys become more queries of one head, so that the keys are read once.
    folds = group > 1 and not is_causal and (mask is None or mask.shape[2] == 1) and length <= _FEW_QUERIES
    # On a GPU, grouped heads can select the kernel that stores every score.
    if group > 1 and not folds and not query.is_cpu:
        key, value = (t.repeat_interleave(group, dim=1) for t in (key, value))
    key, value = (t.view(count, -1, *t.shape[1:]).transpose(1, 2) for t in (key, value))  # [count, heads, keys, size]
    query = query.view(count, length, heads, size).transpose(1, 2)
    output = F.scaled_dot_product_attention(
        query.reshape(count, key_heads, -1, size) if folds else query,
        key,
        value,
        attn_mask=mask,
        is_causal=is_causal,
        enable_gqa=query.is_cpu,
    )
    if folds:  # [count, key heads, group * length, size]
        return output.view(count, key_heads, group, length, size).permute(0, 3, 1, 2, 4).reshape(tokens, heads, size)
    return output.transpose(1, 2).reshape(tokens, heads, size)
