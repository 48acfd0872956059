"""Tunes causal and diffusion models to turn real voice commands into JSON, and compares them.

    git clone https://github.com/sonos/nlu-benchmark
    python examples/snips.py nlu-benchmark runs/snips

Its parts add up to about eleven hours of one CPU core. It can be stopped, and goes on from what the folder has.
To try other settings, change them below and give a new folder.
"""

import argparse
import hashlib
import json
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from snips_rows import write_rows

import lora_kit
from lora_kit.commands import ReadSettings, print_table, progress
from lora_kit_speculative import train_drafter

SMOL, BERT = "HuggingFaceTB/SmolLM2-135M-Instruct", "answerdotai/ModernBERT-base"
SAME = {"template": "plain", "rank": 64, "batch_size": 4, "lr": 1e-3}
FEWER_TOKENS = {"weighting": "none", "min_noise": 0.1, "max_noise": 1}  # the recipe in docs/training.md
# The steps give each about the same time: 70 minutes of one core.
ADAPTERS: dict[str, dict[str, Any]] = {
    "causal-lm": {"model": SMOL, "steps": 1900},
    "causal-diffusion": {"model": SMOL, "steps": 1400},
    "block-diffusion": {"model": SMOL, "steps": 1550, **FEWER_TOKENS},
    "masked-lm": {"model": BERT, "steps": 1600, "long_canvas": 64, **FEWER_TOKENS},
}
DRAFTER: dict[str, Any] = {"own_answers": True, "steps": 600, "batch_size": 4}
WARM_UP = 70  # passes before the clock starts, within which a CPU packs the weights


class Line(NamedTuple):
    """Of the table."""

    adapter: str
    has_drafter: bool
    has_schema: bool
    phrases_alone: bool = False  # of the drafter, which shows what its weights add

    @property
    def title(self) -> str:
        return self.adapter + " with a drafter" * self.has_drafter + "'s phrases" * self.phrases_alone

    def decoding(self, folder: Path) -> dict[str, Any]:
        """The schema judges every answer, whether it is enforced or not."""
        schema = {"schema": str(folder / "schema.json"), "enforce": self.has_schema}
        drafts = {"drafter": folder / "drafter", "draft_noise": not self.phrases_alone}
        return schema | (drafts if self.has_drafter else {})


def lines_of(name: str) -> list[Line]:
    if name != "drafter":
        return [Line(name, False, has_schema) for has_schema in (False, True)]
    return [Line("causal-lm", True, has_schema, alone) for alone in (True, False) for has_schema in (False, True)]


def train(name: str, folder: Path) -> list[str]:
    """Returns its steps, and the minutes that they took. A finished run is not trained again."""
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
    inputs += [folder / "drafter/phrases.json"] * line.has_drafter
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in inputs)).hexdigest()[:8]
    words = *adapters, *["phrases"] * line.phrases_alone, *["schema"] * line.has_schema, digest
    path = folder / "answers" / f"{'-'.join(words)}.jsonl"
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


def request_timer(line: Line, is_merged: bool, folder: Path, rows: Path) -> Callable[[int], float]:
    """From a row's number to its seconds. It has a model to itself, which packs its weights as its passes call for."""
    model = lora_kit.load(folder / line.adapter, merge=is_merged, allow_different_base=is_merged and line.has_drafter)
    settings, prompts = model.decoding(**line.decoding(folder)), list(lora_kit.Prompts(model, rows, ReadSettings()))

    def answer(number: int) -> Any:
        return next(lora_kit.answer_all(model, [(number, prompts[number].ids)], settings))

    passes, last_rows = 0, reversed(range(len(prompts)))
    while passes < WARM_UP:
        passes += answer(next(last_rows)).passes
    return lambda number: timeit.timeit(lambda: answer(number), number=1)


def milliseconds(lines: list[Line], folder: Path, rows: Path, count: int) -> dict[Line, list[str]]:
    """With the adapter apart, and merged. One request at a time, in the dtype that `auto` picks. All take turns at each
    row, so that a machine's changing speed touches them alike.
    """
    timers = {line: [request_timer(line, is_merged, folder, rows) for is_merged in (False, True)] for line in lines}
    seconds = {line: np.zeros(2) for line in lines}
    with progress("Timing", count) as advance:
        for number in range(count):
            for line, both in timers.items():
                seconds[line] += [timer(number) for timer in both]
            advance()
    return {line: [f"{1000 * each / count:,.0f}" for each in own] for line, own in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("clone", type=Path)
    parser.add_argument("folder", type=Path)
    names = ["causal-lm", "drafter", *list(ADAPTERS)[1:]]
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="The adapters to compare.")
    parser.add_argument(
        "--rows", choices=["validation", "held-out"], default="validation", help="Choose settings on held-out."
    )
    parser.add_argument("--timed", type=int, default=50, help="How many of the rows to time. It can be 0.")
    given = parser.parse_args()
    folder, rows = given.folder, given.folder / f"{given.rows}.jsonl"
    write_rows(given.clone, folder)
    chosen = [name for name in names if name in given.only or (name == "causal-lm" and "drafter" in given.only)]
    training, answers = {}, {}
    for name in chosen:
        taken = train(name, folder)
        for line in lines_of(name):
            training[line], answers[line] = ["", ""] if line.phrases_alone else taken, answer_rows(line, folder, rows)
    count = min(given.timed, *map(len, answers.values()))
    times = milliseconds(list(answers), folder, rows, count) if count > 0 else {}
    table = [["", "Schema", "Steps", "Minutes", "Exact match", "F1 of slots", "Valid", "Passes", "ms", "ms, merged"]]
    for line, own in answers.items():
        schema = "On" if line.has_schema else "Off"
        table.append([line.title, schema, *training[line], *scores(own), *times.get(line, ["", ""])])
    print_table(table)
    for line in (line for line in answers if line.has_drafter):
        pairs = zip(answers[line], answers[Line(line.adapter, False, line.has_schema)], strict=True)
        changed = sum(ours["prediction"] != plain["prediction"] for ours, plain in pairs)
        print(f"{line.title}{', under the schema' * line.has_schema}: {changed} answers differ from plain decoding's.")


if __name__ == "__main__":
    try:
        main()
    except lora_kit.LoraKitError as error:
        raise SystemExit(str(error)) from None
