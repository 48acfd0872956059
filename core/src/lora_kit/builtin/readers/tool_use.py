"""Tool definitions and tool calls, in the form that chat templates take."""

import json
import math
from reprlib import repr as brief
from typing import Any

from lora_kit.builtin.readers.fields import is_blank
from lora_kit.readers import as_text, field_error, parse_json

_ARGUMENTS = ("arguments", "parameters", "input", "args")


def _unpack_fully(value: Any, where: str, field: str) -> Any:
    """JSON text is often encoded again on its way into a file."""
    value = parse_json(value, where, field)
    while isinstance(value, str) and value.lstrip().startswith(("{", "[", '"')):
        value = parse_json(value, where, field)
    return value


def parse_tools(value: object, where: str, field: str) -> list[dict[str, Any]] | None:
    functions = [function for _, function in _functions(_declared(value, where, field), where, field)]
    for function in (function for function in functions if "input_schema" in function):
        function.setdefault("parameters", function.pop("input_schema"))
    return plain_tools([{"function": function} for function in functions], where, field)


def plain_tools(value: object, where: str, field: str) -> list[dict[str, Any]] | None:
    tools = []
    for _, function in _functions(value, where, field):
        if isinstance(function.get("parameters"), str):
            function["parameters"] = parse_json(function["parameters"].strip() or "{}", where, f"{field}.parameters")
        tools.append({"type": "function", "function": _plain(function, where, field)})
    return tools or None


def parse_tool_calls(
    value: object, where: str, field: str, decode: Any = _unpack_fully, argument_keys: tuple[str, ...] = _ARGUMENTS
) -> list[dict[str, Any]]:
    calls = []
    for entry, function in _functions(None if is_blank(value) else decode(value, where, field), where, field):
        given = next((function[name] for name in argument_keys if name in function), None)
        arguments = {} if is_blank(given) else decode(given, where, f"{field}.arguments")
        if not isinstance(arguments, dict):
            raise field_error(where, f"{field}.arguments", f"is {brief(arguments)}. Write an object of named values.")
        function = {"name": function["name"], "arguments": _plain(arguments, where, field)}
        call = {"type": "function", "function": function}
        if not is_blank(entry.get("id")):  # some templates match results to calls by it
            call["id"] = as_text(entry["id"], where, f"{field}.id")
        calls.append(call)
    return calls


def json_text(value: object, where: str, field: str) -> str:
    return json.dumps(_plain(value, where, field), ensure_ascii=False)


def _declared(value: object, where: str, field: str) -> list[Any]:
    """The tools in a list, in which Gemini groups them."""
    listed = _unpack_fully(value, where, field)
    tools = []
    for item in listed if isinstance(listed, list | tuple) else [] if listed is None else [listed]:
        group = item.get("functionDeclarations", item.get("function_declarations")) if isinstance(item, dict) else None
        tools += group if isinstance(group, list) else [item]
    return tools


def _functions(value: object, where: str, field: str) -> list[tuple[dict[str, Any], dict[str, Any]]]:
    """Each entry and a copy of its function, whether that is wrapped in {"function": ...} or bare."""
    listed = None if is_blank(value) else parse_json(value, where, field)
    if listed is None:
        return []
    found = []
    for item in listed if isinstance(listed, list | tuple) else [listed]:
        entry = function = parse_json(item, where, field)
        if isinstance(entry, dict):
            bare = {key: part for key, part in entry.items() if key != "type"}
            function = parse_json(entry.get("function", bare), where, field)
        if not isinstance(function, dict) or not isinstance(function.get("name"), str) or is_blank(function["name"]):
            raise field_error(where, field, f"has {brief(entry)}, which names no function. Give it a 'name'.")
        found.append((entry, dict(function)))
    return found


def _plain(value: Any, where: str, field: str) -> Any:
    """Plain JSON values, since templates write these out with json.dumps."""
    if isinstance(value, dict):
        return {key: _plain(item, where, field) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, where, field) for item in value]
    if isinstance(value, float):
        if not math.isfinite(value):
            raise field_error(where, field, f"holds {value}, which JSON cannot express. Use a finite number or null.")
        return float(value)
    return value if value is None or isinstance(value, int) else as_text(value, where, field)
