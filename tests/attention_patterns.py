"""A segment for each way of attending."""

import numpy as np

from lora_kit.layers import Segment, Span
from lora_kit.model.scoring import _two_copies
from lora_kit.network.padding import pattern_spans


def two_copies(clean, noisy, wanted, size):
    return _two_copies(clean, noisy, wanted, wanted, size)


def segment(pattern, length, block=8):
    ids = np.arange(length)
    if pattern == "two-copies":
        return two_copies(ids, ids, ids[length // 3 :: 11], block)
    if pattern == "late-causal":
        return Segment(ids, ids, ids, (Span(range(1), (range(1),)), Span(range(1, length), (range(length),), True)))
    return Segment(ids, ids, ids, pattern_spans(pattern, length, block))


PATTERNS = ["full", "causal", "block-causal", "two-copies", "late-causal"]
