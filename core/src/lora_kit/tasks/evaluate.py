"""Measures a model on held-out data: its loss, and how many answers it gets exactly right."""

import os
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from lora_kit.common.errors import LoraKitError
from lora_kit.common.progress import log, progress
from lora_kit.data.prepare import prepare_examples
from lora_kit.data.reading.locations import Data, as_sources
from lora_kit.model.loading import inspect_then_load
from lora_kit.model.model import Model
from lora_kit.objectives import Supervised
from lora_kit.objectives.held_out import held_out_metrics
from lora_kit.processes.collectives import together
from lora_kit.settings import DataSettings, DecodeSettings, EvalSettings, ModelSettings, split_options
from lora_kit.tasks.prompts import Prompts, agree_on_inputs, answer, check_destination, json_lines

_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)")


@together()
def evaluate(model: Model | str | os.PathLike[str], data: Data, **options: Any) -> dict[str, float]:
    """Return `loss` (per answer token; for diffusion its bound), `exact_match` (0 to 1) and `examples`.

    `model` is a loaded model, or anything that `load` takes. `options` are those of `lora-kit eval`.
    """
    groups = split_options(options, ModelSettings, DataSettings, DecodeSettings, EvalSettings)
    model_settings, data_settings, decoding, settings = groups
    extract, sources = extractor(settings.extract), as_sources(data)
    check_destination(settings.predictions, sources)
    if settings.loss_only and settings.predictions:
        raise LoraKitError("--loss-only makes no predictions to write. Leave out one of the two options.")
    if settings.loss_only and settings.extract:
        log.warning("--extract has no effect with --loss-only.")
    meta_model, load = inspect_then_load(model, model_settings)
    store = prepare_examples(sources, meta_model.encoder(data_settings), data_settings)
    examples = store[: settings.limit] if settings.limit else store
    questions = None if settings.loss_only else Prompts(meta_model, sources, data_settings, settings.limit)
    for question in questions or ():
        if question.reference is None or extract(question.reference) is None:
            raise LoraKitError(
                f"{question.conversation.where} ends in no answer to compare with, or --extract finds nothing in it. "
                "Fix the row or the pattern, or use --loss-only."
            )
    model = load()
    agree_on_inputs(model, sources, data_settings, decoding, settings)
    with progress("Scoring", len(examples)) as advance:
        metrics = held_out_metrics(model, Supervised(draws=settings.draws), examples, settings.token_budget, advance)
    if questions is None:
        return {"examples": len(examples), "loss": metrics["loss"]}
    right = 0
    with json_lines(settings.predictions) as write:
        for question, prediction in answer(model, questions, len(questions), model.decoding(**decoding.given())):
            correct = extract(prediction) == extract(question.reference or "")
            right += correct
            write(question.line(prediction) | {"correct": correct})
    counts = {"examples": len(questions)} | (
        {"scored_examples": len(examples)} if len(examples) != len(questions) else {}
    )
    return counts | {"loss": metrics["loss"], "exact_match": right / len(questions)}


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
        if not (matches := list(compiled.finditer(text))):
            return None
        found = (matches[-1][min(1, compiled.groups)] or "").strip()
        return Decimal(found.replace(",", "")) if compiled is _NUMBER else found

    return extract
