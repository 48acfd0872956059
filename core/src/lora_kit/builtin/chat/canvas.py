"""Shows an answer's canvas in the terminal while it is denoised."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from lora_kit.commands import printable

if TYPE_CHECKING:
    from lora_kit.decoding import Update
    from lora_kit.model import Model

_MASK = "\N{LIGHT SHADE}"


@contextlib.contextmanager
def canvas_view(model: Model) -> Iterator[Callable[[Update], None]]:
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    console = Console(stderr=True)

    def show(update: Update) -> None:
        canvas, text = update.generation.canvas, Text()
        end = next((at for at, token in enumerate(canvas) if token in model.stop_ids), len(canvas))
        styles = [
            "dim" if token == model.mask_id else "bold green" * (at in update.changes)
            for at, token in enumerate(canvas[:end])
        ]
        for style, run in itertools.groupby(zip(canvas, styles, strict=False), lambda pair: pair[1]):
            ids = [token for token, _ in run]
            text.append(_MASK * len(ids) if style == "dim" else printable(model.chat.vocabulary.decode(ids)), style)
        # A long canvas scrolls, so that the place being written stays in view.
        lines = text.wrap(console, console.width)
        busy = next((at for at, line in enumerate(lines) if _MASK in line.plain), len(lines))
        first = max(0, min(busy - console.height // 2, len(lines) - console.height + 2))
        live.update(Text("\n").join(lines[first : first + console.height - 2]), refresh=True)

    live = Live(console=console, transient=True, auto_refresh=False, redirect_stdout=False)
    with _no_echo(), live:
        yield show if console.is_terminal else lambda _: None


@contextlib.contextmanager
def _no_echo() -> Iterator[None]:
    """Keys that are typed meanwhile would move the cursor, and leave parts of the canvas on the screen."""
    if sys.platform == "win32" or not sys.stderr.isatty() or not _is_in_foreground():
        yield
        return
    import termios

    before, silent = termios.tcgetattr(sys.stdin), termios.tcgetattr(sys.stdin)
    silent[3] &= ~termios.ECHO  # the local modes
    try:
        termios.tcsetattr(sys.stdin, termios.TCSANOW, silent)
        yield
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSANOW, before)


def _is_in_foreground() -> bool:
    """A job in the background is suspended if it changes the terminal."""
    with contextlib.suppress(OSError):
        return os.tcgetpgrp(sys.stdin.fileno()) == os.getpgrp()
    return False
