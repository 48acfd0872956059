"""Draws the curves of runs' metrics, into PNG files that replace only their own kind. Nothing here loads torch."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from lora_kit.commands import SHOWN_METRICS, LoraKitError, check_replaceable, file_output

HELD_OUT = {name: best for name, best in SHOWN_METRICS.items() if best}
Lines = Sequence[Mapping[str, Any]]


def points(lines: Lines, name: str) -> list[tuple[int, float]]:
    """Each step that measured it, and its value. A held-out measure begins at step 0."""
    found = [(0, line.get(f"start_{name}")) for line in lines[:1]] + [(line["step"], line.get(name)) for line in lines]
    return [(step, value) for step, value in found if isinstance(value, int | float)]


def smoothed(values: Sequence[float]) -> list[float]:
    """The mean of the tenth of the run around each value, so that it does not lag."""
    reach, sums, at = max(1, len(values) // 20), np.cumsum([0, *values]), np.arange(len(values))
    first, last = np.maximum(at - reach, 0), np.minimum(at + reach + 1, len(values))
    return ((sums[last] - sums[first]) / (last - first)).tolist()


def main_metric(lines: Lines) -> str:
    return "reward" if any("reward" in line for line in lines) else "loss"  # a policy's loss says nothing of progress


def draw_curves(runs: Mapping[str, Lines], path: Path | BinaryIO, metadata: Mapping[str, str] | None = None) -> None:
    """A colour for each run. The held-out loss has its own panel: training's has other noise and other weights."""
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    metrics = list(dict.fromkeys(map(main_metric, runs.values())))
    held_out = [f"eval_{metric}" for metric in (*metrics, "exact_match")]
    panels = metrics + [name for name in held_out if any(points(lines, name) for lines in runs.values())]
    figure = Figure(figsize=(1.5 + 4.5 * len(panels), 4.4), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        metric = name.removeprefix("eval_")
        for number, lines in enumerate(runs.values()):
            if metric not in (main_metric(lines), "exact_match") or not (found := points(lines, name)):
                continue
            (steps, values), colour = zip(*found, strict=True), f"C{number % 10}"
            if name == metric:
                axes.plot(steps, values, colour, alpha=0.2, linewidth=0.8)
            axes.plot(steps, smoothed(values) if name == metric else values, colour + "o--" * (name != metric))
        axes.set(
            xlabel="step", ylabel=metric.replace("_", " "), title="held-out" if name != metric else "training, smoothed"
        )
        axes.locator_params("x", integer=True)
        axes.grid(alpha=0.3)
    if len(runs) > 1:
        keys = [Line2D([], [], color=f"C{number % 10}") for number in range(len(runs))]
        legend = figure.legend(keys, list(runs), loc="outside lower center", ncols=min(len(keys), 2 * len(panels)))
        for text in legend.get_texts():
            text.set_parse_math(False)  # a folder's name can hold a $
    figure.savefig(path, dpi=110, format="png", metadata=metadata)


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
