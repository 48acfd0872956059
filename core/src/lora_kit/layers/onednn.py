"""Weights packed once into the layout of oneDNN's kernels, which a CPU otherwise does again in every product.

The packed copy takes the weight's place in memory. Its parameter stays in the model, and gets its values back as soon
as anything else reads or writes it.
"""

import collections
import functools
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from lora_kit.common.pages import release_mapped
from lora_kit.layers.trials import problem_with, random_inputs

_LEAST_VALUES = 1 << 17  # below this, oneDNN's longer call costs more than packing gains
_USUAL_ROWS = 32  # the layout is chosen for these, and serves any number
_MOST_PACKINGS = 3  # of a weight that other work keeps taking back
# float32 gains less, so it waits until a first answer has saved the time. In 16 bits, a change of kernel could change
# an answer between two calls.
_PASSES_BEFORE = {torch.float32: 64}
_FACTS = ("shape", "dtype", "device", "ndim", "nbytes", "is_cpu", "is_cuda", "is_meta", "requires_grad", "grad")
_NEED_NO_VALUES = {
    *(getattr(Tensor, name).__get__ for name in _FACTS),
    *(Tensor.__len__, Tensor.dim, Tensor.size, Tensor.numel, Tensor.is_floating_point, Tensor.requires_grad_),
}


class PackedParameter(nn.Parameter):
    """What a parameter is while it is packed. Like PyTorch's lazy parameters, it changes its class in place."""

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        for each in () if function in _NEED_NO_VALUES else tree_leaves((args, kwargs)):
            if isinstance(each, cls):
                each.unpack()
        with torch._C.DisableTorchFunctionSubclass():  # noqa: SLF001 - as PyTorch documents it
            return function(*args, **kwargs or {})

    def unpack(self) -> None:
        vars(self)["joined"].unpack()

    def __deepcopy__(self, memo: Any) -> Any:
        self.unpack()
        return self.__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        self.unpack()
        return self.__reduce_ex__(protocol)


class _JoinedWeights:
    """Parameters [outputs, inputs], packed as one matrix."""

    def __init__(self, weights: Sequence[Tensor], on_unpack: Callable[[], None]) -> None:
        self.sizes, self._weights = [len(each) for each in weights], [weakref.ref(each) for each in weights]
        self.ids, self._on_unpack = list(map(id, weights)), on_unpack
        self.matrix = _reordered(torch.cat(list(weights)) if len(weights) > 1 else weights[0])

    def take_over(self, weights: Sequence[Tensor]) -> bool:
        """Not if a view of any is in use, whose writes would then miss the model."""
        before = [(weakref.ref(each.untyped_storage()), each.storage_offset()) for each in weights]
        for weight in weights:
            release_mapped(weight.data_ptr(), weight.nbytes)
            weight.data = weight.new_full((), torch.nan).expand(weight.shape)
            weight.__class__, vars(weight)["joined"] = PackedParameter, self
        viewed = [(storage(), offset) for storage, offset in before]
        if not any(storage is not None for storage, _ in viewed):
            return True
        self.unpack()
        for weight, (storage, offset) in zip(weights, viewed, strict=True):
            if storage is not None:
                weight.data = weight.new_empty(0).set_(storage, offset, weight.shape, weight.stride())
        return False

    def unpack(self) -> None:
        with torch.inference_mode(False), torch.no_grad():
            for reference, values in zip(self._weights, self.matrix.to_dense().split(self.sizes), strict=True):
                if (weight := reference()) is not None:
                    weight.__class__ = nn.Parameter
                    weight.data = values.clone()
                    del vars(weight)["joined"]
        self._on_unpack()


class PackedWeights:
    """Decides which of a model's weights are packed. Whenever `version` changes, ask for their products again."""

    def __init__(self, dtype: torch.dtype, tied: Collection[Tensor]) -> None:
        self.version, self._passes_left = 0, _PASSES_BEFORE.get(dtype, 0)
        self._packings = collections.Counter(dict.fromkeys(map(id, tied), _MOST_PACKINGS))  # an embedding reads those

    def count_pass(self) -> None:
        self._passes_left -= 1
        self.version += self._passes_left == 0

    def product(
        self, weights: Sequence[Tensor], biases: Sequence[Tensor | None]
    ) -> Callable[[Tensor], Sequence[Tensor]] | None:
        """One product for all the weights. None if they are not to be packed."""
        if not (joined := self._joined(weights)):
            return None
        matrix, sizes, linear = joined.matrix, joined.sizes, _linear()

        def product(x: Tensor) -> Sequence[Tensor]:
            y = linear(x, matrix, None, "none", [], "")
            outputs = y.split_with_sizes(sizes, 1) if len(sizes) > 1 else (y,)
            return [own if bias is None else own.add_(bias) for own, bias in zip(outputs, biases, strict=True)]

        return product

    def _joined(self, weights: Sequence[Tensor]) -> _JoinedWeights | None:
        if (joined := vars(weights[0]).get("joined")) and joined.ids == list(map(id, weights)):
            return joined
        if self._passes_left > 0 or sum(each.numel() for each in weights) < _LEAST_VALUES:
            return None
        if not all(map(self._may_pack, weights)) or not _works(weights[0].dtype):
            return None
        self._packings.update(map(id, weights))
        joined = _JoinedWeights(weights, self._note_change)
        return joined if joined.take_over(weights) else None

    def _may_pack(self, weight: Tensor) -> bool:
        is_plain = type(weight) is nn.Parameter and weight.is_cpu and weight.is_contiguous() and not weight.is_shared()
        return is_plain and self._packings[id(weight)] < _MOST_PACKINGS

    def _note_change(self) -> None:
        self.version += 1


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
        return _linear()(x, matrix, None, "none", [], "")

    inputs = random_inputs(torch.device("cpu"), dtype, (5, 130), (97, 130))
    return not problem_with(packed, F.linear, inputs, backward=False)
