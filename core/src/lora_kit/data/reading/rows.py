"""A row of data, its values, and the limits that every row keeps to."""

import dataclasses
import datetime
import decimal
import math
import reprlib
from dataclasses import dataclass
from typing import Any, Self

from lora_kit.common import LoraKitError
from lora_kit.data.reading.notices import Notices

MAX_CHARACTERS = 10_000_000
MAX_DEPTH = 64
TOO_LONG = f"the row is over the limit of {MAX_CHARACTERS:,} characters"
TOO_DEEP = f"is nested deeper than the limit of {MAX_DEPTH} levels. Flatten it."
# Stands for undecodable bytes, so that they fail their own row and no other. No valid text holds a lone surrogate.
BAD_BYTE = "\udcff"


class RowError(LoraKitError):
    """One row is wrong. The rows after it can still be read."""


class LeftOutError(RowError):
    """The row says that it is not to be trained on. A reader passes over it."""


# What a file format yields: a row's place and its parsed value, or why that row could not be parsed.
Record = tuple[str, object] | RowError


@dataclass(frozen=True)
class Row:
    """One row. Its keys are stripped, in lower case, and renamed as --columns says."""

    where: str
    fields: dict[str, Any]
    mapped: frozenset[str] = frozenset()  # the names that --columns chose, which settle ambiguity
    is_flat: bool = False  # from CSV or TSV, where a list can only be written as text
    spellings: tuple[str, ...] = dataclasses.field(default=(), compare=False, kw_only=True)  # the file's own keys
    as_stored: dict[str, Any] = dataclasses.field(default_factory=dict, compare=False, repr=False, kw_only=True)
    """The values under the file's own keys, as `datasets` would give them, but for --ignore-columns."""

    def text(self, name: str) -> str:
        """A field as text, with numbers as the file spells them. Empty if the field is absent or null."""
        return as_text(self.fields.get(name), self.where, name)


@dataclass(frozen=True)
class ChatRow(Row):
    """A row that is read as a conversation."""

    notices: Notices = dataclasses.field(default_factory=Notices, compare=False, repr=False)
    ignored: frozenset[str] = frozenset()  # --ignore-columns, which also reaches the keys of messages
    is_verbatim: bool = False  # --template raw: text that looks like a transcript stays text
    is_legacy: bool = False  # --legacy-reading: only the layouts and keys that lora-kit 0.1.0 knew

    def note(self, message: str, text: str = "") -> None:
        """Count the row for a notice, which is given after the read. It can hold `{count}` and `{example}`."""
        self.notices.add_for_row(message, self.where, text)


class Branch(ChatRow):
    """A further path through the message tree of the row before it."""


class Unpadded(dict[str, Any]):
    """A row of Arrow data without the nulls in its objects."""

    whole: dict[str, Any]


class SpelledNumber(float):
    """A JSON number that remembers how it was written: 1.50 is not 1.5 as an answer."""

    spelling: str

    def __new__(cls, spelling: str) -> Self:
        number = super().__new__(cls, spelling)
        number.spelling = spelling
        return number


@dataclass(frozen=True)
class RepeatedKey:
    """Stands for a JSON object that has a key twice, so that parsing can go on to the end of the row."""

    key: str


def field_error(where: str, field: str, problem: str) -> RowError:
    return RowError(f"{where}: field '{field}' {problem}")


def normal_name(name: object) -> str:
    return str(name).replace("\ufeff", "").strip().lower()


def brief(value: object) -> str:
    """A value as a message can show it: short, with control characters escaped."""
    return reprlib.repr(value)


def is_missing(value: object) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))  # pandas writes NaN for an empty cell


def is_blank(value: object) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return is_missing(value) or value == []


def as_text(value: object, where: str, field: str) -> str:
    if isinstance(value, str):
        return value
    if is_missing(value):
        return ""
    if isinstance(value, SpelledNumber):
        return value.spelling
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, int | float | decimal.Decimal | datetime.date | datetime.time):
        return str(value)
    if isinstance(value, bytes):  # some Parquet writers do not mark their strings as such
        text = value.decode(errors="surrogateescape")
        check_value(text, where, field)
        return text
    raise field_error(where, field, f"should be text, not {brief(value)}. Write it as a string.")


def check_value(value: object, where: str, field: str, depth: int = 1) -> int:
    """Refuse damaged text, repeated keys and deep nesting anywhere in a value. Returns its size in characters."""
    if isinstance(value, str):
        if "\0" in value:
            raise field_error(where, field, "holds a NUL character. Remove it, or give --encoding if that is wrong.")
        if not value.isascii():
            _check_unicode(value, where, field)
        return len(value)
    if isinstance(value, RepeatedKey):
        raise field_error(where, field, f"has the key {brief(value.key)} twice. Keep one.")
    if not isinstance(value, dict | list | tuple):
        return 1
    if depth > MAX_DEPTH:
        raise field_error(where, field, TOO_DEEP)
    size = 1
    for item in (*value, *value.values()) if isinstance(value, dict) else value:
        size += check_value(item, where, field, depth + 1)
    return size


def _check_unicode(text: str, where: str, field: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        before = text[max(0, error.start - 20) : error.start]
        place = f"after {before!r}" if before else "at its start"
        if text[error.start] == BAD_BYTE:
            problem = f"has bytes that are not valid in the file's encoding {place}. Retype them, or give --encoding."
        else:
            problem = f"has half a character (the lone surrogate {text[error.start]!a}) {place}. Remove it."
        raise field_error(where, field, problem) from None
