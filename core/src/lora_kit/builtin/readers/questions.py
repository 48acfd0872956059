"""A row as a question: what is asked, and which answers count as right."""

import contextlib
import dataclasses

from lora_kit.builtin.readers.chats import Message, is_trained
from lora_kit.builtin.readers.fields import ANSWERS, CHATS, is_blank
from lora_kit.builtin.readers.layouts import to_prompt
from lora_kit.builtin.readers.turns import ChatRow
from lora_kit.readers import RowError, as_text, parse_json

_NESTED = "reward_model.ground_truth"  # as verl has it
_REFERENCES = ("reference", "solution", "ground_truth", _NESTED)
_SEVERAL = "{count} rows have a list of answers, and matching any of them counts as right, first {example}."
_PASSED_OVER = (
    "In {{count}} rows answers are compared with {used}, and {other} differs, first {{example}}. "
    "To compare with that, give {advice}."
)


def to_question(row: ChatRow, as_trained: bool, continues: bool) -> ChatRow:
    """With `continues`, or beside a reference, an assistant turn at the end of `prompt` is the start of the answer."""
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
    fields = to_prompt(_without(row, apart), as_trained).fields
    asked = fields.pop("messages")
    last = asked.pop() if asked[-1]["role"] == "assistant" else None
    answer = last if last and is_trained(last) and not is_begun else None
    start, references = last["content"] if last and is_begun else "", list(_references(row, columns, apart, answer))
    return row.holding(
        prompt=asked, completion=[answer] if answer else [], start=start, references=references, **fields
    )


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
        value = parse_json(value, row.where, column) if row.is_flat and str(value).startswith("{") else value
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
        alone = dataclasses.replace(row, fields={name: row.fields[name]}, notices=lambda *_: None)
        return to_prompt(alone).fields["messages"][-1]["role"] == "assistant"
    return False


def _without(row: ChatRow, names: set[str]) -> ChatRow:
    fields = {name: value for name, value in row.fields.items() if name not in names}
    return dataclasses.replace(row, fields=fields, mapped=row.mapped - names)
