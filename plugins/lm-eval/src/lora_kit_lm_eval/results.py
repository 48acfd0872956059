"""lm-eval's results as rows of scores and of predictions."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from lm_eval.utils import handle_non_serializable

# Each file's first line begins with its header, by which a rerun knows it.
RESULTS = {"format": "lora-kit benchmark", "version": 1}
PREDICTIONS = {"format": "lora-kit benchmark predictions", "version": 1}


def scores(found: Mapping[str, Any], variant: str) -> list[dict[str, Any]]:
    """A row for each metric and filter of each task and group in lm-eval's results."""
    rows = []
    for task, values in found["results"].items():
        for key, value in values.items():
            metric, comma, filter_name = key.partition(",")
            if comma and not metric.endswith("_stderr"):
                error = values.get(f"{metric}_stderr,{filter_name}")
                rows.append(
                    {"task": task, "model": variant, "metric": metric, "filter": filter_name, "value": value}
                    | {"stderr": None if isinstance(error, str) else error, "shots": found["n-shot"].get(task)}
                    | {"examples": values.get("sample_len")}
                )
    return plain(rows)


def predictions(found: Mapping[str, Any], variant: str, reasoning: Mapping[Any, list[str]]) -> Iterator[dict[str, Any]]:
    """lm-eval's own record of each example, once for each filter, with any `reasoning` by task and example."""
    for task, samples in found.get("samples", {}).items():
        for sample in samples:
            thoughts = reasoning.get((task, sample["doc_id"]), ())
            line = PREDICTIONS | {"task": task, "model": variant} | sample
            yield plain(line | {"reasoning": thoughts} if any(thoughts) else line)


def plain(value: Any) -> Any:
    """As strict JSON holds it, which has no infinity."""
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return value
    return plain(value.tolist() if hasattr(value, "tolist") else handle_non_serializable(value))
