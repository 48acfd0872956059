"""Announces the columns and keys that look like content and were not read."""

import re
from collections.abc import Collection, Iterator, Sequence
from reprlib import repr as brief
from typing import Any

from lora_kit.builtin.readers.chats import Message
from lora_kit.builtin.readers.fields import is_blank
from lora_kit.readers import Row

_CONTENT = re.compile(
    "context|input|instruction|prompt|question|answer|output|response|completion|solution|rationale|explanation|"
    "reason|think|thought|cot$|choices|options|passage|document|history|system|text$|content$|image|audio|video|refusal"
)
# These count however short they are, and as numbers too.
_PART_OF_QUESTION = re.compile(r"context|choices|options|(option|choice|op)_?[a-j\d]|[a-e]")
_BOOKKEEPING = re.compile(
    r"(^|_)(u?u?ids?|idx|index|source|url|category|type|license|lang|language|model|split|date|time|timestamp|at|hash|"
    r"meta|metadata|tags?|name|length|len|tokens|count|score|signature)$|^(finish|stop)_reason$"
)
_MARKS = ("is_error", "train", "train_detail", "train_details", "weight", "loss_weight", "loss_mask", "label", "prefix")
_COLUMN = (
    "{{count}} rows have the column {name}, which looks like content and is not read, first {{example}}. "
    "--columns can read it, as in --columns context={plain} or reasoning={plain}; --ignore-columns {plain} hides this."
)
_IMAGE_COLUMN = (
    "{{count}} rows have the column {name}, which looks like content and is not read, first {{example}}. With "
    "plugin-images and a model that sees, --columns image={plain} reads it; --ignore-columns {plain} hides this."
)
_LONE_MESSAGE = (
    "{count} rows look like single messages, and each is read on its own, first {example}. "
    "--columns message_id=YOUR_COLUMN,parent_id=YOUR_COLUMN joins them into chats."
)
_KEY = (
    "{{count}} rows have a message with the key {name}, which is not read, first {{example}}. "
    "Move it into the message's content, or hide this with --ignore-columns {plain}."
)


def note_unread_columns(row: Row, read: Collection[str], messages: Sequence[Message]) -> None:
    """A column that repeats what the messages say, or is a formatted copy of them, has lost nothing."""
    unread = {name: value for name, value in row.fields.items() if name not in read and not _BOOKKEEPING.search(name)}
    if not unread:
        return
    if "role" in unread:
        row.note(_LONE_MESSAGE)
    said = "\n".join(message["content"] + "\n" + message.get("reasoning_content", "") for message in messages)
    ends = [message["content"].strip() for message in messages[-2:]]
    for name, value in unread.items():
        for _, text in zip(range(100), _content(name, value), strict=False):
            if text.strip() not in said and not (len(ends) == 2 and all(end in text for end in ends)):
                row.note(_named(_IMAGE_COLUMN if "image" in name else _COLUMN, name), brief(text))
                break


def note_unread_keys(unread: dict[str, Any], row: Row) -> None:
    for name, value in unread.items():
        is_mark = name in _MARKS and value is not None
        if name not in row.ignored and (is_mark or (not _BOOKKEEPING.search(name) and any(_content(name, value)))):
            row.note(_named(_KEY, name), brief(value))


def _named(message: str, name: str) -> str:
    return message.format(name=brief(name), plain=brief(name)[1:-1])


def _content(name: str, value: object) -> Iterator[str]:
    """The strings in a value that look like content, by their column's name or by being prose."""
    if isinstance(value, str | int | float) and _PART_OF_QUESTION.fullmatch(name) and not is_blank(value):
        yield str(value)
    elif isinstance(value, str):
        is_prose = len(value[:400].split()) > 3 or (len(value) > 12 and not value.isascii())
        if value.strip() and (is_prose or _CONTENT.search(name)):
            yield value
    elif isinstance(value, dict):
        for key, item in value.items():
            if key not in ("role", "from") and not _BOOKKEEPING.search(str(key)):
                yield from _content(name, item)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _content(name, item)
