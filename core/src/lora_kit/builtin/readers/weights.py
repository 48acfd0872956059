"""Marks that say whether a turn or a row is to be trained on."""

from reprlib import repr as brief
from typing import Any

from lora_kit.builtin.readers.fields import is_blank
from lora_kit.readers import Row, RowError, field_error, normal_name

WEIGHT_KEYS = ("weight", "loss_weight", "label", "train", "training", "trainable", "loss", "masked")
ROW_KEYS = ("weight", "loss_weight", "label", "kto_tag")
_FRACTION = (
    "{count} rows have a weight other than 0 or 1, which counts as 1, first {example}. "
    "Repeat a row to give it more weight, or hide this with --ignore-columns."
)
_NOT_ASSISTANT = (
    "{count} rows ask to train on a turn that is not the assistant's, which is not done, first {example}. "
    "A `text` row is trained whole; --ignore-columns hides this."
)
_UNCLEAR_LABEL = (
    "{count} rows have a label that may be a class or a verdict, and are trained on, first {example}. "
    "Write false beside a prompt and an answer to leave a row out, or hide this with --ignore-columns."
)


def is_turn_trained(fields: dict[str, Any], role: str, row: Row, field: str) -> bool:
    trained = True
    for key in WEIGHT_KEYS:
        if is_blank(value := fields.get(key)):
            continue
        weight = _number(value)
        if weight is None and key == "label":  # a class, such as an intent
            continue
        if weight is None or weight < 0:
            raise field_error(row.where, f"{field}.{key}", f"is {brief(value)}. Write 0 or 1, or false or true.")
        weight = float(not weight) if key == "masked" else weight
        if role != "assistant" and weight and key not in ("masked", "label"):
            row.note(_NOT_ASSISTANT, f"{key}: {brief(value)}")
        elif weight not in (0, 1) and key != "label":
            row.note(_FRACTION, f"{key}: {brief(value)}")
        trained = trained and (bool(weight) or role != "assistant")
    return trained


def row_veto(row: Row, is_text: bool, keys: tuple[str, ...] = ROW_KEYS) -> str | None:
    """The column, if any, that says to leave the row's answer out."""
    for key in keys:
        weight = _number(value := row.fields.get(key))
        is_label = "weight" not in key
        if weight == 0 and (not is_label or key in row.mapped or (normal_name(value) == "false" and not is_text)):
            return key
        if weight == 0 or (weight not in (None, 1) and not is_label):
            row.note(_UNCLEAR_LABEL if is_label else _FRACTION, f"{key}: {brief(value)}")
    return None


def leave_out(row: Row, key: str) -> RowError:
    advice = f"--ignore-columns {key} keeps them."
    row.note(f"Left out {{count}} rows whose '{key}' says not to train on them, first {{example}}. {advice}")
    return RowError(f"{row.where}: its '{key}' says not to train on it, as others may. {advice}", code="left_out")


def _number(value: object) -> float | None:
    """A table's cells are all text."""
    if is_blank(value) or isinstance(value, dict | list):
        return None
    spelling = normal_name(value)
    try:
        return float({"true": "1", "false": "0"}.get(spelling, spelling))
    except ValueError:
        return None
