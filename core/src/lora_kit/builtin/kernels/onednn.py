"""Weights packed once into the layout of oneDNN's kernels, which a CPU otherwise does again in every product.

The packed copy takes the weight's place in memory, and leaves a `StandIn` in the model.
"""

import collections
import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lora_kit.builtin.kernels.pages import release_freed
from lora_kit.builtin.kernels.stand_in import restore, stand_in_for
from lora_kit.builtin.kernels.trials import problem_with, random_inputs

_LEAST_VALUES = 1 << 17  # below this, oneDNN's longer call costs more than packing gains
_USUAL_ROWS = 32  # the layout is chosen for these, and serves any number
_MOST_FREED = 64 << 20  # bytes that may wait in the heap for the next matrix
_MOST_PACKINGS = 3  # of a weight that other work keeps taking back
_PASSES_BEFORE = 16  # for each byte of a value. By then the lean path has saved a first answer the time to pack


class _Matrix:
    """Weights [outputs, inputs], joined and packed."""

    def __init__(self, weights: Sequence[Tensor], on_unpack: Callable[[], None]) -> None:
        self.sizes, self._on_unpack = [len(each) for each in weights], on_unpack
        self.packed: Tensor | None = _reordered(torch.cat(list(weights)) if len(weights) > 1 else weights[0])
        self._unpacked: Sequence[Tensor] = ()

    def unpack(self) -> Sequence[Tensor]:
        if self.packed is not None:
            self._on_unpack()
            with torch.inference_mode(False):
                self._unpacked = _split_into_copies(self.packed.to_dense(), self.sizes)
            self.packed = None
        return self._unpacked


@dataclass(frozen=True)
class _Part:
    matrix: _Matrix
    place: int

    def __call__(self) -> Tensor:
        return self.matrix.unpack()[self.place]


class PackedWeights:
    """Decides which of a model's weights are packed. Whenever `version` changes, ask for their products again."""

    def __init__(self, dtype: torch.dtype, tied: Collection[Tensor]) -> None:
        self.version, self._passes_left, self._dtype = 0, _PASSES_BEFORE * dtype.itemsize, dtype
        self._freed = 0
        self._packings = collections.Counter(dict.fromkeys(map(id, tied), _MOST_PACKINGS))  # an embedding reads those

    def count_pass(self, tokens: int) -> None:
        """A single token gains nothing in float32. In 16 bits it gains at once, and would round otherwise unpacked."""
        if self._passes_left and (tokens > 1 or self._dtype != torch.float32):
            self._passes_left = self._passes_left - 1 if tokens > 1 else 0
            self.version += self._passes_left == 0

    def product(
        self, weights: Sequence[Tensor], biases: Sequence[Tensor | None]
    ) -> Callable[[Tensor], Sequence[Tensor]] | None:
        """One product for all the weights. None if they are not to be packed."""
        if not (matrix := _packed_already(weights) or self._pack(weights)):
            return None
        linear = _linear()

        def product(x: Tensor) -> Sequence[Tensor]:
            if matrix.packed is None:  # something in this very pass has read one of them
                return [F.linear(x, weight, bias) for weight, bias in zip(weights, biases, strict=True)]
            y = linear(x, matrix.packed, None, "none", [], "")
            outputs = _split_into_copies(y, matrix.sizes, 1) if len(weights) > 1 else (y,)
            for own, bias in zip(outputs, biases, strict=True):
                if bias is not None:
                    own.add_(bias)
            return outputs

        return product

    def _pack(self, weights: Sequence[Tensor]) -> _Matrix | None:
        if self._passes_left > 0 or sum(each.numel() for each in weights) < _LEAST_VALUES:
            return None
        if not all(map(self._may_pack, weights)) or not _works(weights[0].dtype):
            return None
        self._packings.update(map(id, weights))
        matrix = _Matrix(weights, self._note_change)
        if all(stand_in_for(weight, _Part(matrix, place)) for place, weight in enumerate(weights)):
            self._freed += sum(each.nbytes for each in weights)
            if self._freed > _MOST_FREED:
                self._freed = 0
                release_freed()
            return matrix
        self._packings.update(dict.fromkeys(map(id, weights), _MOST_PACKINGS))
        for weight in weights:
            restore(weight)
        return None

    def _may_pack(self, weight: Tensor) -> bool:
        restore(weight)  # it may be left from another matrix
        is_plain = type(weight) is nn.Parameter and weight.is_cpu and weight.is_contiguous() and not weight.is_shared()
        return is_plain and self._packings[id(weight)] < _MOST_PACKINGS

    def _note_change(self) -> None:
        self.version += 1


def swapped_product(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor] | None:
    """For a float32 weight that is not packed. With few rows in the weight's role, oneDNN packs only those."""
    if weight.numel() < _LEAST_VALUES or not weight.is_contiguous() or not _works(weight.dtype):
        return None
    linear = _linear()

    def product(x: Tensor) -> Tensor:
        y = linear(weight, x.contiguous(), None, "none", [], "").T.contiguous()
        return y if bias is None else y.add_(bias)

    return product


def _packed_already(weights: Sequence[Tensor]) -> _Matrix | None:
    parts = [vars(each).get("values_of") for each in weights]
    if not isinstance(parts[0], _Part) or (matrix := parts[0].matrix).packed is None:
        return None
    return matrix if parts == [_Part(matrix, place) for place in range(len(matrix.sizes))] else None


def _split_into_copies(whole: Tensor, sizes: list[int], dim: int = 0) -> Sequence[Tensor]:
    return torch.split_with_sizes_copy(whole, sizes, dim)  # type: ignore[func-returns-value,return-value]


def _linear() -> Callable[..., Tensor]:
    return torch.ops.mkldnn._linear_pointwise.default  # noqa: SLF001 - what Inductor calls for frozen weights


def _reordered(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_ROWS)  # noqa: SLF001


@functools.cache
def _works(dtype: torch.dtype) -> bool:
    """oneDNN has kernels for 16 bits only on some processors."""

    def packed(x: Tensor, weight: Tensor) -> Tensor:
        if not torch.equal((matrix := _reordered(weight)).to_dense(), weight):
            raise ValueError("unpacking changes a weight")
        swapped = _linear()(weight, x, None, "none", [], "").T
        return torch.cat([_linear()(x, matrix, None, "none", [], ""), swapped])

    inputs = random_inputs(torch.device("cpu"), dtype, (5, 130), (97, 130))
    return not problem_with(packed, lambda x, weight: F.linear(x, weight).repeat(2, 1), inputs, backward=False)
