"""The file that `generate` and `eval` write their answers to."""

import json
from collections.abc import Sequence
from typing import Any

from lora_kit.builtin.prompts import Answer
from lora_kit.commands import DecodeSettings, Reader, ReadSettings, Settings, check_replaceable
from lora_kit.model import Model, Prompt
from lora_kit.processes import assert_same_on_all_ranks, on_main_process, process_count

_OPENING = b'{"prompt": '
_KEYS = {
    *("prompt", "prediction", "reasoning", "reference", "tokens", "passes", "sample", "cache"),
    *("probabilities", "closed_early"),
    *("correct", "extracted", "extracted_reference", "cut_off", "valid", "reward", "rewards", "model", "options"),
}


def prediction_row(
    model: Model, prompt: Prompt, answer: Answer, index: int, settings: DecodeSettings
) -> dict[str, Any]:
    """`index` counts the rows before it."""
    row = {"prompt": shown_prompt(prompt), "prediction": answer.text}
    row["reasoning"] = model.chat.read_answer(answer.text, prompt.ids, answer.ids).get("reasoning_content")
    row["reference"] = list(prompt.references) if len(prompt.references) > 1 else next(iter(prompt.references), None)
    row |= {"tokens": len(answer.ids), "passes": answer.passes, "probabilities": answer.probabilities}
    row["closed_early"] = answer.closed_early or None
    row["sample"] = index % settings.samples if settings.samples > 1 else None
    row["cache"] = settings.cache if settings.cache != "none" else None
    return {name: value for name, value in row.items() if value is not None}


def shown_prompt(prompt: Prompt) -> Any:
    return prompt.messages[0]["content"] if len(prompt.messages) == 1 else prompt.messages


def check_predictions_file(name: str | None, sources: Sequence[str], resume: bool = False) -> None:
    if name is not None:
        inputs = {"data": sources}
        on_main_process(
            lambda: check_replaceable(
                name, _is_ours, "earlier answers", inputs=inputs, every_line=True, only_grows=resume
            )
        )


def _is_ours(line: bytes) -> bool:
    try:
        return line.startswith(_OPENING[: len(line)]) and {"prediction"} <= set(json.loads(line)) <= _KEYS
    except (ValueError, RecursionError):
        return not line.endswith(b"\n")  # a kill cut it short


def check_same_inputs(model: Model, sources: Sequence[str], reading: ReadSettings, *others: Settings) -> None:
    """Processes that share the work must have the same model, data and options."""
    if process_count() > 1:
        origin = model.origin()
        options = {name: value for group in (reading, *others) for name, value in group.plain().items()}
        data = Reader(sources, reading).fingerprint()
        assert_same_on_all_ranks(
            options
            | {
                "model": origin["base"],
                "adapter": origin["adapter"],
                "data": data,
                "parallel": (model.settings.parallel or "ddp", model.settings.tp_size),
            }
        )
