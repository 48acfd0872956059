"""Notices and progress, on standard error."""

import contextlib
import datetime
import logging
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from lora_kit.common.errors import printable
from lora_kit.common.ranks import is_main_process

log = logging.getLogger("lora_kit")
Advance = Callable[..., None]
_SECONDS_BETWEEN_LINES = 15
_UNASKED = logging.INFO - 1  # a level that no program sets
_bars: list[Any] = []
_subjects: list[str] = []


def _prepare(record: logging.LogRecord) -> bool:
    """Escape a notice for whichever handler prints it, and say whether this process should."""
    record.msg, record.args = printable("".join(_subjects) + record.getMessage()), ()
    # Colab sets up logging by itself, so only elsewhere is the root's level the program's own choice.
    follows_root = log.level == _UNASKED and logging.root.handlers and "ipykernel" not in sys.modules
    if follows_root and record.levelno < logging.root.level:
        return False
    return is_main_process() or record.levelno >= logging.ERROR


class StandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError):  # the terminal has closed, and the run must still save
            print(record.getMessage(), file=sys.stderr)  # looked up each time: a progress bar redirects it


log.addFilter(_prepare)
if ("ipykernel" in sys.modules or (sys.stderr and sys.stderr.isatty())) and not log.level:  # someone is watching
    log.setLevel(_UNASKED)
    log.addHandler(_unasked := StandardError())
    _unasked.addFilter(lambda _: log.handlers == [_unasked] and not logging.root.handlers)  # a program's own come first


class WarnOnce:
    """Call it to warn, unless it has given that warning already, or any under the same `key`."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def __call__(self, message: str, key: str | None = None, *, again: bool = False) -> None:
        if again or (key or message) not in self._given:
            self._given.add(key or message)
            log.warning(message)


warn_once = WarnOnce()  # in this process


def size_text(size: float) -> str:
    """Bytes, in MiB or GiB."""
    return f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"


@contextlib.contextmanager
def progress(title: str, total: int | None = None, done: int = 0) -> Iterator[Advance]:
    """Yield `advance(count=1, note="")`. It drives a bar on a terminal, and otherwise logs a line now and then."""
    shows_bar = sys.stderr.isatty() and log.level <= logging.INFO and is_main_process()
    with (_bar if shows_bar else _lines)(title, total, done) as advance:
        yield advance


@contextlib.contextmanager
def _bar(title: str, total: int | None, done: int) -> Iterator[Advance]:
    from rich import progress as rich
    from rich.console import Console

    columns = (
        *(rich.TextColumn("{task.description}", markup=False), rich.BarColumn(16), rich.MofNCompleteColumn()),
        *(rich.TextColumn("{task.fields[note]}", markup=False), rich.TimeRemainingColumn()),
    )
    with contextlib.ExitStack() as stack:
        is_inner = bool(_bars)  # a terminal can show only one display, so it takes a further line while it lasts
        if not is_inner:
            display = rich.Progress(
                *columns, console=Console(stderr=True), redirect_stdout=False, speed_estimate_period=600
            )
            _bars.append(stack.enter_context(display))
            stack.callback(_bars.clear)
        bar = _bars[0]
        task = bar.add_task(printable(title), total=total, completed=done, note="")
        if is_inner:
            stack.callback(bar.remove_task, task)
        yield lambda count=1, note="": bar.update(task, advance=count, note=printable(note))


@contextlib.contextmanager
def _lines(title: str, total: int | None, done: int) -> Iterator[Advance]:
    started = last_line = time.monotonic()
    first = done

    def advance(count: int = 1, note: str = "") -> None:
        nonlocal done, last_line
        done += count
        if (now := time.monotonic()) - last_line < min(_SECONDS_BETWEEN_LINES, 2 + last_line - started) and not (
            note and done == total
        ):
            return
        last_line = now
        parts = [f"{title} {done:,}" + (f"/{total:,}" if total else ""), note]
        if total and done > first:
            left = min(round((now - started) / (done - first) * (total - done)), 10**12)
            parts.append(f"{datetime.timedelta(seconds=left)} left")
        log.info("  ".join(filter(None, parts)))

    yield advance


@contextlib.contextmanager
def about(subject: str) -> Iterator[None]:
    """A block whose notices begin with this."""
    _subjects.append(subject)
    try:
        yield
    finally:
        _subjects.pop()


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """A block with neither notices nor progress."""
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)
