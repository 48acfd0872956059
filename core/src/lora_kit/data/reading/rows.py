"""A row of data, its values, and the limits that every row keeps to."""

import dataclasses
import datetime
import decimal
import json
import math
import reprlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from lora_kit.common import LoraKitError

MAX_CHARACTERS = 10_000_000
MAX_DEPTH = 64
_MOST_NOTICES = 50  # each row could name a column of its own
TOO_LONG = f"the row is over the limit of {MAX_CHARACTERS:,} characters"
TOO_DEEP = f"is nested deeper than the limit of {MAX_DEPTH} levels. Flatten it."
# Stands for undecodable bytes, so that they fail their own row and no other. No valid text holds a lone surrogate.
BAD_BYTE = "\udcff"


class RowError(LoraKitError):
    """One row is wrong, and those after it can still be read. One with the `code` "left_out" is just passed over."""


class Notices:
    """Counts what did not reach the model as the user wrote it, so that each kind is announced once."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._first: dict[str, str] = {}
        self._last: dict[str, str] = {}

    def __call__(self, message: str, where: str = "", text: str = "", once: bool = True) -> None:
        """`message` says what happened and which option changes it. With `once`, a row counts only once."""
        is_counted = once and self._last.get(message) == where
        if not is_counted and (message in self._counts or len(self._counts) < _MOST_NOTICES):
            self._counts[message] += 1
            self._last[message] = where
            self._first.setdefault(message, f"{where} ({text})" if text else where)

    def lines(self) -> dict[str, str]:
        """By the message that each was made from."""
        counted = {message: message.replace("{count}", f"{count:,}") for message, count in self._counts.items()}
        return {message: line.replace("{example}", self._first[message]) for message, line in counted.items()}


# What a file format yields: a row's place and its parsed value, or why that row could not be parsed.
RawRow = tuple[str, object] | RowError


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
    ignored: frozenset[str] = dataclasses.field(default=frozenset(), kw_only=True)
    """--ignore-columns, which also reaches the keys of messages."""
    is_branch: bool = dataclasses.field(default=False, kw_only=True)
    """Whether it belongs with the row before it, as a further path through a message tree does."""
    folder: Path = dataclasses.field(default=Path(), compare=False, kw_only=True)
    """Where the relative paths in it start."""
    guest: list[object] | None = dataclasses.field(default=None, compare=False, repr=False, kw_only=True)
    """Set for a stranger's chat, which may name no file. What it attaches is kept in this list, and nowhere else."""
    notices: Callable[..., None] = dataclasses.field(default_factory=Notices, compare=False, repr=False, kw_only=True)

    def text(self, name: str) -> str:
        """A field as text, with numbers as the file spells them. Empty if the field is absent or null."""
        return as_text(self.fields.get(name), self.where, name)

    def note(self, message: str, text: str = "", *, once: bool = True) -> None:
        """Count the row for a notice, which is given after the read. It can hold `{count}` and `{example}`."""
        self.notices(message, self.where, text, once)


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


def field_error(where: str, field: str, problem: str, code: str | None = None) -> RowError:
    """`problem` goes on from the field's name, as "is empty. Fill it in." does."""
    return RowError(f"{where}: field '{field}' {problem}", code=code, option=field, reason=problem)


def normal_name(name: object) -> str:
    """As a row's keys are spelt."""
    return str(name).replace("\ufeff", "").strip().lower()


def as_text(value: object, where: str, field: str) -> str:
    """A value from a row as `Row.text` gives it."""
    if isinstance(value, str):
        return value
    if value is None or (isinstance(value, float) and math.isnan(value)):  # pandas writes NaN for an empty cell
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
    raise field_error(where, field, f"should be text, not {reprlib.repr(value)}. Write it as a string.")


def check_value(value: object, where: str, field: str, depth: int = 1) -> int:
    """Refuse damaged text, repeated keys and deep nesting anywhere in a value. Returns its size in characters."""
    if isinstance(value, str):
        if "\0" in value:
            reason = "holds a NUL character. Remove it"
            message = f"{where}: field '{field}' {reason}, or give --encoding if that is wrong."
            raise RowError(message, option=field, reason=f"{reason}.")
        if not value.isascii():
            _check_unicode(value, where, field)
        return len(value)
    if isinstance(value, RepeatedKey):
        raise field_error(where, field, f"has the key {reprlib.repr(value.key)} twice. Keep one.")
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
        raise field_error(where, field, problem, "encoding") from None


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


def parse_json(value: Any, where: str, field: str) -> Any:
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
