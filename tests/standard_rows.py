"""Rows as the installed layouts read them."""

from lora_kit.data.reading.standard import Layouts
from lora_kit.settings import SourceSettings

LAYOUTS = Layouts(SourceSettings())
to_conversation, to_preference = LAYOUTS.example, LAYOUTS.pair


def to_prompt(row, as_trained=False):
    """What is asked, and then any answer that training would learn."""
    asked, _, answer, _ = LAYOUTS.question(row, as_trained)
    asked.messages.extend([answer] if answer else [])
    return asked


def parse_chat(messages, where):
    return LAYOUTS.chat(where, messages).messages
