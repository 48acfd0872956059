"""Which tokens of an example a pass scores, and what it sees while doing so."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from lora_kit.batch import block_spans
from lora_kit.common import LoraKitError
from lora_kit.data.examples import Example
from lora_kit.layers import Segment, Span, open_blocks
from lora_kit.parts import DecodingModel


@dataclass(frozen=True)
class Scored:
    """A segment, with a target and a weight for each of its rows."""

    segment: Segment
    targets: NDArray[np.int64]  # [rows]
    weights: NDArray[np.float64]  # [rows]

    def __len__(self) -> int:
        return len(self.segment) if len(self.targets) else 0


def masked(
    model: DecodingModel,
    example: Example,
    mask: NDArray[np.bool_],
    weights: float | NDArray[np.float64],
    noisy: NDArray[np.int64] | None = None,
    *,
    reads_noisy: bool = False,
) -> Scored:
    """The tokens under `mask` [length], given the rest. `weights` is one number, or one for each masked token.

    `noisy` [length] is what the model is shown, if that is not the mask token at just those positions. With
    `reads_noisy`, a shift that leads out of a token's block leads into the noisy block before it, not the clean one.
    """
    if model.mask_id is None or not model.backbone.uses_mask:
        raise LoraKitError(
            f"{model.backbone.name} has no mask token for noise. Use `next_tokens`, or another backbone."
        )
    wanted, noisy = np.flatnonzero(mask), np.where(mask, model.mask_id, example.ids) if noisy is None else noisy
    if model.pattern == "block-causal" and len(wanted):
        size, read_at = model.block_size, np.maximum(wanted - model.backbone.shift, 0)
        if not model.backbone.fills_last_block:  # a block that ended with the answer would give its length away
            noisy = np.pad(noisy, (0, -len(noisy) % size), constant_values=model.mask_id)
        segment = _two_copies(example.ids, noisy, read_at if reads_noisy else wanted, read_at, size)
    elif model.pattern == "open-block" and len(wanted):
        size, origin = model.block_size, int(example.answer.argmax()) * model.backbone.blocks_from_answer
        starts = np.unique(wanted - (wanted - origin) % size).tolist()
        blocks = {start: noisy[start : start + size] for start in starts}
        segment = open_blocks(example.ids[: starts[-1]], blocks, open_rows=wanted)
    else:
        segment = model.segment(noisy, np.maximum(wanted - model.backbone.shift, 0))
    return Scored(segment, example.ids[wanted], np.ones(len(wanted)) * weights)


def _two_copies(
    clean: NDArray[np.int64], noisy: NDArray[np.int64], wanted: NDArray[np.int64], read_at: NDArray[np.int64], size: int
) -> Segment:
    """Block diffusion: each noisy block sees itself and the clean blocks before it.

    Noisy blocks with nothing `wanted` are left out, and so are the clean blocks that no noisy block sees. A row that
    is `read_at` an earlier block is the clean copy's, since in decoding the earlier blocks are finished.
    """
    starts = (np.unique(wanted // size) * size).tolist()
    clean_length = starts[-1]
    spans = list(block_spans(clean_length, size))
    noisy_positions = np.concatenate([np.arange(start, min(start + size, len(noisy))) for start in starts])
    for index, start in enumerate(starts):
        first = clean_length + index * size
        own = range(first, first + min(size, len(noisy) - start))
        spans.append(Span(own, (range(start), own)))
    in_noisy = clean_length + np.searchsorted(noisy_positions, read_at)
    return Segment(
        ids=np.concatenate([clean[:clean_length], noisy[noisy_positions]]),
        positions=np.concatenate([np.arange(clean_length), noisy_positions]),
        rows=np.where(read_at // size == wanted // size, in_noisy, read_at),
        spans=tuple(spans),
    )


def with_shared_prefix(copies: Sequence[Scored], token_budget: int) -> list[Scored]:
    """The same rows with the same losses, in as few sequences as share anything and fit the budget."""
    joined: list[Scored] = []
    # The copy that reaches furthest has the longest clean part.
    for copy in sorted(filter(len, copies), key=lambda each: -each.segment.positions.max()):
        shared = _shared_tokens(joined[-1].segment, copy.segment) if joined else 0
        if shared and len(joined[-1]) + len(copy) - shared <= token_budget:
            joined[-1] = _join(joined[-1], copy, shared)
        else:
            joined.append(copy)
    return joined


def _shared_tokens(first: Segment, second: Segment) -> int:
    """How many leading tokens get the same states in both."""
    shared = 0
    for span, other in zip(first.spans, second.spans, strict=False):
        own = slice(span.queries.start, span.queries.stop)
        if span != other or any(part.stop > own.stop for part in span.keys):
            break
        if (first.ids[own] != second.ids[own]).any() or (first.positions[own] != second.positions[own]).any():
            break
        shared = own.stop
    return shared


def _join(first: Scored, second: Scored, shared: int) -> Scored:
    head, tail = first.segment, second.segment
    offset = len(head.ids) - shared

    def moved(part: range) -> tuple[range, ...]:
        kept, own = (
            range(part.start, min(part.stop, shared)),
            range(max(part.start, shared) + offset, part.stop + offset),
        )
        return tuple(filter(None, (kept, own)))

    spans = [
        span._replace(queries=moved(span.queries)[0], keys=sum(map(moved, span.keys), ()))
        for span in tail.spans
        if span.queries.start >= shared
    ]
    segment = replace(
        head,
        ids=np.concatenate([head.ids, tail.ids[shared:]]),
        positions=np.concatenate([head.positions, tail.positions[shared:]]),
        rows=np.concatenate([head.rows, tail.rows + offset * (tail.rows >= shared)]),
        spans=(*head.spans, *spans),
    )
    return Scored(
        segment, np.concatenate([first.targets, second.targets]), np.concatenate([first.weights, second.weights])
    )
