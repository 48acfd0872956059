"""Prints results as they are: nothing in them is taken for markup."""

import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from lora_kit.common import size_text
from lora_kit.common.errors import printable
from lora_kit.common.metrics import SHOWN_METRICS

if TYPE_CHECKING:
    from lora_kit.training import TrainResult


def print_json(value: object) -> None:
    """Print a value as indented JSON."""
    print(json.dumps(value, indent=2, default=str))


def print_table(rows: Sequence[Sequence[object]]) -> None:
    """Print rows in aligned columns. An empty cell is a dash."""
    cells = [["-" if cell in (None, "") else printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def shown(value: object) -> object:
    """A figure as the commands print it."""
    return f"{value:.4f}" if isinstance(value, float) else f"{value:,}" if type(value) is int else value


def print_facts(facts: Mapping[str, object]) -> None:
    """Print names and values in two columns."""
    print_table([(name.replace("_", " "), shown(value)) for name, value in facts.items()])


def print_run(run: "TrainResult") -> None:
    """Print what a training command ends with."""
    facts: dict[str, object] = {
        "backbone": run.backbone,
        "objective": run.objective,
        "examples": run.examples,
        "steps": run.steps,
        "trainable parameters": run.trainable_parameters,
    }
    if run.model is None:
        parts = {f"  {name}": size_text(size) for name, size in run.estimated_memory.items()}
        total = {"estimated memory": size_text(sum(run.estimated_memory.values()))} if parts else {}
        return print_facts(facts | total | parts)
    lines = run.metrics or [{}]
    seconds = sum(line["seconds"] for line in run.metrics)
    ends = lines[0] | lines[-1]
    measures = tuple(name for name, best in SHOWN_METRICS.items() if best)
    facts |= {name: value for name, value in ends.items() if name in measures or name.partition("eval_")[2] in measures}
    if len(run.metrics) < run.steps:
        facts["steps"] = f"{len(run.metrics):,} of {run.steps:,}"
    if skipped := sum("skipped" in line for line in lines):
        facts["skipped steps"] = skipped
    if seconds:
        facts["tokens a second"] = round(sum(line["tokens"] for line in lines) / seconds)
    for name in (name for name in lines[-1] if name.endswith("_seconds")):
        spent = sum(line.get(name, 0) for line in lines)
        facts[f"time in {name.removesuffix('_seconds')}"] = f"{spent:.2f} s ({spent / seconds:.0%})"
    best = {"best adapter": f"{run.output / 'best'} (step {run.best_step:,})"} if run.best_step else {}
    print_facts(facts | {"adapter": run.output} | best)
