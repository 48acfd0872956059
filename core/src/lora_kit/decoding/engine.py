"""Runs any mix of decoders in shared passes."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from lora_kit.common import LoraKitError
from lora_kit.decoding.decoder import Decoder
from lora_kit.decoding.protocol import DecodingModel
from lora_kit.layers import KeyValueCache


def run_decoders(model: DecodingModel, decoders: Sequence[Decoder], head_rows: int) -> None:
    """Run passes until each has its answer. The head takes about `head_rows` rows at a time."""
    *starts, slots = itertools.accumulate((decoder.cache_length for decoder in decoders), initial=0)
    cache = KeyValueCache(slots)
    while busy := [(each, start) for each, start in zip(decoders, starts, strict=True) if each.answer is None]:
        # A pass reads all its keys from the cache, or none.
        busy = [(each, start) for each, start in busy if bool(each.cache_length) == bool(busy[0][0].cache_length)]
        asked = [[dataclasses.replace(part, cache_start=start) for part in each.segments()] for each, start in busy]
        states = model.states(list(itertools.chain(*asked)), cache if busy[0][0].cache_length else None)
        rows = [sum(len(segment.rows) for segment in segments) for segments in asked]
        logits = _logits(model, states.split(rows), head_rows)
        advance([(each, each.choose(own)) for (each, _), own in zip(busy, logits, strict=True)])


def _logits(model: DecodingModel, states: Sequence[Tensor], head_rows: int) -> Iterator[Tensor]:
    """Each request's states [rows, width] -> its logits [rows, vocabulary]. Few are alive at once."""
    count = max(1, head_rows // max(1, *map(len, states)))
    for first in range(0, len(states), count):
        some = states[first : first + count]
        yield from model.head(torch.cat(list(some))).split([len(each) for each in some])


def advance(choices: Sequence[tuple[Decoder, tuple[Tensor, ...]]]) -> None:
    """Update each decoder with what it chose, after one copy from the device. float32 holds any token id exactly."""
    values = torch.cat([part.flatten().float() for _, parts in choices for part in parts]).cpu()
    if values.isnan().any():
        raise LoraKitError("The model's logits are not finite. Try --dtype bf16 or fp32, or another adapter.")
    copies = iter(values.split([part.numel() for _, parts in choices for part in parts]))
    for decoder, parts in choices:
        dtypes = (torch.float32 if part.is_floating_point() else part.dtype for part in parts)
        decoder.update(*(next(copies).view(p.shape).to(dtype).numpy() for p, dtype in zip(parts, dtypes, strict=True)))
