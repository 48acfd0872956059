"""Answers the prompts in data files, into a file."""

import os
from collections.abc import Sequence
from typing import Any

from lora_kit.model.loading import inspect_then_load
from lora_kit.processes.collectives import together
from lora_kit.settings import DecodeSettings, ModelSettings, ReadSettings, split_options
from lora_kit.tasks.prompts import Prompts, agree_on_inputs, answer, check_destination, json_lines


@together()
def write_answers(source: str | os.PathLike[str], data: Sequence[str], output: str, **options: Any) -> int:
    """Return how many were written. `options` are those of `lora-kit generate`."""
    model_settings, decoding, reading = split_options(options, ModelSettings, DecodeSettings, ReadSettings)
    check_destination(output, data)
    meta_model, load = inspect_then_load(source, model_settings)
    questions = Prompts(meta_model, data, reading)
    with json_lines(output) as write:
        model = load()
        agree_on_inputs(model, data, reading, decoding)
        for question, prediction in answer(model, questions, len(questions), model.decoding(**decoding.given())):
            write(question.line(prediction))
    return len(questions)
