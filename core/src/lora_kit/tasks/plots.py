"""The PNG files that commands draw, which replace only their own kind."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from lora_kit.common import LoraKitError, check_replaceable, file_output


def check_plot(name: str | os.PathLike[str], command: str) -> None:
    path = Path(name).expanduser()
    if path.suffix.lower() != ".png":
        raise LoraKitError(f"The plot is a PNG file. End the name {path} in .png.")

    def is_ours(_: bytes) -> bool:
        with path.open("rb") as file:
            return f"lora-kit {command}".encode() in file.read(256)

    check_replaceable(path, is_ours, f"a plot that `{command}` drew")


@contextlib.contextmanager
def plot_output(name: str | os.PathLike[str], command: str) -> Iterator[tuple[Path, dict[str, str]]]:
    """Yields a path to draw in, and the metadata by which a later run knows the file."""
    check_plot(name, command)
    with file_output(name) as staging:
        yield staging, {"Software": f"lora-kit {command}"}
