"""Data files and Hub data sets to rows, and rows to conversations."""

from lora_kit.data.reading.conversation import Conversation
from lora_kit.data.reading.layouts import to_conversation, to_preference, to_prompt
from lora_kit.data.reading.reader import ChatReader, Reader
from lora_kit.data.reading.rows import Row, RowError
from lora_kit.data.reading.turns import parse_chat

__all__ = [
    "ChatReader",
    "Conversation",
    "Reader",
    "Row",
    "RowError",
    "parse_chat",
    "to_conversation",
    "to_preference",
    "to_prompt",
]
