"""Weights packed once into the layout of oneDNN's kernels, which a CPU otherwise does again in every product.

A packed weight is a copy, so only weights that are mapped from their checkpoint get one. Their own pages go back to the
system, which maps them again if anything reads them. The model's parameters are never touched.
"""

import ctypes
import functools
import mmap
import os
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lora_kit.layers.trials import problem_with, random_inputs

_PAGE_MAP = Path("/proc/self/pagemap")  # 64 bits for each page
_PRESENT, _SWAPPED, _OF_FILE = 1 << 63, 1 << 62, 1 << 61
_LEAST_VALUES = 1 << 17  # below this, oneDNN's longer call costs more than packing gains
_USUAL_ROWS = 32  # the layout is chosen for these, and serves any number


def can_pack(device: torch.device) -> bool:
    return device.type == "cpu" and torch.backends.mkldnn.is_available() and os.access(_PAGE_MAP, os.R_OK)


class _Packed(NamedTuple):
    weight: Tensor
    sources: Sequence[Tensor]  # aliases, which keep their addresses from being used again


class PackedWeights:
    def __init__(self) -> None:
        self._packed: dict[tuple[int, ...], _Packed] = {}  # by the addresses of the weights that each joins

    def __len__(self) -> int:
        return len(self._packed)

    def clear(self) -> None:
        self._packed.clear()

    def keep_current(self, addresses: Collection[int]) -> bool:
        """Forget weights that are at none of these any longer, or were written to. Returns whether there were any."""
        stale = [
            key
            for key, own in self._packed.items()
            if any(each.data_ptr() not in addresses or _was_written(each) for each in own.sources)
        ]
        for key in stale:
            del self._packed[key]
        return bool(stale)

    def product(
        self, weights: Sequence[Tensor], biases: Sequence[Tensor | None]
    ) -> Callable[[Tensor], Sequence[Tensor]] | None:
        """One product for all the weights [outputs, inputs]. None if they cannot be packed, or it would not pay."""
        if (key := tuple(weight.data_ptr() for weight in weights)) not in self._packed:
            is_large = sum(weight.numel() for weight in weights) >= _LEAST_VALUES
            if not (is_large and all(map(_is_mapped, weights)) and _works(weights[0].dtype)):
                return None
            self._packed[key] = _pack(weights)
        packed, sizes, linear = self._packed[key].weight, [len(each) for each in weights], _linear()

        def product(x: Tensor) -> Sequence[Tensor]:
            y = linear(x, packed, None, "none", [], "")
            outputs = y.split_with_sizes(sizes, 1) if len(sizes) > 1 else (y,)
            return [own if bias is None else own.add_(bias) for own, bias in zip(outputs, biases, strict=True)]

        return product


def _linear() -> Callable[..., Tensor]:
    return torch.ops.mkldnn._linear_pointwise.default  # noqa: SLF001 - what Inductor calls for frozen weights


def _reordered(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_ROWS)  # noqa: SLF001


@functools.cache
def _works(dtype: torch.dtype) -> bool:
    """oneDNN has kernels for 16 bits only on some processors."""
    inputs = random_inputs(torch.device("cpu"), dtype, (5, 128), (96, 128))
    return not problem_with(
        lambda x, weight: _linear()(x, _reordered(weight), None, "none", [], ""), F.linear, inputs, backward=False
    )


def _pack(weights: Sequence[Tensor]) -> _Packed:
    packed = _reordered(torch.cat(list(weights)) if len(weights) > 1 else weights[0])
    for weight in weights:
        # Only pages that it alone has, since a neighbour may have been written to.
        start, stop = -(-weight.data_ptr() // mmap.PAGESIZE), (weight.data_ptr() + weight.nbytes) // mmap.PAGESIZE
        if start < stop:
            place, size = ctypes.c_void_p(start * mmap.PAGESIZE), ctypes.c_size_t((stop - start) * mmap.PAGESIZE)
            ctypes.CDLL(None).madvise(place, size, mmap.MADV_DONTNEED)
    return _Packed(packed, [weight.detach() for weight in weights])


def _is_mapped(weight: Tensor) -> bool:
    """Whether a file holds all its values, and a write would go to a private copy."""
    if not weight.is_cpu or not weight.is_contiguous() or weight.is_shared():
        return False
    weight.view(-1)[len(weight.view(-1)) // 2].item()  # a page shows its kind only once it has been read
    return bool((_pages(weight) & _OF_FILE).any()) and not _was_written(weight)


def _was_written(weight: Tensor) -> bool:
    pages = _pages(weight)
    return bool(((pages & (_PRESENT | _SWAPPED) != 0) & (pages & _OF_FILE == 0)).any())


def _pages(weight: Tensor) -> np.ndarray:
    first, last = weight.data_ptr() // mmap.PAGESIZE, (weight.data_ptr() + weight.nbytes - 1) // mmap.PAGESIZE
    with _PAGE_MAP.open("rb", buffering=0) as page_map:
        return np.frombuffer(os.pread(page_map.fileno(), 8 * (last - first + 1), 8 * first), np.uint64)
