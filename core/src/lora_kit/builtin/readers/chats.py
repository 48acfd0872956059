"""Chat messages in their many spellings, to the one form that chat templates take."""

import re
from collections.abc import Callable
from reprlib import repr as brief
from typing import Any

from lora_kit.builtin.readers.fields import is_blank, is_missing
from lora_kit.builtin.readers.tool_use import parse_tool_calls
from lora_kit.commands import suggest
from lora_kit.readers import as_text, field_error, normal_name

Message = dict[str, Any]

CALL_ROLES = ("function_call", "tool_call")
RESULT_ROLES = ("tool", "observation", "function", "function_response", "tool_response", "ipython")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "ai", *CALL_ROLES), "assistant"),
    **dict.fromkeys(RESULT_ROLES, "tool"),
}
TEXT_PARTS = ("text", "input_text", "output_text")
_NAMED_ROLE = re.compile(rf"""["'](role|from)["']\s*:\s*["']\s*({"|".join(_ROLES)})\s*["']""", re.IGNORECASE)
_OPENS_MESSAGE = re.compile(r"""\s*(\[\s*)?\{\s*["'](role|from|content|value)["']""", re.IGNORECASE)


def is_trained(message: Message) -> bool:
    return message.get("weight") != 0


def is_encoded_chat(cell: str) -> bool:
    """Whether a table's cell spells out messages, as opposed to text that happens to be JSON."""
    return bool(_OPENS_MESSAGE.match(cell) and _NAMED_ROLE.search(cell) and re.search("(?i)content|value", cell))


def parse_message(item: object, where: str, field: str, parse_calls: Callable[..., Any] = parse_tool_calls) -> Message:
    """A message's role, text and tool calls."""
    if not isinstance(item, dict):
        raise field_error(where, field, f"is {brief(item)}, not a message. Write an object with role and content.")
    fields = {normal_name(key): value for key, value in item.items()}
    if len(fields) < len(item):
        raise field_error(where, field, "has a key twice, in different spellings. Keep one.")
    _, spelled_role = _either(fields, ("role", "from"), where, field)
    speaker = normal_name(spelled_role).replace(" ", "_")
    if speaker not in _ROLES:
        problem = "has no role." if spelled_role is None else f"has the unknown role {brief(spelled_role)}."
        near = "" if spelled_role is None else suggest(speaker, _ROLES)
        raise field_error(where, field, f"{problem}{near} Use system, user, assistant or tool.")
    role = _ROLES[speaker]
    key, content = _either(fields, ("content", "value"), where, field)
    calls_key, calls = _either(fields, ("tool_calls", "function_call"), where, field)
    if speaker in CALL_ROLES and is_blank(calls):
        calls_key, calls, content = key, content, None
    calls = parse_calls(calls, where, f"{field}.{calls_key}")
    if content is None and not calls and role != "system":
        raise field_error(where, field, "has no content. Give it some, or remove the message.")
    message: Message = {"role": role, "content": content_text(content, where, f"{field}.{key}")}
    if calls:
        if role != "assistant":
            raise field_error(where, field, f"is a {role} message with tool calls. Move them to an assistant message.")
        message["tool_calls"] = calls
    if role == "tool":
        for name in ("name", "tool_call_id"):
            if not is_blank(fields.get(name)):
                message[name] = as_text(fields[name], where, f"{field}.{name}")
    return message


def _either(fields: dict[str, Any], names: tuple[str, str], where: str, field: str) -> tuple[str, Any]:
    """The name and value of whichever spelling of a key is there."""
    first, second = fields.get(names[0]), fields.get(names[1])
    if is_missing(second):
        return names[0], None if is_missing(first) else first
    if is_blank(first):
        return names[1], second
    if not is_blank(second) and first != second:
        raise field_error(where, field, f"has both '{names[0]}' and '{names[1]}', and they differ. Keep one.")
    return names[0], first


def content_text(content: object, where: str, field: str, first_index: int = 0) -> str:
    if isinstance(content, dict) and "type" in content:
        content = [content]
    if not isinstance(content, list | tuple):
        return as_text(content, where, field)
    return "".join(_part_text(part, where, f"{field}[{index}]") for index, part in enumerate(content, first_index))


def _part_text(part: object, where: str, field: str) -> str:
    if not isinstance(part, dict):
        return as_text(part, where, field)
    fields = {normal_name(key): value for key, value in part.items()}
    kind = normal_name(fields.get("type", "text"))
    if kind not in TEXT_PARTS:
        other = ", or take a model that sees images, with plugin-images" * ("image" in kind)
        raise field_error(
            where, field, f"is a part of type {brief(kind)}, and only text can be used. Remove it{other}."
        )
    if is_missing(fields.get("text")):
        raise field_error(where, field, "is a part with no 'text'. Add it, or remove the part.")
    return as_text(fields["text"], where, f"{field}.text")
