"""A stand-in for CUDA graphs on a CPU: it records a pass's operations once, and replays them on the same memory.

As in a real graph, no Python runs in a replay, every number is fixed, and a tensor that was replaced stays in use.
"""

import contextlib
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lora_kit.builtin.kernels.capture import CudaCapture
from lora_kit.parts import parts_of

aten = torch.ops.aten
_ON_THE_HOST = (
    aten._local_scalar_dense,
    aten.nonzero,
    aten.equal,
    aten.is_nonzero,
    aten.masked_select,
    aten.lift_fresh,
)


class RecordedGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.steps, self.replays = [], 0

    def __torch_dispatch__(self, operation, _, args=(), kwargs=None):
        if operation.overloadpacket in _ON_THE_HOST:
            raise RuntimeError(f"{operation} is not permitted when a stream is capturing")
        result = operation(*args, **kwargs or {})
        if not operation.is_view:
            self.steps.append((operation, args, kwargs or {}, result))
        return result

    def pool(self):
        return self._pool

    def capture_begin(self, pool, capture_error_mode):
        self._pool = pool or object()
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)
        for operation, _, _, result in self.steps:  # a capture computes nothing
            for tensor in () if operation._schema.is_mutable else tree_leaves(result):
                if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
                    tensor.fill_(torch.nan)

    def replay(self):
        self.replays += 1
        for operation, args, kwargs, recorded in self.steps:
            result = operation(*args, **kwargs)
            for place, values in zip(tree_leaves(recorded), tree_leaves(result), strict=True):
                if isinstance(place, torch.Tensor) and place.data_ptr() != values.data_ptr():
                    place.copy_(values)


def install(monkeypatch):
    """Returns the list of the graphs that are made."""
    made, stream = [], SimpleNamespace(wait_stream=lambda _: None)
    stand_ins = {"CUDAGraph": lambda: made.append(RecordedGraph()) or made[-1], "current_stream": lambda _: stream}
    stand_ins |= dict.fromkeys(("device", "stream"), lambda _: contextlib.nullcontext())
    stand_ins |= dict.fromkeys(("empty_cache", "get_sync_debug_mode", "set_sync_debug_mode"), lambda *_: None)
    for name, value in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr("lora_kit.builtin.kernels.capture._capture_stream", lambda _: stream)
    return made


def as_on_a_gpu(model):
    parts_of(model).network.kernels.replays.capture = CudaCapture(model.device)
    return model


def assert_replayed(model, graphs, caplog):
    assert parts_of(model).network.kernels.replays.capture, caplog.text
    assert caplog.text.count("Decoding with CUDA graphs") == 1
    assert sum(max(each.replays - 1, 0) for each in graphs) >= 8  # beyond the trials, whose results are not used
