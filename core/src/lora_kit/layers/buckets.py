"""Keeps 16-bit products on a CPU to a few shapes. oneDNN builds a kernel for each, and keeps up to megabytes for it."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lora_kit.batch import Segment, Span
from lora_kit.common.devices import product_dtype


def needs_shape_buckets(operand: Tensor) -> bool:
    return operand.is_cpu and product_dtype(operand).itemsize == 2


def bucket_size(rows: int) -> int:
    """The next of the sizes: 16 to each doubling, and at least 16 apart."""
    return rows if rows <= 16 else rows + -rows % max(16, 1 << rows.bit_length() - 5)


def pad_to_buckets(segments: Sequence[Segment], filler_id: int) -> list[Segment]:
    """The segments, then spare tokens and spare rows, so that passes have few shapes. No real token sees them."""
    *first, last = segments
    tokens, rows = sum(len(each.ids) for each in segments), sum(len(each.rows) for each in segments)
    padded = [*first, dataclasses.replace(last, rows=np.pad(last.rows, (0, bucket_size(rows) - rows)))]
    if spare := bucket_size(tokens) - tokens:
        zeros = np.zeros(spare, dtype=np.int64)
        padded.append(Segment(zeros + filler_id, zeros, zeros[:0], (Span(range(spare), (range(spare),)),)))
    return padded


def grouped_product(x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """As `GroupedKernel.product`. A product runs on into the next groups' rows, which then overwrite theirs."""
    output, start, count = x.new_empty(len(x), matrices.shape[2]), 0, len(x)
    for group, stop in enumerate(ends.tolist()):
        if start < stop:
            rows = slice(start, min(start + bucket_size(stop - start), count))
            torch.mm(x[rows], matrices[group], out=output[rows])
        start = stop
    return output
