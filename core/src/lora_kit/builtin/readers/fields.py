"""The names of the columns that the layouts read, and which values count as none."""

import math

CHATS = ("messages", "conversations", "conversation")
OPENINGS = (*CHATS, "instruction", "prompt", "question", "input")
ANSWERS = ("output", "completion", "response", "answer")
INPUTS = ("input", "context")
SYSTEMS = ("system", "system_prompt")
TOOLS = ("tools", "functions")
SIDES = ("chosen", "rejected")
REASONINGS = ("reasoning", "reasoning_content", "thinking", "thinking_trajectories")
TEMPLATE_OPTIONS = "chat_template_kwargs"
BASIC_COLUMNS = frozenset((*OPENINGS, *ANSWERS, *INPUTS, *SYSTEMS, *TOOLS, *SIDES, "history", "text"))
LAYOUT_COLUMNS = BASIC_COLUMNS | {
    *REASONINGS[:3],
    TEMPLATE_OPTIONS,
    "label",
    "weight",
    "role",
    "message_id",
    "parent_id",
}


def is_missing(value: object) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))  # pandas writes NaN for an empty cell


def is_blank(value: object) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return is_missing(value) or value == []
