"""Messages between processes, and ending them all when one fails."""

import atexit
import contextlib
import datetime
import functools
import os
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from lora_kit.common import LoraKitError, log, name_some
from lora_kit.common.ranks import is_main_process, process_count, rank

Value = TypeVar("Value")
_NO_TIMEOUT = datetime.timedelta(days=365)  # a download may take any time, and a death is noticed without a timeout
_SECONDS_TO_FAIL_TOO = 5  # most errors arise in every process, and each should get to raise its own
_LOST = "Another process has failed or died, so this one stops. Fix the cause that it gave; a run can then --resume."
_INTERFACE = (
    " Messages go through gloo, also beside NCCL. On several machines, set GLOO_SOCKET_IFNAME to the network interface "
    "that joins them, such as eth0."
)
_MESSAGE_BYTES = 4096  # bytes of a message round the ring
_is_watching = False


def join() -> None:
    """Start PyTorch's default group, unless the program has."""
    if dist.is_initialized():
        return
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    try:
        dist.init_process_group(backend)
    except (ValueError, RuntimeError) as error:
        raise LoraKitError(
            f"The {process_count()} processes could not meet ({error}). Start them with torchrun, or unset WORLD_SIZE."
            + _INTERFACE
        ) from error
    atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())


@functools.cache
def _group(purpose: str) -> Any:
    join()
    try:
        return dist.new_group(backend="gloo", timeout=_NO_TIMEOUT, group_desc=purpose)
    except RuntimeError as error:
        raise LoraKitError(f"The processes could not reach one another ({error}).{_INTERFACE}") from error


def gather(value: Value) -> list[Value]:
    """Every process's value, by rank. It waits for the slowest, however long."""
    if process_count() == 1:
        return [value]
    values: list[Any] = [None] * process_count()
    dist.all_gather_object(values, value, group=_group("messages"))
    return values


def on_main_process(work: Callable[[], Value]) -> Value:
    """Run `work` on rank 0 alone. Every process gets its result, or its error."""
    if process_count() == 1:
        return work()
    outcome: list[Any] = [None, None]
    if is_main_process():
        try:
            outcome[0] = work()
        except LoraKitError as error:
            outcome[1] = LoraKitError(str(error), code=error.code, option=error.option, reason=error.reason)
    dist.broadcast_object_list(outcome, group=_group("messages"), src=0)
    if outcome[1]:
        raise outcome[1]
    return outcome[0]


def assert_same_on_all_ranks(facts: Mapping[str, Any]) -> None:
    """Raise unless every process has the same values."""
    first, *others = gather(dict(facts))
    if odd := sorted({name for other in others for name in first | other if first.get(name) != other.get(name)}):
        raise LoraKitError(
            f"The processes differ in: {name_some(odd)}. Give every machine the same command, files and versions."
        )


@contextlib.contextmanager
def sync_errors() -> Iterator[None]:
    """A block that every process runs. If one fails or dies in it, the others end too, even inside a collective.

    The processes form a ring. Each has a thread that waits to hear how the one before it left the block.
    """
    global _is_watching
    if process_count() == 1 or _is_watching:
        yield
        return
    ring, has_left, cause = _group("ring"), threading.Event(), ""
    watcher = threading.Thread(target=_watch, args=(ring, has_left), daemon=True)
    watcher.start()
    _is_watching = True
    try:
        yield
        gather(None)
    except BaseException as error:
        if isinstance(error, dist.DistNetworkError) or "gloo/transport" in str(error):
            raise LoraKitError(cause := _LOST) from error
        # A launcher may end this process before it can say why, so the next says it too.
        told = str(error) if isinstance(error, LoraKitError) else traceback.format_exc()[-_MESSAGE_BYTES // 2 :]
        cause = f"Another process (rank {rank()}) has failed, so this one stops: {told}"
        raise
    finally:
        _is_watching = False
        has_left.set()
        message = torch.tensor(
            list(cause.encode(errors="replace")[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES)), dtype=torch.uint8
        )
        with contextlib.suppress(
            RuntimeError
        ):  # the next is dead, or dying, in which case the message would never leave
            sending: Any = dist.isend(message, (rank() + 1) % process_count(), ring)
            sending.wait(datetime.timedelta(seconds=_SECONDS_TO_FAIL_TOO))
        watcher.join()


def _watch(ring: Any, has_left: threading.Event) -> None:
    message = torch.empty(_MESSAGE_BYTES, dtype=torch.uint8)
    try:
        dist.recv(message, (rank() - 1) % process_count(), ring)
        cause, grace = bytes(message.tolist()).decode(errors="replace").strip(), _SECONDS_TO_FAIL_TOO
    except RuntimeError:
        cause, grace = _LOST, 1
    if cause and not has_left.wait(grace):
        log.error(f"Error: {cause}")
        os._exit(1)  # nothing gentler wakes a thread that waits in a collective
