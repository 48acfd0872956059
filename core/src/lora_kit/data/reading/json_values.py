"""JSON parsing that keeps the spelling of numbers and notices repeated keys."""

import json
from collections import Counter
from typing import Any

from lora_kit.data.reading.rows import TOO_DEEP, RepeatedKey, SpelledNumber, check_value, field_error


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any] | RepeatedKey:
    value = dict(pairs)
    return value if len(value) == len(pairs) else RepeatedKey(Counter(key for key, _ in pairs).most_common(1)[0][0])


def _integer(spelling: str) -> int | float:
    # int() drops the sign of -0 and refuses very long numbers.
    return int(spelling) if len(spelling) <= 600 and spelling != "-0" else SpelledNumber(spelling)


DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_float=SpelledNumber, parse_int=_integer, strict=False)


def syntax_problem(error: json.JSONDecodeError) -> str:
    """What the parser expected, and the text at which it stopped."""
    reason = error.msg.removesuffix(" at").removesuffix(" starting")
    found = error.doc[error.pos : error.pos + 20]
    return f"{reason[0].lower()}{reason[1:]} at {repr(found) if found.strip() else 'the end'}"


def unpack(value: Any, where: str, field: str) -> Any:
    """A list or object, from itself or from the JSON text that stands for it."""
    if not isinstance(value, str):
        return value
    try:
        parsed = DECODER.decode(value)
    except json.JSONDecodeError as error:
        problem = f"is not valid JSON ({syntax_problem(error)}). Write it as json.dumps does, with double quotes."
        raise field_error(where, field, problem) from None
    except RecursionError:
        raise field_error(where, field, TOO_DEEP) from None
    check_value(parsed, where, field)
    return parsed
