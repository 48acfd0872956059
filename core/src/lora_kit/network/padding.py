"""Cuts sequences into passes, and pads those of a model that does not take packed batches."""

import heapq
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lora_kit.batch import Segment, dense_mask, pattern_spans
from lora_kit.common import LoraKitError
from lora_kit.plugin import Backbone, MaskFormat


def padded_inputs(
    segments: Sequence[Segment], mask_format: MaskFormat, backbone: Backbone, pad_id: int, dtype: torch.dtype
) -> dict[str, Tensor]:
    if any(segment.vectors is not None for segment in segments):
        raise LoraKitError(f"Padded batches have no place for `vectors`. {backbone.name} must use the packed format.")
    ids, real = pad([segment.ids for segment in segments], pad_id)
    if mask_format == "4d":
        return {
            "input_ids": ids,
            "position_ids": pad([segment.positions for segment in segments], 0)[0],
            "attention_mask": _additive_mask(segments, ids.shape[1], dtype),
        }
    for segment in segments:
        if (
            segment.spans != pattern_spans(backbone.pattern, len(segment.ids), backbone.block_size)
            or (segment.positions != np.arange(len(segment.ids))).any()
        ):
            raise LoraKitError(
                f"The {backbone.name} backbone takes a 2d mask, which cannot express this attention pattern. "
                "Its plugin must use the 4d or the packed format."
            )
    if segments[0].source is None:
        return {"input_ids": ids, "attention_mask": real}
    source, real_source = pad([segment.source for segment in segments if segment.source is not None], pad_id)
    return {"input_ids": source, "attention_mask": real_source, "decoder_input_ids": ids}


def pad(sequences: Sequence[NDArray[np.int64]], value: int, left: bool = False) -> tuple[Tensor, Tensor]:
    """The padded sequences, and 1 where they are real: each [batch, longest]."""
    longest = max(map(len, sequences))
    padded, real = np.full((len(sequences), longest), value), np.zeros((len(sequences), longest), dtype=np.int64)
    for row, sequence in enumerate(sequences):
        place = slice(longest - len(sequence), None) if left else slice(len(sequence))
        padded[row, place], real[row, place] = sequence, 1
    return torch.from_numpy(padded), torch.from_numpy(real)


def _additive_mask(segments: Sequence[Segment], length: int, dtype: torch.dtype) -> Tensor:
    """[batch, 1, length, length]. Padding sees itself, so that no row is empty."""
    seen = torch.stack([dense_mask(segment.spans, length, length) for segment in segments]) | torch.eye(length).bool()
    return torch.zeros(seen.shape, dtype=dtype).masked_fill_(~seen, torch.finfo(dtype).min)[:, None]


def group_by_budget(lengths: Sequence[int], budget: int, is_packed: bool) -> list[list[int]]:
    """Indices of sequences, in passes of at most `budget` tokens with any padding. A longer one goes alone."""
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    return (_first_fit if is_packed else _alike)(order, lengths, budget)


def _first_fit(order: list[int], lengths: Sequence[int], budget: int) -> list[list[int]]:
    """Each goes into the first pass that has room. Lengths only fall, so a pass that has room keeps it until used."""
    passes: list[list[int]] = []
    waiting: list[tuple[int, int]] = []  # heaps: of (load, pass), and of (pass, load) for those with room
    with_room: list[tuple[int, int]] = []
    for index in order:
        while waiting and waiting[0][0] + lengths[index] <= budget:
            heapq.heappush(with_room, heapq.heappop(waiting)[::-1])
        number, load = heapq.heappop(with_room) if with_room else (len(passes), 0)
        if number == len(passes):
            passes.append([])
        passes[number].append(index)
        heapq.heappush(waiting, (load + lengths[index], number))
    return passes


def _alike(order: list[int], lengths: Sequence[int], budget: int) -> list[list[int]]:
    """Neighbours in length, for as long as padding wastes little."""
    passes: list[list[int]] = []
    load = 0
    for index in order:
        padded = lengths[passes[-1][0]] * (len(passes[-1]) + 1) if passes else budget + 1
        if padded > budget or padded - load - lengths[index] > max(256, padded // 4):
            passes.append([])
            load = 0
        passes[-1].append(index)
        load += lengths[index]
    return passes
