"""Answers the prompts in data files, into a file that grows as they come."""

import contextlib
import json
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lora_kit.builtin.evaluation.predictions import (
    check_predictions_file,
    check_same_inputs,
    prediction_row,
    shown_prompt,
)
from lora_kit.builtin.prompts import Prompts
from lora_kit.commands import (
    DecodeSettings,
    LoraKitError,
    ModelSettings,
    ReadSettings,
    decoding_options,
    flag,
    growing_output,
    log,
    name_some,
    note_file,
    read_json,
    split_options,
    write_json,
)
from lora_kit.model import LazyModel, Model
from lora_kit.objectives import content_digest
from lora_kit.processes import on_main_process, sync_errors


@sync_errors()
def write_answers(
    source: str | os.PathLike[str],
    data: Sequence[str],
    output: str,
    *,
    system: str | None,
    resume: bool,
    watch: Any = None,
    **options: Any,
) -> int:
    """Return how many the file has. `options` are those of `lora-kit generate`."""
    model_settings, decoding, reading = split_options(options, ModelSettings, decoding_options(), ReadSettings)
    check_predictions_file(output, data, resume)
    lazy = LazyModel(source, model_settings)
    decoding, prompts = lazy.meta.decoding(**decoding.given()), Prompts(lazy.meta, data, reading, system=system)
    kept: list[int] = []  # the sizes of the lines that stay
    adders = []

    def keep(path: Path) -> int:
        kept.extend(_finished_lines(path, prompts, decoding) if resume else ())
        return sum(kept)

    with contextlib.ExitStack() as stack:
        on_main_process(lambda: adders.append(stack.enter_context(growing_output(output, keep))))
        model, done = lazy.load(), on_main_process(lambda: len(kept))
        check_same_inputs(model, data, reading, decoding)
        note, facts = note_file(Path(output).expanduser().resolve(), "settings"), _facts(model, decoding)
        inputs, first = [content_digest(str(prompt.ids))[:8] for prompt in prompts], done - done % decoding.samples
        if done:
            on_main_process(
                lambda: _check_unchanged(output, note, facts, inputs[: math.ceil(done / decoding.samples)], done)
            )
        for index, (prompt, answer) in enumerate(
            prompts.answers(model, decoding, first // decoding.samples, watch), first
        ):
            for add in adders if index >= done else ():
                if index == done:  # the note describes the earlier answers for as long as the file has them
                    add("")
                    with contextlib.suppress(LoraKitError):  # a read-only cache
                        write_json(note, facts | {"inputs": " ".join(inputs)})
                row = prediction_row(model, prompt, answer, index, decoding)
                add(json.dumps(row, ensure_ascii=False) + "\n")
    return len(prompts) * decoding.samples


def _finished_lines(path: Path, prompts: Prompts, settings: DecodeSettings) -> list[int]:
    """The size of each whole line, provided that they answer the first of these prompts."""
    sizes, expected = [], (shown_prompt(prompt) for prompt in prompts for _ in range(settings.samples))
    with path.open("rb") as file:
        for number, line in enumerate((line for line in file if line.endswith(b"\n")), 1):
            if (row := json.loads(line)).keys() & {"correct", "cut_off"}:
                raise LoraKitError(f"Cannot resume {path}: `eval` wrote it. Give another --output.")
            if row["prompt"] != next(expected, None):
                raise LoraKitError(
                    f"Cannot resume {path}: line {number} answers another prompt. Give the same --data, --system and "
                    "--samples, or another --output."
                )
            sizes.append(len(line))
    return sizes


def _facts(model: Model, settings: DecodeSettings) -> dict[str, Any]:
    """What decides the answers, as JSON would hold it."""
    origin = model.origin()
    options = {name: origin["options"].get(name) for name in ("backbone", "dtype", "quantize")} | model.record()[
        "usage"
    ]
    options["template"] = model.chat.template
    facts = settings.model_dump(mode="json", exclude={"batch_size", "token_budget"}) | options
    facts |= {"model_config": content_digest(model.source.config), "tokenizer": model.chat.fingerprint}
    return facts | {"model": origin["base"]["weights"], "adapter": origin["adapter"]}


def _check_unchanged(output: str, note: Path, facts: dict[str, Any], inputs: Sequence[str], done: int) -> None:
    """`inputs` has a hash of the token ids of each prompt that was answered."""
    if not note.exists():
        log.warning(f"Resuming after {done:,} answers. Their model and options are unknown here, and are not checked.")
        return
    before = read_json(note)
    if "inputs" not in before:
        log.warning("An earlier lora-kit wrote these answers, so the config, tokenizer and tools are not checked.")
        before = {name: facts[name] for name in ("model_config", "tokenizer")} | before
    earlier = before.pop("inputs", " ".join(inputs)).split()
    if changed := [flag(name) for name in before | facts if facts.get(name) != before.get(name)]:
        raise LoraKitError(f"Cannot resume {output}: {name_some(changed)} changed. Use the same, or another --output.")
    if odd := next(
        (number for number, pair in enumerate(zip(earlier, inputs, strict=False), 1) if pair[0] != pair[1]), None
    ):
        raise LoraKitError(
            f"Cannot resume {output}: prompt {odd:,} now has other tokens, as after a change of its tools. Give the "
            "same --data, or another --output."
        )
    log.info(f"Resuming after {done:,} answers.")
