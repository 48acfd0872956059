"""Records the kernels that some work launches as a CUDA graph."""

import contextlib
import functools
import gc
import warnings
from collections.abc import Callable, Iterator

import torch
from torch import Tensor


class CudaCapture:
    """Its graphs share one pool of memory, so each one's output must be read before the next is replayed."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # Never replayed once its engine is gone. It keeps the pool in use: a dead one's memory is not used again.
        self._first: torch.cuda.CUDAGraph | None = None

    def __call__(self, work: Callable[[], Tensor]) -> Callable[[], Tensor]:
        graph, usual = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self._device)
        stream = _capture_stream(self._device)
        stream.wait_stream(usual)
        try:
            with torch.cuda.device(self._device), torch.cuda.stream(stream):
                work()  # builds kernels and workspaces, which a capture cannot
                with _refusing_waits():  # a wait would break the capture, which is hard to recover from
                    work()
                # Not `torch.cuda.graph`, which first empties the allocator's cache.
                with _without_collecting():
                    graph.capture_begin(self._first.pool() if self._first else None, capture_error_mode="thread_local")
                    try:
                        output = work()
                    finally:
                        graph.capture_end()
        finally:
            usual.wait_stream(stream)
        self._first = self._first or graph

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Always the same, since cuBLAS keeps a workspace for each stream that it has ever seen."""
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def _without_collecting() -> Iterator[None]:
    """Freeing an earlier engine's graphs would break a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def _refusing_waits() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that it is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
