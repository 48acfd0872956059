"""A parameter whose values are held elsewhere, in another layout, until something reads or writes it."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from lora_kit.builtin.kernels.pages import release_mapped

_FACTS = ("shape", "dtype", "device", "ndim", "nbytes", "is_cpu", "is_cuda", "is_meta", "requires_grad", "grad")
_NEED_NO_VALUES = {
    *(getattr(Tensor, name).__get__ for name in _FACTS),
    *(Tensor.__len__, Tensor.dim, Tensor.size, Tensor.numel, Tensor.is_floating_point, Tensor.requires_grad_),
}


class StandIn(nn.Parameter):
    """The parameter stays the same object throughout, so whoever holds it need not know."""

    values_of: Callable[[], Tensor]

    def __new__(cls, like: Tensor) -> "StandIn":
        return Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=like.device)  # noqa: SLF001

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        for each in () if function in _NEED_NO_VALUES else tree_leaves((args, kwargs)):
            restore(each)
        with torch._C.DisableTorchFunctionSubclass():  # noqa: SLF001 - as PyTorch documents it
            return function(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, operation: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For the few functions that skip the above, such as `torch.tensor`."""
        args, kwargs = tree_map_only(cls, lambda each: each.values_of(), (args, kwargs or {}))
        return operation(*args, **kwargs)

    def __deepcopy__(self, memo: Any) -> Any:
        restore(self)
        return self.__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        restore(self)
        return self.__reduce_ex__(protocol)


def stand_in_for(weight: Tensor, values_of: Callable[[], Tensor]) -> bool:
    """Free a contiguous parameter's memory. Not if a view of it is in use, whose writes would then miss the model."""
    storage, place = weakref.ref(weight.untyped_storage()), (weight.storage_offset(), weight.shape, weight.stride())
    release_mapped(weight.data_ptr(), weight.nbytes)
    with torch.inference_mode(False):
        new = StandIn(weight)
        vars(new).update(vars(weight), values_of=values_of)
        try:
            torch.utils.swap_tensors(weight, new)
        except RuntimeError:  # something else holds it, such as a graph of autograd's
            return False
        del new
        if (viewed := storage()) is not None:
            _become(weight, torch.empty(0, dtype=weight.dtype).set_(viewed, *place))
    return viewed is None


def restore(weight: object) -> None:
    if isinstance(weight, StandIn):
        with torch.inference_mode(False):
            _become(weight, weight.values_of())


def _become(weight: Tensor, values: Tensor) -> None:
    new = nn.Parameter(values, weight.requires_grad)
    vars(new).update({name: value for name, value in vars(weight).items() if name != "values_of"})
    torch.utils.swap_tensors(weight, new)
