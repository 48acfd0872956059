"""A run's metrics.jsonl, and the metrics in it that are shown to people."""

import contextlib
import json
from pathlib import Path
from typing import Any

METRICS = "metrics.jsonl"
SHOWN_METRICS = {"loss": min, "cross_entropy": None, "accuracy": max, "margin": None, "reward": max, "exact_match": max}
"""Each with the function that finds its best value, if it is a measure of the result."""


def read_metrics(run: Path) -> list[dict[str, Any]]:
    """The steps in a run's folder, which can still be growing."""
    return list(filter(None, map(step_of, metric_lines(run))))


def metric_lines(run: Path) -> list[bytes]:
    return (run / METRICS).read_bytes().splitlines() if (run / METRICS).exists() else []


def step_of(line: bytes) -> dict[str, Any] | None:
    """None for a line that is not a step's."""
    with contextlib.suppress(ValueError, RecursionError):
        step = json.loads(line)
        if isinstance(step, dict) and all(type(step.get(key)) in (int, float) for key in ("step", "tokens", "seconds")):
            return step
    return None
