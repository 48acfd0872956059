"""Measures a model on held-out data: its loss, and how many answers it gets exactly right."""

import itertools
import os
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from lora_kit.common import LoraKitError, json_lines, log, progress
from lora_kit.data.reading.locations import Data, as_sources
from lora_kit.model import Model, inspect_then_load
from lora_kit.objectives.held_out import held_out_metrics
from lora_kit.plugin.choices import decoding_options
from lora_kit.processes import together
from lora_kit.settings import DataSettings, EvalSettings, ModelSettings, split_options
from lora_kit.tasks.predictions import check_predictions_file
from lora_kit.tasks.prompts import Prompts, agree_on_inputs, prediction_row

_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)")


@together()
def evaluate(model: Model | str | os.PathLike[str], data: Data, **options: Any) -> dict[str, float]:
    """Return `loss` (per answer token; for diffusion its bound), `exact_match` (0 to 1) and `examples`.

    `model` is a loaded model, or anything that `load` takes. `options` are those of `lora-kit eval`.
    """
    groups = split_options(options, ModelSettings, DataSettings, decoding_options(), EvalSettings)
    model_settings, data_settings, decoding, settings = groups
    extract, sources = extractor(settings.extract), as_sources(data)
    check_predictions_file(settings.predictions, sources)
    if settings.loss_only and settings.predictions:
        raise LoraKitError("--loss-only makes no predictions to write. Leave out one of the two options.")
    if settings.loss_only and settings.extract:
        log.warning("--extract has no effect with --loss-only.")
    meta_model, load = inspect_then_load(model, model_settings)
    if settings.extract is None:
        extract = meta_model.chat.final_answer
    data_settings = data_settings.with_defaults(meta_model.backbone.defaults)
    decoding = decoding if settings.loss_only else meta_model.decoding(**decoding.given())
    examples = meta_model._objective.read(meta_model, sources, data_settings)
    examples = list(itertools.islice(examples, settings.limit)) if settings.limit else examples
    prompts = None if settings.loss_only else Prompts(meta_model, sources, data_settings, settings.limit)
    for prompt in prompts or ():
        if prompt.reference is None or extract(prompt.reference) is None:
            raise LoraKitError(
                f"{prompt.where} ends in no answer to compare with, or --extract finds nothing in it. "
                "Fix the row or the pattern, or use --loss-only."
            )
    model = load()
    agree_on_inputs(model, sources, data_settings, decoding, settings)
    with progress("Scoring", len(examples)) as advance:
        metrics = held_out_metrics(model, model._objective, examples, settings.token_budget, settings.draws, advance)
    if prompts is None:
        return {"examples": len(examples), "loss": metrics["loss"]}
    right = 0
    with json_lines(settings.predictions) as write:
        for prompt, prediction in prompts.answers(model, decoding):
            correct = extract(prediction) == extract(prompt.reference or "")
            right += correct
            write(prediction_row(prompt, prediction) | {"correct": correct})
    counts = {"examples": len(prompts)} | ({"scored_examples": len(examples)} if len(examples) != len(prompts) else {})
    return counts | {"loss": metrics["loss"], "exact_match": right / len(prompts)}


def extractor(pattern: str | None) -> Callable[[str], object]:
    """A function from an answer to the part that is compared, or to None if it has no such part."""
    if pattern is None:
        return str.strip
    try:
        compiled = _NUMBER if pattern == "number" else re.compile(pattern)
    except re.error as error:
        raise LoraKitError(
            f"--extract is not a regular expression: {error}. Fix it, or use --extract number."
        ) from None

    def extract(text: str) -> object:
        # Many patterns also match nothing at a text's end, and every answer would agree on that.
        found = [part for match in compiled.finditer(text) if (part := (match[min(1, compiled.groups)] or "").strip())]
        if not found:
            return None
        return Decimal(found[-1].replace(",", "")) if compiled is _NUMBER else found[-1]

    return extract
