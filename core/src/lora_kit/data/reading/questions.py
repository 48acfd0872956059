"""A row as a question: what is asked, and which answers count as right."""

import contextlib
import dataclasses
from typing import NamedTuple

from lora_kit.common import digest
from lora_kit.data.reading.chats import Message, is_trained
from lora_kit.data.reading.conversation import Conversation
from lora_kit.data.reading.dialects import translate
from lora_kit.data.reading.fields import ANSWERS, CHATS
from lora_kit.data.reading.json_values import unpack
from lora_kit.data.reading.layouts import to_preference, to_prompt
from lora_kit.data.reading.notices import Notices
from lora_kit.data.reading.rows import ChatRow, Row, RowError, as_text, is_blank

_NESTED = "reward_model.ground_truth"  # as verl has it
_REFERENCES = ("reference", "solution", "ground_truth", _NESTED)
_SEVERAL = "{count} rows have a list of answers, and matching any of them counts as right, first {example}."
_PASSED_OVER = (
    "In {{count}} rows answers are compared with {used}, and {other} differs, first {{example}}. "
    "To compare with that, give {advice}."
)


class Question(NamedTuple):
    asked: Conversation
    start: str
    """What the answer must begin with."""
    answer: Message | None
    """The turn that training would learn."""
    references: tuple[str, ...]
    """The answers in a column of their own, which come before that turn."""


def to_question(given: Row, as_trained: bool = False, continues: bool = False) -> Question:
    """With `continues`, or beside a reference, an assistant turn at the end of `prompt` is the start of the answer."""
    row = translate(given)
    columns = {name: texts for name in (*ANSWERS, *_REFERENCES) if (texts := _texts(row, name))}
    apart = {name for name in ANSWERS if _is_structured(row.fields.get(name))}
    apart |= {name for name in _REFERENCES if name in row.fields or name in columns}
    if not row.mapped.isdisjoint(ANSWERS):
        columns = {name: texts for name, texts in columns.items() if name in row.mapped}
    if columns and isinstance(row.fields.get("prompt"), list) and row.mapped.isdisjoint(CHATS):
        apart |= set(CHATS)  # in TRL's rows, a sample conversation
    is_begun = _prompt_ends_in_answer(row) and (continues or not apart.isdisjoint(columns))
    if is_begun:
        apart |= set(ANSWERS)
    elif "answer" in columns and "answer" not in row.mapped and _has_trace(_without(row, apart | {"answer"})):
        apart.add("answer")
    whole = to_prompt(_without(row, apart), as_trained)
    last = whole.messages[-1] if whole.messages[-1]["role"] == "assistant" else None
    asked = dataclasses.replace(whole, messages=whole.messages[: -1 if last else None])
    answer = last if last and is_trained(last) and not is_begun else None
    references = _references(row, columns, apart, answer)
    return Question(asked, last["content"] if last and is_begun else "", answer, references)


def prompt_key(row: Row) -> int:
    """48 bits that rows share if they ask the same, whatever their layout. Records store them, so they never change."""
    return _key(_asked(row))


def last_prompt_keys(row: Row) -> list[int]:
    """With and without any system message."""
    turns = _asked(row)
    return [_key(turns), _key([turn for turn in turns if turn[0] != "system"])]


def every_prompt_key(row: Row) -> list[int]:
    """Also of what comes before each earlier answer in a chat."""
    turns = _asked(row)
    return [_key(turns), *(_key(turns[:at]) for at, (role, _) in enumerate(turns) if role == "assistant")]


def _asked(given: Row) -> list[tuple[str, str]]:
    """Each turn's role and text."""
    row = _silent(translate(given))
    for read in (lambda: to_question(row, continues=True).asked.messages, lambda: to_preference(row)[0].messages[:-1]):
        with contextlib.suppress(RowError):
            return [(message["role"], message["content"].strip()) for message in read()]
    return [("", repr(row.fields.get("query") or row.fields.get("anchor") or row.fields))]


def _key(turns: list[tuple[str, str]]) -> int:
    return int(digest(repr(turns))[:12], 16)


def _references(
    row: ChatRow, columns: dict[str, tuple[str, ...]], apart: set[str], answer: Message | None
) -> tuple[str, ...]:
    own = next((name for name in columns if name not in apart), None)
    if not (used := own if own and answer else next((name for name in columns if name in apart), None)):
        return ()
    if used == "reference" and answer:  # beside a chat's own answer, it is as often a citation
        return _references(row, {name: own for name, own in columns.items() if name != used}, apart, answer)
    texts = columns[used]
    for other in ("ground_truth", _NESTED):
        if columns.get(other, texts) != texts:
            row.note(_PASSED_OVER.format(used=f"'{used}'", other=f"'{other}'", advice=f"--columns completion={other}"))
    if used == own:
        return ()
    if answer and answer["content"] not in texts:
        advice = f"--ignore-columns {used.partition('.')[0]}"
        row.note(_PASSED_OVER.format(used=f"'{used}'", other="the chat's last turn", advice=advice))
    if len(texts) > 1:
        row.note(_SEVERAL)
    return texts


def _texts(row: ChatRow, name: str) -> tuple[str, ...]:
    """A column's answer, or each in its list. Any other structure is for a reward function to read."""
    column, _, key = name.partition(".")
    value = row.fields.get(column)
    if key:
        value = unpack(value, row.where, column) if row.is_flat and str(value).startswith("{") else value
        value = value.get(key) if isinstance(value, dict) else None
    with contextlib.suppress(RowError):
        items = value if isinstance(value, list) else [value]
        return tuple(as_text(item, row.where, name) for item in items if not is_blank(item))
    return ()


def _is_structured(value: object) -> bool:
    """Neither text nor a chat."""
    items = value if isinstance(value, list) else [value]
    is_chat = any(isinstance(item, dict) and item.keys() & {"role", "from", "content"} for item in items)
    return isinstance(value, list | dict) and not is_chat


def _prompt_ends_in_answer(row: ChatRow) -> bool:
    is_chat = isinstance(row.fields.get("prompt"), list) or (row.is_flat and "prompt" in row.fields)
    return is_chat and _is_answered(row, "prompt")


def _has_trace(row: ChatRow) -> bool:
    return any(name in row.fields and _is_answered(row, name) for name in CHATS)


def _is_answered(row: ChatRow, name: str) -> bool:
    with contextlib.suppress(RowError):  # reading the whole row will say what is wrong
        alone = dataclasses.replace(_silent(row), fields={name: row.fields[name]})
        return to_prompt(alone).messages[-1]["role"] == "assistant"
    return False


def _without(row: ChatRow, names: set[str]) -> ChatRow:
    fields = {name: value for name, value in row.fields.items() if name not in names}
    return dataclasses.replace(row, fields=fields, mapped=row.mapped - names)


def _silent(row: ChatRow) -> ChatRow:
    return dataclasses.replace(row, notices=Notices())
