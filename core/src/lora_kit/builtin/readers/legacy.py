"""How lora-kit 0.1.0 read rows, so that its runs can resume. This must never change."""

import dataclasses
import functools
from typing import Any

from lora_kit.builtin.readers.chats import Message, parse_message
from lora_kit.builtin.readers.fields import REASONINGS, TEMPLATE_OPTIONS
from lora_kit.builtin.readers.tool_use import parse_tool_calls, plain_tools
from lora_kit.builtin.readers.turns import ChatRow
from lora_kit.builtin.readers.weights import ROW_KEYS
from lora_kit.readers import Row, parse_json

_UNKNOWN = {*REASONINGS, *ROW_KEYS, TEMPLATE_OPTIONS}
_parse_calls = functools.partial(parse_tool_calls, decode=parse_json, argument_keys=("arguments", "parameters"))


def as_first_release(row: Row) -> ChatRow:
    fields = {name: value for name, value in row.fields.items() if name not in _UNKNOWN}
    return _LegacyRow(**vars(dataclasses.replace(row, fields=fields)))


class _LegacyRow(ChatRow):
    def tools(self, value: object, field: str) -> list[dict[str, Any]] | None:
        return plain_tools(value, self.where, field)

    def _entry(self, item: object, field: str) -> list[Message]:
        return [parse_message(item, self.where, field, _parse_calls)]

    def _is_same_turn(self, first: Message, second: Message) -> bool:
        return False
