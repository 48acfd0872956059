"""Turns Ctrl-C, SIGTERM and a closed terminal (SIGHUP) into a request to save and stop."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

from lora_kit.common import LoraKitError


class InterruptedRunError(LoraKitError):
    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_code = 128 + signal_number


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Yield the list of signals received. A second Ctrl-C stops at once."""
    received: list[int] = []

    def note(number: int, _: Any) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    numbers = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup means to carry on
        numbers.append(signal.SIGHUP)
    numbers *= threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
