"""The file that `generate` and `eval` write their answers to."""

import json
from collections.abc import Sequence
from typing import Any

from lora_kit.common import check_replaceable
from lora_kit.model import Model
from lora_kit.model.answers import Answer
from lora_kit.model.prompts import Prompt
from lora_kit.processes import lead
from lora_kit.settings import DecodeSettings

_OPENING = b'{"prompt": '
_KEYS = {
    *("prompt", "prediction", "reasoning", "reference", "tokens", "passes", "sample", "cache"),
    *("correct", "extracted", "extracted_reference", "cut_off", "reward", "rewards", "model", "options"),
}


def prediction_row(
    model: Model, prompt: Prompt, answer: Answer, index: int, settings: DecodeSettings
) -> dict[str, Any]:
    """`index` counts the rows before it."""
    row = {"prompt": shown_prompt(prompt), "prediction": answer.text}
    row["reasoning"] = model.chat.read_answer(answer.text, prompt.ids, answer.ids).get("reasoning_content")
    row["reference"] = list(prompt.references) if len(prompt.references) > 1 else next(iter(prompt.references), None)
    row |= {"tokens": len(answer.ids), "passes": answer.passes}
    row["sample"] = index % settings.samples if settings.samples > 1 else None
    row["cache"] = settings.cache if settings.cache != "none" else None
    return {name: value for name, value in row.items() if value is not None}


def shown_prompt(prompt: Prompt) -> Any:
    return prompt.messages[0]["content"] if len(prompt.messages) == 1 else prompt.messages


def check_predictions_file(name: str | None, sources: Sequence[str], resume: bool = False) -> None:
    if name is not None:
        inputs = {"data": sources}
        lead(
            lambda: check_replaceable(
                name, _is_ours, "earlier answers", inputs=inputs, every_line=True, only_grows=resume
            )
        )


def _is_ours(line: bytes) -> bool:
    try:
        return line.startswith(_OPENING[: len(line)]) and {"prediction"} <= set(json.loads(line)) <= _KEYS
    except (ValueError, RecursionError):
        return not line.endswith(b"\n")  # a kill cut it short
