"""Recognises how a row lays out its prompt and answer, and makes a conversation of it."""

import json
import re
from reprlib import repr as brief
from typing import Any, TypeVar

from lora_kit.builtin.readers.chats import Message, is_encoded_chat, is_trained
from lora_kit.builtin.readers.fields import (
    ANSWERS,
    CHATS,
    INPUTS,
    OPENINGS,
    REASONINGS,
    SIDES,
    SYSTEMS,
    TEMPLATE_OPTIONS,
    TOOLS,
    is_blank,
)
from lora_kit.builtin.readers.tool_use import json_text
from lora_kit.builtin.readers.turns import ChatRow
from lora_kit.builtin.readers.unread import note_unread_columns
from lora_kit.builtin.readers.weights import leave_out, row_veto
from lora_kit.commands import name_some
from lora_kit.readers import RowError, as_text, field_error, has_content, parse_json

T = TypeVar("T")

_SETTING = re.compile(r"|on|off|true|false|yes|no|none|low|medium|high|[\d.]+", re.IGNORECASE)
_TRAILING = (
    "{count} rows have turns after the last answer to train on, which are left out, first {example}. "
    "End a row with an answer to use them."
)


def to_conversation(row: ChatRow) -> ChatRow:
    """A training example. It ends with its last answer to train on, since later turns teach nothing."""
    if veto := row_veto(row, _is_plain_text(row)):
        raise leave_out(row, veto)
    if _is_plain_text(row):
        text = _filled_text(row, "text")
        note_unread_columns(row, ["text"], [{"content": text}])
        return row.holding(text=text)
    label, messages = _dialogue(row)
    answers = [at for at, message in enumerate(messages) if message["role"] == "assistant" and has_content(message)]
    if not answers:
        raise _no_answer(row, label)
    if not (trained := [at for at in answers if is_trained(messages[at])]):
        raise leave_out(row, "weight")
    if dropped := next(filter(has_content, messages[trained[-1] + 1 :]), None):
        row.note(_TRAILING, brief(dropped["content"]))
    return _conversation(row, label, messages[: trained[-1] + 1])


def to_prompt(row: ChatRow, as_trained: bool = False) -> ChatRow:
    """An example to generate from. It ends with an assistant turn only if the row has that answer.

    The turn has a weight of 0 if it is marked as wrong. With `as_trained`, such a row is read as training reads it.
    """
    messages: list[Message]
    if _is_plain_text(row):
        label, messages = "text", [{"role": "user", "content": _filled_text(row, "text")}]
    else:
        label, messages = _dialogue(row)
    if _is_answered(messages) and not has_content(messages[-1]):
        messages.pop()
    if _is_answered(messages) and (row_veto(row, False) or not is_trained(messages[-1])):
        if as_trained:
            return to_conversation(row)
        messages[-1] = messages[-1] | {"weight": 0}
    return _conversation(row, label, messages)


def to_preference(row: ChatRow) -> ChatRow:
    """One prompt, then one assistant turn for each side."""
    if veto := row_veto(row, False, ("weight", "loss_weight")):
        raise leave_out(row, veto)
    chosen, rejected = (_side(row, name) for name in SIDES)
    if chosen[:-1] != rejected[:-1]:
        raise RowError(f"{row.where}: 'chosen' and 'rejected' differ before their last turn. Give them one prompt.")
    if chosen[-1] == rejected[-1]:
        raise RowError(f"{row.where}: 'chosen' and 'rejected' are the same answer. Change one, or remove the row.")
    label, prompt = _preference_prompt(row, chosen[:-1])
    label = "/".join([label, *SIDES])
    fields = _conversation(row, label, [*prompt, chosen[-1]]).fields
    return row.holding(prompt=fields.pop("messages")[:-1], chosen=chosen[-1:], rejected=rejected[-1:], **fields)


def _filled(row: ChatRow, names: tuple[str, ...]) -> list[str]:
    """Which of these fields have a value. If --columns chose among them, only those count."""
    if row.mapped and not row.mapped.isdisjoint(names):
        names = tuple(name for name in names if name in row.mapped)
    return [name for name in names if name in row.fields and not is_blank(row.fields[name])]


def _filled_text(row: ChatRow, name: str) -> str:
    if is_blank(row.fields[name]):
        raise field_error(row.where, name, "is empty. Fill it in, or remove the row.")
    return row.text(name)


def _agreed(row: ChatRow, readings: dict[str, T]) -> tuple[str, T]:
    """The first of several ways to read a row, provided that they all give the same."""
    first, *others = readings
    for other in others:
        if readings[other] != readings[first]:
            choice = ",".join(f"{name}={name}" for name in first.split("/"))
            raise RowError(
                f"{row.where}: the row is ambiguous: it can be read from '{first}' or from '{other}', and they differ. "
                f"Remove one, or choose with --columns, such as --columns {choice}."
            )
    return first, readings[first]


def _is_answered(messages: list[Message]) -> bool:
    return bool(messages) and messages[-1]["role"] == "assistant"


def _is_plain_text(row: ChatRow) -> bool:
    """Beside a prompt or an answer, `text` is an extra column: a broken row must not pass as plain text."""
    if "text" not in row.fields:
        return False
    if "text" in row.mapped and row.mapped.isdisjoint(OPENINGS + ANSWERS):
        return True
    return not _filled(row, OPENINGS) and not _filled(row, ANSWERS) and not _filled(row, SIDES)


def _openings(row: ChatRow) -> dict[str, list[Message]]:
    """The turns in each field that can open a conversation."""
    names = OPENINGS[:-1] if _takes_input(row) else OPENINGS
    openings = {name: _opening(row, name) for name in _filled(row, names) or _filled(row, ("problem",))}
    if len(openings) == 1 or "prompt" not in openings:
        return openings
    # A prompt that was built from another column, which is still there.
    said = "\n".join(message["content"] for message in openings["prompt"])
    return {
        name: turns
        for name, turns in openings.items()
        if name in ("prompt", *CHATS) or not all(turn["content"].strip() in said for turn in turns)
    }


def _takes_input(row: ChatRow) -> bool:
    """Whether `input` or `context` is the second half of the prompt: beside an instruction, or if --columns asks."""
    if "instruction" in row.fields:
        return row.mapped.isdisjoint(("prompt", "question")) or not row.mapped.isdisjoint(INPUTS)
    return not row.mapped.isdisjoint(INPUTS) and ("prompt" in row.fields or "question" in row.fields)


def _opening(row: ChatRow, name: str) -> list[Message]:
    if name in CHATS:
        return row.messages(row.fields[name], name)
    if _takes_input(row) and (inputs := _filled(row, INPUTS)):
        _, given = _agreed(row, {field: row.text(field) for field in inputs})
        turns = [{"role": "user", "content": f"{row.text(name)}\n\n{given}"}]
    else:
        turns = _turns(row, name, "user")
    return _history(row) + turns


def _turns(row: ChatRow, name: str, role: str) -> list[Message]:
    """The messages in a field that holds either a chat or the text of one turn."""
    value = row.fields[name]
    is_nested = isinstance(value, dict) or (isinstance(value, list) and any(isinstance(item, dict) for item in value))
    if is_nested or (row.is_flat and isinstance(value, str) and is_encoded_chat(value)):
        return row.messages(value, name)
    return [{"role": role, "content": row.text(name)}]


def _history(row: ChatRow) -> list[Message]:
    if is_blank(row.fields.get("history")):
        return []
    history = parse_json(row.fields["history"], row.where, "history")
    if not isinstance(history, list) or any(isinstance(item, dict) for item in history):
        return row.messages(history, "history")
    messages = []
    for index, pair in enumerate(history):
        field = f"history[{index}]"
        if not isinstance(pair, list | tuple) or len(pair) != 2 or any(map(is_blank, pair)):
            raise field_error(row.where, field, f"is {brief(pair)}. Write a pair of texts: [prompt, answer].")
        for role, content in zip(("user", "assistant"), pair, strict=True):
            messages.append({"role": role, "content": as_text(content, row.where, field)})
    return messages


def _dialogue(row: ChatRow) -> tuple[str, list[Message]]:
    """The row's messages, and the fields that they came from. A layout with an answer comes before one without."""
    openings = _openings(row)
    if not openings:
        raise _no_prompt(row)
    answers = _filled(row, ANSWERS)
    readings = {}
    for name, turns in openings.items():
        if _is_answered(turns) and name in CHATS and row.mapped.isdisjoint(answers):
            readings[name] = turns
            continue
        for answer in answers:
            readings[f"{name}/{answer}"] = _joined(turns, _turns(row, answer, "assistant"))
    chats = {name: turns for name, turns in openings.items() if name in CHATS}
    label, messages = _agreed(row, readings or chats or openings)
    return label, _with_reasoning(row, messages) if _is_answered(messages) else messages


def _with_reasoning(row: ChatRow, messages: list[Message]) -> list[Message]:
    """Give the last answer the reasoning in the row's own column, unless it has some."""
    text = next(filter(None, (_reasoning(row.fields[name]) for name in _filled(row, REASONINGS))), None)
    answer = messages[-1]
    if not text or not has_content(answer) or "reasoning_content" in answer or "</think>" in answer["content"]:
        return messages
    is_repeated = len(text.split()) > 3 and text.strip() in answer["content"]
    return messages if is_repeated else [*messages[:-1], answer | {"reasoning_content": text}]


def _reasoning(value: object) -> str:
    """A column of that name can also hold a setting or a score."""
    steps: list[Any] = value if isinstance(value, list) else [value]
    text = "\n\n".join(steps) if all(isinstance(step, str) for step in steps) else ""
    return "" if _SETTING.fullmatch(text.strip()) else text


def _joined(prompt: list[Message], rest: list[Message]) -> list[Message]:
    """A prompt and what follows it, which in some data sets repeats the prompt."""
    is_repeated = len(rest) > 1 and rest[0]["role"] != "assistant" and _holds(rest, prompt)
    return rest if is_repeated else prompt + rest


def _holds(chat: list[Message], turns: list[Message]) -> bool:
    """Whether the turns all occur in the chat, in order."""
    remaining = iter(chat)
    return all(turn in remaining for turn in turns)


def _side(row: ChatRow, name: str) -> list[Message]:
    if name not in row.fields:
        raise field_error(row.where, name, f"is missing. {_found(row)} Add it, or give --columns {name}=YOUR_COLUMN.")
    turns = _turns(row, name, "assistant") if not is_blank(row.fields[name]) else []
    if not _is_answered(turns) or not has_content(turns[-1]):
        raise field_error(row.where, name, "is empty or does not end with an assistant turn. Add the answer.")
    return turns


def _preference_prompt(row: ChatRow, shared: list[Message]) -> tuple[str, list[Message]]:
    """The prompt, from its own field, from the turns that both sides share, or from both."""
    openings = _openings(row)
    if not any(message["role"] == "user" for message in shared):
        if not openings:
            raise _no_prompt(row)
        label, prompt = _agreed(row, openings)
        if _is_answered(prompt + shared):
            raise field_error(row.where, label, "ends with an assistant turn. Leave that to 'chosen' and 'rejected'.")
        return label, prompt + shared
    for name, turns in openings.items():
        is_copy_of_a_side = _is_answered(turns) and turns[:-1] == shared
        if is_copy_of_a_side or _holds(shared, turns):
            continue
        if turns[-1]["role"] != "user" or shared[0]["role"] == "assistant":
            return name, _joined(turns, shared)
        raise field_error(row.where, name, "differs from the prompt inside 'chosen' and 'rejected'. Keep one.")
    return "chosen", shared


def _conversation(row: ChatRow, label: str, messages: list[Message]) -> ChatRow:
    """Check that there is a prompt, and add the row's system message and tools."""
    read, label = label.split("/"), label.removesuffix("/chosen/rejected")
    if systems := _filled(row, SYSTEMS):
        name, system = _agreed(row, {name: row.text(name) for name in systems})
        if not messages or messages[0]["role"] != "system":
            messages = [{"role": "system", "content": system}, *messages]
        elif messages[0]["content"] != system:
            raise field_error(row.where, name, f"differs from the system message in '{label}'. Keep one.")
    prompts = [message for message in messages if message["role"] == "user"]
    if not any(map(has_content, prompts or [message for message in messages if message["role"] == "system"])):
        raise field_error(row.where, label, "has no prompt. Put a user turn with some text before the answer.")
    tools = {name: row.tools(row.fields[name], name) for name in _filled(row, TOOLS)}
    history = ["history"] * (read[0] not in (*CHATS, "text"))
    switches = [name for name in REASONINGS if name in row.fields and _SETTING.fullmatch(str(row.fields[name]))]
    note_unread_columns(row, [*read, *tools, *history, *switches, TEMPLATE_OPTIONS], messages)
    tool_list = _agreed(row, tools)[1] if tools else None
    return row.holding(messages=messages, tools=tool_list, chat_template_kwargs=_template_options(row))


def _template_options(row: ChatRow) -> dict[str, Any] | None:
    if is_blank(value := row.fields.get(TEMPLATE_OPTIONS)):
        return None
    if not isinstance(options := parse_json(value, row.where, TEMPLATE_OPTIONS), dict):
        raise field_error(row.where, TEMPLATE_OPTIONS, f"is {brief(value)}. Write an object of named values.")
    return json.loads(json_text(options, row.where, TEMPLATE_OPTIONS))


def _found(row: ChatRow) -> str:
    return f"The row has: {name_some(map(brief, row.fields), 12) or 'no fields'}."


def _no_prompt(row: ChatRow) -> RowError:
    if empty := [name for name in OPENINGS if name in row.fields and (name in row.mapped or not row.mapped)]:
        return field_error(row.where, empty[0], "is empty. Fill it in, or remove the row.")
    values = list(row.fields.values())
    if len(values) == 1 and isinstance(values[0], list):
        return RowError(
            f"{row.where}: no layout fits. {_found(row)} If that list holds the rows, save it alone as the file; "
            "if it is a chat, give --columns messages=YOUR_COLUMN."
        )
    return RowError(
        f"{row.where}: no field holds a prompt. {_found(row)} Use messages, conversations, instruction, prompt, "
        "question or text alone, or name your columns, such as --columns prompt=YOUR_COLUMN,completion=YOUR_COLUMN."
    )


def _no_answer(row: ChatRow, label: str) -> RowError:
    if empty := [name for name in ANSWERS if name in row.fields and is_blank(row.fields[name])]:
        return field_error(row.where, empty[0], "is empty. Fill it in, or remove the row.")
    if "chosen" in row.fields:
        return RowError(f"{row.where}: this is a preference pair. Use dpo, or give --columns completion=chosen.")
    if label in CHATS or "/" in label:
        return field_error(row.where, label, "has no assistant turn with any content. Add the answer.")
    expected = {"prompt": "completion", "question": "answer"}.get(label, "output")
    problem = f"is missing. {_found(row)} Add the answer, or give --columns {expected}=YOUR_COLUMN."
    return field_error(row.where, expected, problem)
