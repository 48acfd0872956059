"""Rewrites the rows of other programs and data sets into the layouts that `layouts` reads."""

import dataclasses
import re
from typing import Any

from lora_kit.builtin.readers.chats import Message, content_text, is_encoded_chat
from lora_kit.builtin.readers.fields import ANSWERS, CHATS, OPENINGS, SIDES, is_blank
from lora_kit.builtin.readers.turns import ChatRow
from lora_kit.readers import normal_name, parse_json

_ALIASES = {
    "preferred_output": "chosen",
    "non_preferred_output": "rejected",
    "system_instruction": "system",
    "systeminstruction": "system",
}
_PROMPTS = ("prompt", "question")
_REQUESTS = ("input", "prompt", "request", "body", *CHATS)
_TRANSCRIPT = re.compile(r"\s*(### )?Human:")
_READ_AS_CHAT = (
    "{count} rows hold a transcript of Human: and Assistant: turns, which is read as a chat, first {example}. "
    "--template raw keeps it as it is typed."
)


def translate(row: ChatRow, is_verbatim: bool) -> ChatRow:
    """With `is_verbatim`, for --template raw, text that looks like a transcript stays text."""
    fields, mapped = dict(row.fields), set(row.mapped)

    def rename(old: str, new: str) -> None:
        if old in fields and (is_blank(fields.get(new)) or old in mapped):
            fields[new] = fields.pop(old)
            if old in mapped:
                mapped.symmetric_difference_update({old} if new in mapped else {old, new})

    for name in _REQUESTS:
        if request := _request(row, name):
            fields[name] = request.pop("messages", None) or request.pop("contents")
            rename(name, "messages")
            fields.update({key: value for key, value in request.items() if key not in (*fields, *row.ignored)})
    for old, new in _ALIASES.items():
        rename(old, new)
    for name in ("contents", "context"):
        if _is_chat(fields.get(name)) and all(is_blank(fields.get(each)) for each in (*_PROMPTS, "instruction")):
            rename(name, "messages")
    if isinstance(system := fields.get("system"), dict | list):
        parts = system.get("parts", system) if isinstance(system, dict) else system
        fields["system"] = content_text(parts, row.where, "system")
    if not is_verbatim or all(is_blank(fields.get(name)) for name in OPENINGS):
        _read_sides(fields)
    if not is_verbatim and (column := _read_transcript(fields, row)):
        rename(column, "messages")
    if isinstance(context := fields.get("context"), list) and all(isinstance(text, str) for text in context):
        fields["context"] = "\n\n".join(context)
    if _context_follows(fields, row):
        mapped.add("context")
    return dataclasses.replace(row, fields=fields, mapped=frozenset(mapped))


def _request(row: ChatRow, name: str) -> dict[str, Any] | None:
    """The fields of an API request that a column holds whole."""
    value = row.fields.get(name)
    if row.is_flat and isinstance(value, str) and re.match(r'\s*\{\s*"messages"\s*:\s*\[', value):
        value = parse_json(value, row.where, name)
    request = {normal_name(key): item for key, item in value.items()} if isinstance(value, dict) else {}
    return request if _is_chat(request.get("messages") or request.get("contents")) else None


def _is_chat(value: object) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and not {"role", "from", "parts"}.isdisjoint(map(normal_name, first))


def _context_follows(fields: dict[str, Any], row: ChatRow) -> bool:
    """A context follows a question as it does an instruction, unless --columns chose the prompt or it is in there."""
    context = fields.get("context")
    if (
        not isinstance(context, str)
        or is_blank(context)
        or "instruction" in fields
        or not is_blank(fields.get("input"))
    ):
        return False
    asked = [fields[name] for name in _PROMPTS if not is_blank(fields.get(name))]
    is_text = all(isinstance(text, str) and not (row.is_flat and is_encoded_chat(text)) for text in asked)
    is_repeated = is_text and len(context.split()) > 3 and any(context.strip() in text for text in asked)
    return bool(asked) and is_text and not is_repeated and row.mapped.isdisjoint(_PROMPTS)


def _read_sides(fields: dict[str, Any]) -> None:
    sides = {name: _transcript(fields.get(name)) for name in SIDES}
    fields.update({name: turns for name, turns in sides.items() if turns and (all(sides.values()) or len(turns) > 1)})


def _read_transcript(fields: dict[str, Any], row: ChatRow) -> str | None:
    """Replace a transcript with its messages. Returns its column if that is `text`, which takes no chat."""
    for name in (*CHATS, *_PROMPTS, "input", "text"):
        if not (turns := _transcript(fields.get(name))):
            continue
        is_open = turns[-1] == {"role": "assistant", "content": ""}
        if name in CHATS:
            fields[name] = turns
        elif name != "text" and is_open and "instruction" not in fields:
            row.note(_READ_AS_CHAT)
            fields[name] = turns[:-1]
            # The space after "Assistant:" belongs to the transcript.
            fields.update(
                {key: fields[key].removeprefix(" ") for key in ANSWERS + SIDES if isinstance(fields.get(key), str)}
            )
        elif name == "text" and not is_open and _is_alone(fields, row):
            row.note(_READ_AS_CHAT)
            fields[name] = turns
            return name
    return None


def _is_alone(fields: dict[str, Any], row: ChatRow) -> bool:
    others = OPENINGS + ANSWERS + SIDES
    return "text" in row.mapped or all(is_blank(fields.get(name)) for name in others)


def _transcript(text: object) -> list[Message]:
    """The turns of a text that begins with "Human:" and has an "Assistant:" after that. Otherwise none."""
    if not isinstance(text, str) or not (opening := _TRANSCRIPT.match(text)):
        return []
    breaks = 2 if re.search(r"\n\r?\nAssistant:", text) else 1
    gap = r"(?:\r?\n){0,2}### " if opening[1] else r"\r?\n" * breaks
    first, *rest = re.split(rf"({gap}(?:Human|Assistant): ?)", text[opening.end() :].removeprefix(" "))
    turns = [("user", [first])]
    for label, said in zip(rest[::2], rest[1::2], strict=True):
        role = "user" if "Human" in label else "assistant"
        if role == turns[-1][0]:  # the speaker typed the label
            turns[-1][1].extend([label, said])
        else:
            turns.append((role, [said]))
    return [{"role": role, "content": "".join(texts)} for role, texts in turns] if len(turns) > 1 else []
