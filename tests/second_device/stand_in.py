"""A stand-in for a GPU: CPU tensors that PyTorch takes for another device's. Import it in a process of its own.

It raises where an operation mixes devices, and lists each place where a GPU would have to wait. It cannot reach code
that asks for CUDA by name.
"""

import contextlib
import traceback

import torch
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
_READS = (aten._local_scalar_dense, aten.nonzero, aten.equal, aten.is_nonzero, aten.masked_select)
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
waits = []


class _Backend(backend_registration._DummyBackendModule):
    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def device(self, _):
        return contextlib.nullcontext()


backend_registration._setup_privateuseone_for_python_backend("sim", backend_module=_Backend())
DEVICE = torch.device("sim", 0)


def _wait():
    frame = [each for each in traceback.extract_stack() if "/src/lora_kit" in each.filename][-1]
    waits.append(f"{frame.filename.rpartition('/src/')[2]}:{frame.lineno}")


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=DEVICE, **layout)
        tensor.held = values
        return tensor

    def __tensor_flatten__(self):
        return ["held"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return OnDevice(inner["held"])

    @classmethod
    def __torch_dispatch__(cls, operation, _, args=(), kwargs=None):
        return _dispatch(operation, args, dict(kwargs or {}))

    def __getitem__(self, index):
        return torch.Tensor.__getitem__(self, _as_tensors(index))

    def __setitem__(self, index, value):
        torch.Tensor.__setitem__(self, _as_tensors(index), value)

    def tolist(self):
        _wait()
        return self.held.tolist()


def _as_tensors(index):
    """PyTorch would make a list into a tensor on the device, in a way that Python never sees."""
    if isinstance(index, tuple):
        return tuple(map(_as_tensors, index))
    return torch.tensor(index, dtype=torch.int64) if isinstance(index, list) else index


def _dispatch(operation, args, kwargs):
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    reads_device = any(isinstance(each, OnDevice) for each in tensors)
    ends_on_device = reads_device if kwargs.get("device") is None else torch.device(kwargs["device"]).type == "sim"
    if not reads_device and not ends_on_device:
        return operation(*args, **kwargs)
    kind = operation.overloadpacket
    on_host = [each for each in tensors if not isinstance(each, OnDevice) and each.dim() and not each.is_meta]
    if kind in (aten.copy_, aten._to_copy):
        is_queued = ends_on_device and (kwargs.get("non_blocking") or args[2:] == (True,))
        if (on_host or not ends_on_device) and not is_queued:
            _wait()
    elif kind in _INDEXING and all(any(each is index for index in args[1]) for each in on_host):
        if on_host or any(index is not None and index.dtype == torch.bool for index in args[1]):
            _wait()
    elif on_host and reads_device:
        raise RuntimeError(f"{operation} mixes devices")
    elif kind in _READS:
        _wait()
    if ends_on_device and kwargs.get("device") is not None:
        kwargs["device"] = torch.device("cpu")
    given = {id(getattr(each, "held", each)): each for each in tensors}

    def wrap(result):
        if operation._schema.is_mutable and id(result) in given:
            return given[id(result)]
        return OnDevice(result) if ends_on_device else result

    args, kwargs = tree_map_only(OnDevice, lambda each: each.held, (args, kwargs))
    return tree_map_only(torch.Tensor, wrap, operation(*args, **kwargs))


class _Mode(TorchDispatchMode):
    def __torch_dispatch__(self, operation, _, args=(), kwargs=None):
        return _dispatch(operation, args, dict(kwargs or {}))


def _through_the_host(make):
    def made(*values, device=None, **options):
        is_ours = device is not None and torch.device(device).type == "sim"
        return make(*values, **options).to(device) if is_ours else make(*values, device=device, **options)

    return made


def install():
    """Make it this machine's accelerator. Run everything inside the block that this returns."""
    torch.tensor, torch.as_tensor = _through_the_host(torch.tensor), _through_the_host(torch.as_tensor)
    torch.accelerator.current_accelerator = lambda **_: torch.device("sim")
    torch.accelerator.device_count = lambda: 1
    torch.accelerator.get_memory_info = lambda _: (80 << 30, 80 << 30)
    torch.accelerator.memory_reserved = torch.accelerator.memory_allocated = torch.accelerator.synchronize = lambda _: 0
    return _Mode()
