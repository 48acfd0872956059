"""One description of a batch, from which every attention kernel and mask format is derived."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from lora_kit.common.devices import to_device


class Span(NamedTuple):
    """Consecutive queries, and the keys that all of them see.

    If `causal`, the last query sees all those keys, the one before it all but the last, and so on.
    """

    queries: range
    keys: tuple[range, ...]
    causal: bool = False

    @property
    def key_count(self) -> int:
        return sum(map(len, self.keys))

    def moved(self, queries_by: int, keys_by: int) -> Span:
        keys = tuple(range(part.start + keys_by, part.stop + keys_by) for part in self.keys)
        return Span(range(self.queries.start + queries_by, self.queries.stop + queries_by), keys, self.causal)


@dataclass(frozen=True)
class Segment:
    """One example's share of a pass. Its indices count from its own first token."""

    ids: NDArray[np.int64]  # [length]
    positions: NDArray[np.int64]  # [length]
    rows: NDArray[np.int64]  # [scored]: the tokens whose final state is wanted
    spans: tuple[Span, ...]  # their queries cover the tokens in order
    source: NDArray[np.int64] | None = None  # an encoder's input
    cache_start: int = 0  # with a cache, keys are positions, and position p lives in slot cache_start + p
    vectors: Tensor | None = None  # [n, width]: a further input for each of its last n tokens, if the model takes one
    slots: NDArray[np.int64] | None = None  # [length]: in place of positions for the cache, if several tokens share one
    adapter: str | None = None  # a stacked adapter, which its tokens take on top of the one that all tokens take

    def __len__(self) -> int:
        return len(self.ids) + (0 if self.source is None else len(self.source))

    @property
    def cache_slots(self) -> NDArray[np.int64]:
        """[length]: where a cache keeps each token."""
        return self.cache_start + (self.positions if self.slots is None else self.slots)

    @property
    def input_key(self) -> Hashable:
        """Equal for segments that get the same states without a cache, whichever `rows` each wants."""
        arrays = (self.ids, self.positions, () if self.source is None else self.source)
        others = tuple(self.spans), id(self.vectors), self.adapter
        return *(np.asarray(each, dtype=np.int64).tobytes() for each in arrays), *others


def block_spans(length: int, block_size: int) -> tuple[Span, ...]:
    """Block-causal attention."""
    blocks = (range(length)[first : first + block_size] for first in range(0, length, block_size))
    return tuple(Span(block, (range(block.stop),)) for block in blocks)


def open_blocks(
    clean: NDArray[np.int64],
    blocks: Mapping[int, NDArray[np.int64]],
    *,
    clean_rows: ArrayLike = (),
    open_rows: ArrayLike = (),
    cached: int = 0,
    vectors: Tensor | None = None,
) -> Segment:
    """Causal text, and blocks that each see themselves and the text before them. The model can tell them by `causal`.

    `blocks` go by their first positions, in order, and rows are given as positions too. A cache can hold the first
    `cached` tokens of the text, if any block starts at the text's end.
    """
    spans = [Span(range(len(clean) - cached), (range(len(clean)),), causal=True)] if len(clean) > cached else []
    first, places = len(clean), [np.arange(0)]
    for start, ids in blocks.items():
        own = range(first, first + len(ids))
        spans.append(Span(own, (range(start), own)).moved(-cached, 0))
        places.append(start + np.arange(len(ids)))
        first = own.stop
    positions = np.concatenate(places)
    rows = np.concatenate([np.asarray(clean_rows), len(clean) + np.searchsorted(positions, np.asarray(open_rows))])
    return Segment(
        ids=np.concatenate([clean[cached:], *blocks.values()]),
        positions=np.concatenate([np.arange(cached, len(clean)), positions]),
        rows=rows.astype(np.int64) - cached,
        spans=tuple(spans),
        vectors=vectors,
    )


def pattern_spans(pattern: str, length: int, block_size: int) -> tuple[Span, ...]:
    if pattern == "block-causal":
        return block_spans(length, block_size)
    return (Span(range(length), (range(length),), causal=pattern != "full"),)


class KeyValueCache:
    """Every layer's keys and values, in slots. A gradient reaches those of its own pass, and no earlier ones."""

    def __init__(self, slots: int) -> None:
        self.slots = slots  # can be raised between passes
        self._layers: dict[object, tuple[Tensor, ...]] = {}

    def update(self, layer: object, slots: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Store key and value [tokens, heads, size]; return all of the layer's, [slots, heads, size]."""
        if layer not in self._layers:
            self._layers[layer] = key[:0].detach(), value[:0].detach()
        keys, values = self._grown(layer)
        if key.requires_grad or value.requires_grad:
            keys = keys.index_copy_(0, slots, key.detach()).clone()
            values = values.index_copy_(0, slots, value.detach()).clone()
        return keys.index_copy_(0, slots, key), values.index_copy_(0, slots, value)

    def copy(self, source: int, target: int, count: int) -> None:
        """Copy a run of slots to another, which it does not overlap."""
        for stored in (tensor for layer in self._layers for tensor in self._grown(layer)):
            stored[target : target + count] = stored[source : source + count]

    def _grown(self, layer: object) -> tuple[Tensor, ...]:
        if (lacking := self.slots - self._layers[layer][0].shape[0]) > 0:
            self._layers[layer] = tuple(F.pad(stored, (0, 0, 0, 0, 0, lacking)) for stored in self._layers[layer])
        return self._layers[layer]


class Attached(NamedTuple):
    """The tokens of a batch that stand for attachments, such as images, and what the first block takes for them."""

    rows: NDArray[np.int64]  # [attached], in order
    vectors: Tensor  # [attached, width]


@dataclass(frozen=True)
class Batch:
    """Segments packed end to end, with no padding."""

    ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    rows: Tensor  # [scored]
    spans: tuple[Span, ...]
    slots: Tensor  # [tokens]: where the cache, if any, keeps each token
    cache: KeyValueCache | None = None
    memo: dict[object, Any] = field(default_factory=dict, repr=False)  # what the layers derive once a pass
    vectors: Tensor | None = None  # [tokens, width], with zeros for the tokens that were given none
    attached: Attached | None = None
    attend: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None  # in place of attending by the spans

    def to(self, device: torch.device) -> Batch:
        if self.ids.device == device:
            return self
        if device not in self.memo:
            moved: dict[str, Any] = {
                name: to_device(getattr(self, name), device) for name in ("ids", "positions", "rows", "slots")
            }
            self.memo[device] = dataclasses.replace(self, memo={}, **moved)
        return self.memo[device]


def pack(segments: Sequence[Segment], cache: KeyValueCache | None = None) -> Batch:
    """The segments end to end, as one batch."""
    starts = np.cumsum([0, *(len(segment.ids) for segment in segments[:-1])]).tolist()
    placed = list(zip(segments, starts, strict=True))
    return Batch(
        ids=_join([segment.ids for segment in segments]),
        positions=_join([segment.positions for segment in segments]),
        rows=_join([segment.rows + start for segment, start in placed]),
        spans=tuple(
            span.moved(start, segment.cache_start if cache else start)
            for segment, start in placed
            for span in segment.spans
        ),
        slots=_join([segment.cache_slots for segment in segments]),
        cache=cache,
        vectors=_join_vectors(segments),
    )


def _join_vectors(segments: Sequence[Segment]) -> Tensor | None:
    none = next((segment.vectors[:0] for segment in segments if segment.vectors is not None), None)
    if none is None:
        return None
    given = [(none if segment.vectors is None else segment.vectors, len(segment.ids)) for segment in segments]
    return torch.cat([F.pad(vectors, (0, 0, length - len(vectors), 0)) for vectors, length in given])


def _join(parts: list[NDArray[np.int64]]) -> Tensor:
    return torch.from_numpy(np.concatenate(parts).astype(np.int64))


def dense_mask(spans: Sequence[Span], queries: int, keys: int) -> Tensor:
    """[queries, keys], true where a query sees a key."""
    mask = torch.zeros(queries, keys, dtype=torch.bool)
    for span in spans:
        seen = torch.ones(len(span.queries), span.key_count, dtype=torch.bool)
        columns = [key for part in span.keys for key in part]
        mask[span.queries.start : span.queries.stop, columns] = (
            seen.tril(span.key_count - len(span.queries)) if span.causal else seen
        )
    return mask
