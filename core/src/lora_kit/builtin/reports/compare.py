"""Puts runs side by side, from what their folders hold. It loads no model, and a run can still be going."""

import os
import tomllib
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lora_kit.builtin.reports.curves import HELD_OUT, Lines, draw_curves, main_metric, plot_output, points, smoothed
from lora_kit.commands import DataSettings, LoraKitError, SplitSettings, TrainSettings, log, read_metrics

_DECIDE_HELD_OUT = {
    "eval_data",
    "template",
    "template_options",
    "processor_options",
    *SplitSettings.options(),
    *DataSettings.options(),
}


@dataclass(frozen=True)
class Comparison:
    """Each row of `settings` and `results` has a value for each of the `runs`, or None where a run has none."""

    runs: list[str]
    settings: dict[str, list[Any]]
    """Only those that differ."""
    results: dict[str, list[Any]]


def compare(runs: Sequence[str | os.PathLike[str]], *, plot: str | os.PathLike[str] | None = None) -> Comparison:
    """The settings in which runs differ, and their results. `plot` is a PNG file to draw their curves in."""
    if isinstance(runs, str | os.PathLike) or len(names := list(dict.fromkeys(map(str, runs)))) < 2:
        raise LoraKitError("Give the folders of two or more different runs.")
    configs, metrics = zip(*(_read(Path(name).expanduser()) for name in names), strict=True)
    settings = {name: row for name, row in _rows(configs).items() if any(value != row[0] for value in row)}
    _warn_of_other_measures(configs, settings)
    if plot is not None:
        with plot_output(plot, "compare") as (staging, metadata):
            draw_curves(dict(zip(names, metrics, strict=True)), staging, metadata)
    return Comparison(names, settings, _rows([_results(lines) for lines in metrics]))


def _warn_of_other_measures(configs: Sequence[dict[str, Any]], differing: Collection[str]) -> None:
    is_split = any("eval_split" in config for config in configs)
    causes = [name for name in differing if name in _DECIDE_HELD_OUT or (name == "data" and is_split)]
    if causes and (is_split or any("eval_data" in config for config in configs)):
        log.warning(
            f"These runs differ in {', '.join(causes)}, so they may have been measured on different held-out examples. "
            "Compare them with `eval` on one file."
        )


def _read(folder: Path) -> tuple[dict[str, Any], Lines]:
    try:
        config = tomllib.loads((folder / "config.toml").read_text("utf-8-sig"))
        lines = read_metrics(folder)
    except (OSError, ValueError) as error:
        raise LoraKitError(
            f"Cannot read the run in {folder}: {error}. Give the --output of a training command that has taken a step."
        ) from error
    if not lines:
        raise LoraKitError(f"The run in {folder} has no steps. Wait for the run's first, or leave it out.")
    # A config that is older than an option ran with its default.
    config = TrainSettings(eval_split=config.get("eval_split")).as_recorded(config).plain() | config
    return {name: value for name, value in config.items() if name not in ("output", "format_version")}, lines


def _results(lines: Lines) -> dict[str, Any]:
    seconds, tokens = (sum(line[name] for line in lines) for name in ("seconds", "tokens"))
    found = {"steps": len(lines), "tokens": tokens, "minutes": seconds / 60}
    found |= {"tokens_a_second": round(tokens / seconds)} if seconds else {}
    if trained := points(lines, name := main_metric(lines)):
        found[f"smoothed_{name}"] = smoothed([value for _, value in trained])[-1]
    for name, best in HELD_OUT.items():
        if measured := [point for point in points(lines, f"eval_{name}") if point[0]]:
            step, value = best(measured, key=lambda point: point[1])
            found[f"start_eval_{name}"] = lines[0].get(f"start_eval_{name}")
            found |= {f"last_eval_{name}": measured[-1][1], f"best_eval_{name}": value, f"best_eval_{name}_step": step}
    return found


def _rows(columns: Sequence[dict[str, Any]]) -> dict[str, list[Any]]:
    return {name: [column.get(name) for column in columns] for own in columns for name in own}
