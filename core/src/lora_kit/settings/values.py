"""The types of options that users can spell in several ways."""

import collections
import re
from typing import Annotated, Any

import pydantic
from pydantic import BeforeValidator

_DTYPES = {
    **dict.fromkeys(("bfloat16", "bf16"), "bfloat16"),
    **dict.fromkeys(("float16", "fp16", "half"), "float16"),
    **dict.fromkeys(("float32", "fp32", "float"), "float32"),
}


def _dtype_name(value: object) -> str:
    name = str(value).strip().lower().removeprefix("torch.")
    if name not in _DTYPES:
        raise ValueError("use a floating dtype: bfloat16 (bf16), float16 (fp16, half) or float32 (fp32)")
    return _DTYPES[name]


def as_words(value: object) -> object:
    """A list, from a list or from words between commas."""
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, list | tuple):
        return value
    return [word.strip() for item in items for word in str(item).split(",") if word.strip()]


def _layer_numbers(value: object) -> list[int]:
    if isinstance(value, range):
        value = list(value[:100_001])  # enough to reach a number that is refused
    words = as_words(str(value) if isinstance(value, int) else value)
    numbers: list[int] = []
    for word in words if isinstance(words, list) else [str(words)]:
        match = re.fullmatch(r"(\d{1,5})(?:-(\d{1,5}))?", word)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise ValueError("give zero-based layer numbers or rising ranges, such as 0-3,7")
        numbers += range(int(match[1]), int(match[2] or match[1]) + 1)
    return numbers


def _each_once(items: tuple[Any, ...]) -> tuple[Any, ...]:
    if not items:
        raise ValueError("the list is empty: name at least one, or leave the option out")
    if repeated := [item for item, count in collections.Counter(items).items() if count > 1]:
        raise ValueError(f"{repeated[0]} is named twice: name it once")
    return items


def _our_targets(names: tuple[str, ...]) -> tuple[str, ...]:
    return _each_once(tuple("all" if name == "all-linear" else name for name in names))


def _path_text(value: object) -> object:
    return str(value) if hasattr(value, "__fspath__") else value


Dtype = Annotated[str, BeforeValidator(_dtype_name)]
DtypeOrAuto = Annotated[str, BeforeValidator(lambda name: "auto" if str(name).lower() == "auto" else _dtype_name(name))]
PATH_AS_TEXT = BeforeValidator(_path_text)
Location = Annotated[str, PATH_AS_TEXT]
Texts = Annotated[
    tuple[Annotated[str, pydantic.Field(min_length=1)], ...],
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]
Words = Annotated[tuple[str, ...], BeforeValidator(as_words)]
Numbers = Annotated[
    tuple[float, ...], BeforeValidator(lambda value: as_words([value] if isinstance(value, int | float) else value))
]
Targets = Annotated[Words, pydantic.AfterValidator(_our_targets)]
Layers = Annotated[tuple[int, ...], BeforeValidator(_layer_numbers), pydantic.AfterValidator(_each_once)]
