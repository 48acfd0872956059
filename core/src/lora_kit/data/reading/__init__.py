"""Data files and Hub data sets to rows, and rows to conversations."""

from lora_kit.data.reading.chats import parse_chat
from lora_kit.data.reading.layouts import Conversation, to_conversation, to_preference, to_prompt
from lora_kit.data.reading.reader import Reader
from lora_kit.data.reading.rows import Row, RowError

__all__ = ["Conversation", "Reader", "Row", "RowError", "parse_chat", "to_conversation", "to_preference", "to_prompt"]
