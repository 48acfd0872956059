"""Tunes causal and diffusion models to turn real voice commands into JSON, and compares them.

    git clone https://github.com/sonos/nlu-benchmark
    python examples/snips.py nlu-benchmark runs/snips

On two CPU cores it takes about six hours. It can be stopped at any time, and goes on from what the folder has.
"""

import argparse
import collections
import hashlib
import json
import time
from pathlib import Path
from typing import Any, NamedTuple

from snips_rows import write_rows

import lora_kit
from lora_kit.commands import ReadSettings, print_table, progress
from lora_kit_speculative import train_drafter

SMOL, BERT = "HuggingFaceTB/SmolLM2-135M-Instruct", "answerdotai/ModernBERT-base"
SAME = {"template": "plain", "rank": 64, "batch_size": 4, "lr": 1e-3}
FEWER_TOKENS = {"weighting": "none", "min_noise": 0.1, "max_noise": 1}  # the recipe in docs/training.md
# The steps give each the same time, which is under an hour.
ADAPTERS: dict[str, dict[str, Any]] = {
    "causal-lm": {"model": SMOL, "steps": 1900},
    "causal-diffusion": {"model": SMOL, "steps": 1400},
    "block-diffusion": {"model": SMOL, "steps": 1550, **FEWER_TOKENS},
    "masked-lm": {"model": BERT, "steps": 1600, "long_canvas": 64, **FEWER_TOKENS},
}
DRAFTER: dict[str, Any] = {"own_answers": True, "steps": 600, "batch_size": 4}


class Line(NamedTuple):
    """Of the table."""

    adapter: str
    has_drafter: bool
    has_schema: bool

    @property
    def title(self) -> str:
        return self.adapter + " with a drafter" * self.has_drafter

    def decoding(self, folder: Path) -> dict[str, Any]:
        """The schema judges every answer, whether it is enforced or not."""
        schema = {"schema": str(folder / "schema.json"), "enforce": self.has_schema}
        return schema | ({"drafter": folder / "drafter"} if self.has_drafter else {})


def train(name: str, folder: Path) -> list[str]:
    """Returns its steps, and the minutes that they took. A finished run is only checked against these options."""
    data, output = folder / "train.jsonl", folder / name
    if name == "drafter":
        steps = train_drafter(folder / "causal-lm", data, output, resume=True, **DRAFTER).metrics
    else:
        steps = lora_kit.train(data=data, output=output, backbone=name, resume=True, **SAME | ADAPTERS[name]).metrics
    more = "+" * (name == "drafter")  # beyond those of its causal adapter
    return [f"{more}{len(steps):,}", f"{more}{sum(step['seconds'] for step in steps) / 60:.0f}"]


def answer_rows(line: Line, folder: Path, rows: Path) -> list[dict[str, Any]]:
    """In float32, so that the scores are the same on every machine. They are kept until an input changes."""
    adapters = [line.adapter, *["drafter"] * line.has_drafter]
    inputs = [rows, folder / "schema.json", *(folder / name / "adapter_model.safetensors" for name in adapters)]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in inputs)).hexdigest()[:8]
    path = folder / "answers" / f"{'-'.join(adapters)}{'-schema' * line.has_schema}-{digest}.jsonl"
    if not path.exists():
        alone: dict[str, Any] = {"batch_size": 1} if line.has_drafter else {}  # it drafts less in a batch
        lora_kit.evaluate(
            folder / line.adapter, rows, dtype="fp32", draws=1, predictions=str(path), **line.decoding(folder), **alone
        )
    return [json.loads(text) for text in path.read_bytes().splitlines()]


def slots(text: str) -> set[tuple[str, str]]:
    """An answer that is no JSON object has none."""
    try:
        return {(name, json.dumps(value)) for name, value in json.loads(text).items() if name != "intent"}
    except (ValueError, AttributeError):
        return set()


def scores(answers: list[dict[str, Any]]) -> list[str]:
    exact, valid, passes = (
        sum(each[name] for each in answers) / len(answers) for name in ("correct", "valid", "passes")
    )
    pairs = [(slots(each["prediction"]), slots(each["reference"])) for each in answers]
    f1 = (
        2
        * sum(len(found & wanted) for found, wanted in pairs)
        / sum(len(found) + len(wanted) for found, wanted in pairs)
    )
    error = (exact * (1 - exact) / len(answers)) ** 0.5
    return [f"{exact:.1%} ± {100 * error:.1f}", f"{f1:.3f}", f"{valid:.1%}", f"{passes:.1f}"]


def milliseconds(lines: list[Line], folder: Path, rows: Path, count: int) -> dict[Line, float]:
    """One request at a time, in the dtype that `auto` picks. The lines take turns at each, so that a machine's changing
    speed touches them all alike. Each has a model to itself, which packs its weights as its own passes call for.
    """
    models = {line: lora_kit.load(folder / line.adapter) for line in lines}
    settings = {line: model.decoding(**line.decoding(folder)) for line, model in models.items()}
    prompts = {line: list(lora_kit.Prompts(model, rows, ReadSettings(), count + 1)) for line, model in models.items()}
    seconds = collections.defaultdict[Line, float](float)
    with progress("Timing", count + 1) as advance:
        for number in (count, *range(count)):  # the first is before the clock starts
            for line, model in models.items():
                started = time.perf_counter()
                list(lora_kit.answer_all(model, [(number, prompts[line][number].ids)], settings[line]))
                seconds[line] += (time.perf_counter() - started) * (number < count)
            advance()
    return {line: 1000 * own / count for line, own in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("clone", type=Path)
    parser.add_argument("folder", type=Path)
    names = ["causal-lm", "drafter", *list(ADAPTERS)[1:]]
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="The adapters to compare.")
    parser.add_argument(
        "--rows", choices=["validation", "held-out"], default="validation", help="Choose settings on held-out."
    )
    parser.add_argument("--timed", type=int, default=50, help="How many of the rows to time.")
    given = parser.parse_args()
    folder, rows = given.folder, given.folder / f"{given.rows}.jsonl"
    write_rows(given.clone, folder)
    chosen = [name for name in names if name in given.only or (name == "causal-lm" and "drafter" in given.only)]
    training, answers = {}, {}
    for name in chosen:
        taken = train(name, folder)
        for has_schema in (False, True):
            line = Line("causal-lm" if name == "drafter" else name, name == "drafter", has_schema)
            training[line], answers[line] = taken, answer_rows(line, folder, rows)
    times = milliseconds(list(answers), folder, rows, given.timed)
    table = [["", "Schema", "Steps", "Minutes", "Exact match ± s.e.", "F1 of slots", "Valid", "Passes", "ms an answer"]]
    for line, own in answers.items():
        schema = "On" if line.has_schema else "Off"
        table.append([line.title, schema, *training[line], *scores(own), f"{times[line]:,.0f}"])
    print_table(table)
    for line in (line for line in answers if line.has_drafter):
        pairs = zip(answers[line], answers[line._replace(has_drafter=False)], strict=True)
        same = sum(ours["prediction"] == plain["prediction"] for ours, plain in pairs)
        print(f"The drafter changes {len(answers[line]) - same} answers{' under the schema' * line.has_schema}.")


if __name__ == "__main__":
    main()
