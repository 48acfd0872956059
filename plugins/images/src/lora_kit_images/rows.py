"""Finds the images in a row, and the places of those that it has in a column of their own."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from lora_kit.readers import Row, RowError, field_error, normal_name, parse_json
from lora_kit_images.pictures import ImageError

COLUMNS = ("images", "image")
MOST_IMAGES = 100
_PLACEHOLDER = "<image>"
_CHATS = ("messages", "conversations", "conversation", "contents")
# The columns that can make up a prompt, in the order in which they do.
_PROMPTS = (
    *("system", "history", *_CHATS, "request", "body", "instruction", "prompt", "question", "problem"),
    *("input", "context", "chosen", "rejected"),
)
# The keys under which a request has its messages, and a message its content. A tool's arguments are left alone.
_INSIDE = (*_CHATS, "content", "value", "parts", "text", "input", "human", "user")
_PART_TYPES = ("image", "image_url", "input_image")


def with_marks(row: Row, read: Callable[[Row], Row], mark: Callable[[object], str]) -> Row:
    """The standard row, with what `mark` makes of each image in its place."""
    numbers = itertools.count(1)

    def marked(given: object, field: str) -> str:
        try:
            if next(numbers) > MOST_IMAGES:
                raise ImageError(f"takes the row over the limit of {MOST_IMAGES} images. Split the row.")
            return mark(given)
        except ImageError as error:
            raise field_error(row.where, field, str(error), "attachment") from None

    column, listed = _listed(row)
    marks = [marked(each, column) for each in listed]
    fields = {name: value for name, value in row.fields.items() if name not in COLUMNS}
    prompts = {name: _parsed(row, name) for name in _PROMPTS if name in fields}
    has_column = fields.keys() != row.fields.keys()
    counts = {name: _count_places(value, has_column) for name, value in prompts.items()}
    # A column with a place for each image tells the whole prompt, as each side of a pair may. The others share them.
    if (shared := sum(count for count in counts.values() if count != len(marks))) not in (0, len(marks)):
        raise _mismatch(row, shared, column, marks)
    rest = iter(marks)
    for name, value in prompts.items():
        own = iter(marks) if counts[name] == len(marks) else rest
        if (placed := _Placer(own, marks, has_column, marked).place(value, name)) != value:
            fields[name] = placed
    standard = read(dataclasses.replace(row, fields=fields))
    said = str(standard.fields) if marks else ""  # the layout need not have read every column that has a place
    shown = {mark: said.count(mark) for mark in marks}
    if marks and not any(shown.values()):
        return _before_the_prompt(standard, "".join(marks))
    if shown != collections.Counter(marks):
        raise _mismatch(row, sum(shown.values()), column, marks)
    return standard


def _mismatch(row: Row, places: int, column: str, marks: list[str]) -> RowError:
    return RowError(
        f"{row.where}: the row has places for {places} images, and the column '{column}' has {len(marks)}. "
        f"Give each {_PLACEHOLDER} or empty image part one image.",
        code="attachment",
        reason="an image part has no image. Add it.",
    )


def _listed(row: Row) -> tuple[str, list[Any]]:
    """The column of images, and those in it."""
    filled = {name: value for name in COLUMNS if _is_filled(value := row.fields.get(name))}
    filled = {name: value for name, value in filled.items() if name in row.mapped} or filled
    if len(filled) > 1:
        raise RowError(f"{row.where}: the row has both 'images' and 'image'. Choose one: --columns images=images.")
    column, value = next(iter(filled.items()), ("image" if "image" in row.fields else "images", []))
    if isinstance(value, str) and value.lstrip().startswith('["'):
        value = parse_json(value, row.where, column)
    return column, list(value) if isinstance(value, list | tuple) else [value]


def _is_filled(value: object) -> bool:
    if isinstance(value, str):
        return value.strip() not in ("", "[]")
    return not (value is None or isinstance(value, float) or (isinstance(value, list | tuple | dict) and not value))


def _parsed(row: Row, name: str) -> Any:
    """A chat can be JSON text."""
    value = row.fields[name]
    is_chat = isinstance(value, str) and (name in _CHATS or row.is_flat) and "".join(value[:40].split())[:3] == '[{"'
    return parse_json(value, row.where, name) if is_chat and "image" in value else value


def _count_places(value: object, has_column: bool) -> int:
    places = itertools.count()
    _Placer(("" for _ in places), [], has_column, lambda *_: "").place(value, "")
    return next(places)


@dataclasses.dataclass
class _Placer:
    """Makes text of the image parts in a value. Those with no image of their own take the next of `marks`."""

    marks: Iterator[str]
    listed: list[str]  # for a part that has an `index`
    has_column: bool  # without one, a typed placeholder is text
    marked: Callable[[object, str], str]

    def place(self, value: Any, field: str) -> Any:
        if isinstance(value, str) and self.has_column:
            first, *others = value.split(_PLACEHOLDER)
            return first + "".join(next(self.marks) + text for text in others)
        if isinstance(value, list | tuple):
            return [self.place(item, f"{field}[{index}]") for index, item in enumerate(value)]
        if not isinstance(value, dict):
            return value
        keyed = {normal_name(key): item for key, item in value.items() if item is not None}
        if keyed.get("type") in _PART_TYPES or ("type" not in keyed and _inline(keyed)):
            if (given := _image_of(keyed)) is not None:
                return {"type": "text", "text": self.marked(given, field)}
            mark, index = next(self.marks), keyed.get("index", -1)
            return {"type": "text", "text": self.listed[int(index)] if index in range(len(self.listed)) else mark}
        return {
            key: self.place(item, f"{field}.{key}") if normal_name(key) in _INSIDE else item
            for key, item in value.items()
        }


def _inline(part: dict[str, Any]) -> str | None:
    """The data URL for an image as Anthropic or Gemini write it."""
    inner = part.get("source") or part.get("inline_data") or part.get("inlinedata")
    kinds = (inner.get(key) for key in ("media_type", "mime_type", "mimeType")) if isinstance(inner, dict) else ()
    return (
        f"data:;base64,{inner.get('data')}" if inner and any(str(kind).startswith("image/") for kind in kinds) else None
    )


def _image_of(part: dict[str, Any]) -> object:
    given = next((part[key] for key in ("image", "image_url", "url", "path", "source") if key in part), None)
    if "base64" in part:  # as transformers has it
        given = part["base64"] if str(part["base64"]).startswith("data:") else f"data:;base64,{part['base64']}"
    return _inline(part) or (given["url"] if isinstance(given, dict) and "url" in given else given)


def _before_the_prompt(row: Row, marks: str) -> Row:
    """Where TRL puts images that have no place of their own: at the start of the first user message."""
    name = "messages" if row.fields.get("messages") else "prompt"
    prompt = row.fields.get(name) or []
    turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    if (at := next((at for at, turn in enumerate(turns) if turn["role"] == "user"), None)) is None:
        raise RowError(f"{row.where}: the row has an image, and no user turn to put it in. Add a prompt.")
    turns[at] = turns[at] | {"content": marks + turns[at]["content"]}
    return dataclasses.replace(row, fields=row.fields | {name: turns})
