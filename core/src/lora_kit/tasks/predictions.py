"""The file that `generate` and `eval` write their answers to."""

import contextlib
import json
from collections.abc import Sequence

from lora_kit.common import check_replaceable
from lora_kit.processes import lead

_KEYS = {"prompt", "prediction", "reference", "correct", "extracted", "extracted_reference", "passes", "cut_off"}


def check_predictions_file(name: str | None, sources: Sequence[str]) -> None:
    if name is not None:
        lead(lambda: check_replaceable(name, _is_ours, "earlier answers", inputs={"data": sources}, every_line=True))


def _is_ours(line: bytes) -> bool:
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        return line.startswith(b'{"prompt": ') and {"prediction"} <= set(json.loads(line)) <= _KEYS
    return False
