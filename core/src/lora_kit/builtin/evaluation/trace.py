"""--trace: each pass's canvas and confidences, and a picture of the order in which an answer was filled."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lora_kit.builtin.reports.curves import check_plot, plot_output
from lora_kit.commands import Inputs, LoraKitError, check_replaceable, json_lines, printable
from lora_kit.decoding import Gaps, Generation
from lora_kit.processes import process_count

Location = str | os.PathLike[str]
Line = dict[str, Any]
_OPENING = b'{"pass": '
_MOST_LABELS = 160  # tokens that are written under the picture


def check_trace(trace: Location | None, plot: Location | None, inputs: Inputs | None = None) -> None:
    if not all(isinstance(each, str | os.PathLike) for each in (trace, plot) if each):
        raise LoraKitError(
            "`trace` and `trace_plot` are files to write. Give a name, such as trace.jsonl or order.png."
        )
    if (trace or plot) and process_count() > 1:
        raise LoraKitError("--trace follows the passes of one process. Run it without a launcher.")
    if trace and Path(trace).suffix.lower() == ".png":
        raise LoraKitError("--trace writes JSON Lines. For the picture, give --trace-plot.")
    if trace:
        check_replaceable(trace, lambda line: line.startswith(_OPENING), "a trace", inputs=inputs, every_line=True)
    if plot:
        check_plot(plot, "generate")


@contextlib.contextmanager
def tracing(trace: Location | None, plot: Location | None) -> Iterator[Callable[[Generation, int, int], None] | None]:
    """Yield a `watch` for `generate_in_order`. The picture is of the first answer."""
    check_trace(trace, plot)
    drawn: list[Line] = []
    watched: list[Generation] = []

    def watch(made: Generation, prompt: int, sample: int) -> None:
        is_first, before = not watched, list(made.decoder.progress()[0])
        watched[:] = watched or [made]

        def after_pass(gaps: Sequence[Gaps], logits: Tensor) -> None:
            line: Line = {"pass": made.passes, "prompt": prompt, "sample": sample} | _state(made, before, gaps, logits)
            before[:] = line["canvas"]
            write(line)
            drawn.extend([line] * bool(is_first and plot))

        made.watcher = after_pass if trace or is_first else None

    with json_lines(trace) as write:
        yield watch if trace or plot else None
    if plot and watched:
        with plot_output(plot, "generate") as (staging, metadata):
            _draw(drawn, len(watched[0].ids), staging, metadata)


def _state(made: Generation, before: Sequence[int], all_gaps: Sequence[Gaps], logits: Tensor) -> Line:
    """After a pass. A confidence is the probability of the model's favourite, before any rule of decoding."""
    model: Any = made.decoder.model
    canvas = [int(token) for token in made.decoder.progress()[0] or made.decoder.answer or ()]
    rows = [(gaps, place) for gaps in all_gaps for place in gaps.places]
    barred = ~model.allowed_tokens.to(logits.device)
    best = logits[: len(rows)].masked_fill(barred, -torch.inf).softmax(-1, dtype=torch.float32).amax(-1)  # [rows]
    confidences: list[float | None] = [None] * len(canvas)
    for (gaps, place), value in zip(rows, best.tolist(), strict=True):
        follows_refused_draft = len(all_gaps) > 1 and list(gaps.answer[:place]) != canvas[:place]
        if place < len(canvas) and not follows_refused_draft:
            confidences[place] = round(value, 6)
    changed = (at for at, token in enumerate(canvas) if at >= len(before) or token != before[at])
    return {
        "canvas": canvas,
        "tokens": [None if token == model.mask_id else model.chat.vocabulary.show([token]) for token in canvas],
        "filled": [at for at in changed if canvas[at] != model.mask_id],
        "confidences": confidences,
    }


def _draw(lines: Sequence[Line], length: int, path: Path, metadata: Mapping[str, str]) -> None:
    """A row for each pass, and a column for each token of the answer."""
    from matplotlib.figure import Figure

    length = max(length, 1)
    confidences = np.full((max(len(lines), 1), length), np.nan)  # [passes, tokens]
    for row, line in zip(confidences, lines, strict=False):
        row[: len(line["confidences"])] = [np.nan if each is None else each for each in line["confidences"][:length]]
    filled = np.array([(at, line["pass"]) for line in lines for at in line["filled"] if at < length]).reshape(-1, 2)
    size = np.clip([3 + 0.16 * length, 2.5 + 0.12 * len(confidences)], [6, 3.5], [28, 12])
    figure = Figure(figsize=(size[0], size[1]), layout="constrained")
    axes, extent = figure.subplots(), (-0.5, length - 0.5, len(confidences) + 0.5, 0.5)
    cells = axes.imshow(confidences, "Blues", vmin=0, vmax=1, aspect="auto", extent=extent, interpolation="nearest")
    axes.plot(*filled.T, "o", color="C1", markersize=5, label="written in this pass")
    axes.set(xlabel="token of the answer", ylabel="pass")
    axes.locator_params("y", integer=True)
    if lines and length <= _MOST_LABELS:
        tokens = [printable(each or "").replace("\n", r"\n") for each in lines[-1]["tokens"][:length]]
        axes.set_xticks(range(len(tokens)), tokens, rotation=90, fontsize=8, parse_math=False)
    figure.colorbar(cells, label="confidence")
    figure.legend(loc="outside lower center")
    figure.savefig(path, dpi=110, format="png", metadata=dict(metadata))
