"""Answers the prompts in data files, into a file."""

import os
from collections.abc import Sequence
from typing import Any

from lora_kit.common import json_lines
from lora_kit.model import inspect_then_load
from lora_kit.plugin.choices import decoding_options
from lora_kit.processes import together
from lora_kit.settings import ModelSettings, ReadSettings, split_options
from lora_kit.tasks.predictions import check_predictions_file
from lora_kit.tasks.prompts import Prompts, agree_on_inputs, prediction_row


@together()
def write_answers(source: str | os.PathLike[str], data: Sequence[str], output: str, **options: Any) -> int:
    """Return how many were written. `options` are those of `lora-kit generate`."""
    model_settings, decoding, reading = split_options(options, ModelSettings, decoding_options(), ReadSettings)
    check_predictions_file(output, data)
    meta_model, load = inspect_then_load(source, model_settings)
    decoding = meta_model.decoding(**decoding.given())
    prompts = Prompts(meta_model, data, reading)
    with json_lines(output) as write:
        model = load()
        agree_on_inputs(model, data, reading, decoding)
        for prompt, prediction in prompts.answers(model, decoding):
            write(prediction_row(prompt, prediction))
    return len(prompts)
