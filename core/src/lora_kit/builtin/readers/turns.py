"""The messages in one entry of a chat: its reasoning, its weight, and the parts and turns of other programs."""

import dataclasses
from reprlib import repr as brief
from typing import Any, Self

from lora_kit.builtin.readers.chats import (
    CALL_ROLES,
    RESULT_ROLES,
    TEXT_PARTS,
    Message,
    content_text,
    is_trained,
    parse_message,
)
from lora_kit.builtin.readers.fields import is_blank, is_missing
from lora_kit.builtin.readers.tool_use import json_text, parse_tool_calls, parse_tools
from lora_kit.builtin.readers.unread import note_unread_keys
from lora_kit.builtin.readers.weights import WEIGHT_KEYS, is_turn_trained
from lora_kit.readers import Row, as_text, field_error, has_content, normal_name, parse_json

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_BASIC_KEYS = ("role", "from", "content", "value", "tool_calls", "function_call", "name", "tool_call_id")
_PAIRS = (("input", "output"), ("human", "assistant"), ("user", "assistant"))
# A part's kind is in its `type` or, for Gemini, its key.
_KINDS = {
    **dict.fromkeys(("reasoning", "thinking", "thought"), "reasoning"),
    **dict.fromkeys(("tool_use", "tool_call", "function_call", "functioncall"), "call"),
    **dict.fromkeys(("tool_result", "function_call_output", "function_response", "functionresponse"), "result"),
    "redacted_thinking": "hidden",
}
_HIDDEN = "{count} rows hold reasoning with no text, which is left out, first {example}. Add its text to use it."


class ChatRow(Row):
    """A row that is read as a conversation."""

    def holding(self, **fields: Any) -> Self:
        return dataclasses.replace(self, fields=fields)

    def tools(self, value: object, field: str) -> list[dict[str, Any]] | None:
        return parse_tools(value, self.where, field)

    def messages(self, value: object, field: str) -> list[Message]:
        """The messages in a list, a single message, or the JSON text of either."""
        items = parse_json(value, self.where, field)
        if isinstance(items, dict):
            return self._entry(items, field)
        if not isinstance(items, list | tuple):
            raise field_error(self.where, field, f"is {brief(items)}. Write a list of messages with role and content.")
        messages: list[Message] = []
        for message in (each for index, item in enumerate(items) for each in self._entry(item, f"{field}[{index}]")):
            while messages and self._is_same_turn(messages[-1], message):
                message = _joined(messages.pop(), message)
            if message["role"] != "system" or has_content(message):
                messages.append(message)
        return messages

    def _entry(self, item: object, field: str) -> list[Message]:
        return _entry(item, self, field)

    def _is_same_turn(self, first: Message, second: Message) -> bool:
        """Some layouts give an entry to each call, to the text before it, and to the reasoning before either."""
        if {first["role"], second["role"]} != {"assistant"} or is_trained(first) != is_trained(second):
            return False
        if "tool_calls" in first:
            return "tool_calls" in second and "reasoning_content" not in second
        if "reasoning_content" in first and not first["content"] and "reasoning_content" not in second:
            return True
        return "tool_calls" in second and len({each["name"] for each in (first, second) if "name" in each}) < 2


def _joined(first: Message, second: Message) -> Message:
    joined = dict(first)
    for key, gap in (("content", "\n"), ("reasoning_content", "\n\n")):
        if key in second:
            joined[key] = gap.join(filter(None, [first.get(key), second[key]]))
    if "tool_calls" in second:
        joined["tool_calls"] = [*first.get("tool_calls", ()), *second["tool_calls"]]
    return joined


def _entry(item: object, row: ChatRow, field: str) -> list[Message]:
    if not isinstance(item, dict) or len(keyed := _keyed(item)) < len(item):
        return [parse_message(item, row.where, field)]
    given = {key: value for key, value in keyed.items() if not is_missing(value)}
    fields = {key: value for key, value in given.items() if key in _BASIC_KEYS or key not in row.ignored}
    if "role" in fields or "from" in fields:
        return _turn(fields, row, field)
    for asks, answers in _PAIRS:
        if asks in fields and "type" not in fields:
            rest = {key: value for key, value in fields.items() if key not in ("system", asks, answers)}
            turns = [{"role": "system", "content": fields.get("system", "")}, {"role": "user", "content": fields[asks]}]
            turns += [rest | {"role": "assistant", "content": fields[answers]}] if answers in fields else []
            return [message for turn in turns for message in _turn(turn, row, field) if has_content(message)]
    if kind := _KINDS.get(normal_name(fields.get("type"))):  # an item of OpenAI's Responses
        return _turn({"role": "user" if kind == "result" else "assistant", "content": [fields]}, row, field)
    return _turn(fields | {"role": "user"} if "parts" in fields else fields, row, field)


def _turn(fields: dict[str, Any], row: ChatRow, field: str) -> list[Message]:
    """The results that a turn carries, then the turn itself."""
    speaker = normal_name(fields.get("role", fields.get("from"))).replace(" ", "_")
    key = next((name for name in ("content", "value", "parts", "text") if not is_blank(fields.get(name))), "content")
    basic = {name: fields[name] for name in _BASIC_KEYS if name in fields} | (
        {"role": "user"} if speaker == "prompter" else {}
    )
    content = fields.get(key)
    found: dict[str, list[Any]] = {"reasoning": [], "call": [], "result": [], "hidden": []}
    is_nested = isinstance(content, dict | list | tuple)
    if is_nested and speaker in RESULT_ROLES and not any(map(_kind, _listed(content))):
        content = _result_text(content, row, f"{field}.{key}")
    elif is_nested and speaker not in CALL_ROLES:
        content = _sort_parts(content, found, row, f"{field}.{key}")
    thoughts = [_reasoning_text(fields.get(name), row, f"{field}.{name}") for name in REASONING_KEYS if name in fields]
    thoughts = [text for text in (*dict.fromkeys(thoughts), *found["reasoning"]) if text.strip()]
    if content is not None or thoughts:
        basic[key if key in basic else "content"] = "" if content is None else content
    message = parse_message(basic, row.where, field)
    if (thoughts or found["call"]) and message["role"] != "assistant":
        problem = f"is a {message['role']} message with reasoning or tool calls. Move them to an assistant message."
        raise field_error(row.where, field, problem)
    if found["call"]:
        listed = message.get("tool_calls", [])
        message["tool_calls"] = listed + [call for call in found["call"] if call not in listed]
    if thoughts:
        message["reasoning_content"] = "\n\n".join(thoughts)
    if isinstance(fields.get("name"), str) and fields["name"].strip() and "name" not in row.ignored:
        message["name"] = fields["name"]
    if not is_turn_trained(fields, message["role"], row, field):
        message["weight"] = 0
    if found["hidden"]:
        row.note(_HIDDEN)
    read = {key, *_BASIC_KEYS, *REASONING_KEYS, *WEIGHT_KEYS}
    note_unread_keys({name: value for name, value in fields.items() if name not in read}, row)
    return found["result"] + ([message] if has_content(message) or not found["result"] else [])


def _keyed(item: dict[Any, Any]) -> dict[str, Any]:
    return {normal_name(key): value for key, value in item.items()}


def _listed(content: Any) -> list[Any]:
    return [content] if isinstance(content, dict) else list(content)


def _kind(part: object) -> str | None:
    """Of a part that is not text."""
    if not isinstance(part, dict):
        return None
    fields = _keyed(part)
    if "type" in fields:
        return _KINDS.get(normal_name(fields["type"]))
    keyed = (
        _KINDS[key] for key, value in fields.items() if key in _KINDS and (value is True or isinstance(value, dict))
    )
    return next(keyed, None)


def _sort_parts(content: Any, found: dict[str, list[Any]], row: ChatRow, field: str) -> str:
    """The text of the parts. The other kinds are added to `found`."""
    texts = []
    if isinstance(content, dict) and not _kind(content) and not {"type", "text"} & content.keys():
        return as_text(content, row.where, field)
    for index, part in enumerate(_listed(content)):
        kind, place = _kind(part), f"{field}[{index}]"
        fields = _keyed(part) if isinstance(part, dict) else {"text": "" if part is None else part}
        inner = next((value for key, value in fields.items() if key in _KINDS and isinstance(value, dict)), None)
        if kind == "call":
            call = inner or fields.get("value") or fields | {"id": fields.get("call_id", fields.get("id"))}
            found[kind] += parse_tool_calls(call, row.where, place)
        elif kind == "result":
            found[kind].append(_result(_keyed(inner or fields), row, place))
        elif kind:
            given = _first(fields, ("thinking", "reasoning", "text", "value", "content", "summary"))
            found[kind if given else "hidden"].append(_reasoning_text(given, row, place))
        else:
            spelled = (
                fields | {"text": fields["value"]} if is_missing(fields.get("text")) and "value" in fields else fields
            )
            texts.append(content_text([spelled], row.where, field, first_index=index))
            note_unread_keys({key: fields[key] for key in fields.keys() - {"type", "text", "value"}}, row)
    return "".join(texts)


def _first(fields: dict[str, Any], names: tuple[str, ...]) -> Any:
    return next((fields[name] for name in names if not is_blank(fields.get(name))), None)


def _reasoning_text(value: object, row: ChatRow, field: str) -> str:
    if isinstance(value, bool):  # a switch, not reasoning
        return ""
    steps = _listed(value) if isinstance(value, dict | list | tuple) else [value]
    texts = (
        _first(_keyed(step), ("text", "value", "content")) or step if isinstance(step, dict) else step for step in steps
    )
    return "\n\n".join(as_text(text, row.where, field) for text in texts)


def _result(fields: dict[str, Any], row: ChatRow, field: str) -> Message:
    content = _result_text(_first(fields, ("content", "response", "output", "value", "text")), row, field)
    note_unread_keys({"is_error": fields.get("is_error") or None}, row)
    links = {
        "name": fields.get("name"),
        "tool_call_id": _first(fields, ("tool_use_id", "tool_call_id", "call_id", "id")),
    }
    return parse_message({"role": "tool", "content": content, **links}, row.where, field)


def _result_text(content: Any, row: ChatRow, field: str) -> str:
    """A tool's result: text, parts, or any other value, which is written as JSON."""
    if not isinstance(content, dict | list | tuple):
        return as_text(content, row.where, field)

    def is_part(part: object) -> bool:
        kind = normal_name(part.get("type")) if isinstance(part, dict) else ""
        return kind in (*TEXT_PARTS, "image", "image_url") or (isinstance(part, dict) and part.keys() == {"text"})

    if content and all(map(is_part, _listed(content))):
        return _sort_parts(content, {}, row, field)
    return json_text(content, row.where, field)
