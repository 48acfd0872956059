"""What a row becomes, whatever its layout."""

from dataclasses import dataclass, field
from typing import Any

from lora_kit.data.reading.chats import Message
from lora_kit.data.reading.notices import Notices


@dataclass(frozen=True)
class Conversation:
    """Messages and tools in the form that chat templates take, or plain `text` and no messages.

    An assistant message can have `reasoning_content`, and has `weight: 0` if it is not to be trained on.
    """

    where: str
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    text: str | None = None
    template_options: dict[str, Any] | None = None
    notices: Notices | None = field(default=None, compare=False, repr=False)

    def note(self, message: str, text: str = "") -> None:
        if self.notices:
            self.notices.add_for_row(message, self.where, text)
