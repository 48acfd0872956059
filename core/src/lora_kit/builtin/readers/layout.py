"""Rewrites every layout that we know into the standard rows."""

from collections.abc import Iterator
from reprlib import repr as brief

from lora_kit.builtin.readers import legacy
from lora_kit.builtin.readers.dialects import translate
from lora_kit.builtin.readers.fields import BASIC_COLUMNS, LAYOUT_COLUMNS
from lora_kit.builtin.readers.layouts import to_conversation, to_preference
from lora_kit.builtin.readers.questions import to_question
from lora_kit.builtin.readers.trees import join_trees
from lora_kit.builtin.readers.turns import ChatRow
from lora_kit.commands import SourceSettings
from lora_kit.readers import Layout, Row, RowError, field_error, has_content


class KnownLayouts(Layout):
    def __init__(self, settings: SourceSettings) -> None:
        super().__init__(settings)
        self.columns = BASIC_COLUMNS if settings.legacy_reading else LAYOUT_COLUMNS

    def join(self, rows: Iterator[Row | RowError]) -> Iterator[Row | RowError]:
        return rows if self.settings.legacy_reading else join_trees(rows)

    def example(self, row: Row) -> Row:
        return to_conversation(self._translated(row))

    def pair(self, row: Row) -> Row:
        return to_preference(self._translated(row))

    def question(self, row: Row, as_trained: bool, continues: bool) -> Row:
        return to_question(self._translated(row), as_trained, continues)

    def chat(self, row: Row) -> Row:
        own, messages = ChatRow(row.where, {}), row.fields["messages"]
        if not isinstance(messages, list | tuple):
            problem = f"is {brief(messages)}. Give a list of messages with role and content."
            raise field_error(row.where, "messages", problem)
        if not any(map(has_content, chat := own.messages(messages, "messages"))):
            raise field_error(row.where, "messages", "is empty. Give at least one message with some text.")
        return own.holding(messages=chat, tools=own.tools(row.fields["tools"], "tools"))

    def _translated(self, row: Row) -> ChatRow:
        if self.settings.legacy_reading:
            return legacy.as_first_release(row)
        return translate(ChatRow(**vars(row)), is_verbatim=self.settings.template == "raw")
