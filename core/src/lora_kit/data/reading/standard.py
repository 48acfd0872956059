"""The standard rows, which are TRL's, as conversations. Layouts rewrite other rows into these."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import pydantic

from lora_kit.common import digest
from lora_kit.data.attachments import Attachments
from lora_kit.data.reading.formats import Layout, installed
from lora_kit.data.reading.rows import Notices, Row, RowError, check_value, field_error
from lora_kit.settings import SourceSettings

Message = dict[str, Any]


class _Strict(pydantic.BaseModel, extra="forbid", strict=True, defer_build=True):
    pass


class _Function(_Strict):
    name: str
    arguments: dict[Any, Any]


class _Call(_Strict):
    type: Literal["function"] = "function"
    function: _Function
    id: str = ""


class _Message(_Strict):
    role: Literal["system", "user", "assistant", "tool"]
    content: str
    reasoning_content: str = ""
    tool_calls: list[_Call] = []
    name: str = ""
    tool_call_id: str = ""
    weight: Literal[0, 1] = 1


class _Standard(_Strict):
    text: str = ""
    messages: list[_Message] = []
    prompt: list[_Message] | str = ""
    completion: list[_Message] | str = ""
    chosen: list[_Message] | str = ""
    rejected: list[_Message] | str = ""
    tools: list[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    start: str = ""
    references: list[str] = []


@dataclass(frozen=True)
class Conversation:
    """Messages and tools in the form that chat templates take, or plain `text` and no messages."""

    where: str
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    text: str | None = None
    template_options: dict[str, Any] | None = None
    notices: Callable[..., None] | None = field(default=None, compare=False, repr=False)
    guest: list[object] | None = field(default=None, compare=False, repr=False)  # as a `Row` has it

    def note(self, message: str, text: str = "") -> None:
        if self.notices:
            self.notices(message, self.where, text)

    def with_system(self, system: str | None) -> "Conversation":
        """A chat's own system message stays."""
        added = [{"role": "system", "content": system}] * bool(system and self.messages[0]["role"] != "system")
        return dataclasses.replace(self, messages=added + self.messages)


class Question(NamedTuple):
    asked: Conversation
    start: str
    """What the answer must begin with."""
    answer: Message | None
    """The turn that training would learn."""
    references: tuple[str, ...]
    """The answers in a column of their own, which come before that turn."""


@dataclass(frozen=True)
class Prompt:
    """A row of data, split before its last answer."""

    where: str
    """Its file and line, for messages."""
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None
    ids: list[int]
    reference: str | None
    """That answer, if the row has one and does not mark it as wrong."""
    reasoning: str | None = None
    """The reasoning that the row gives apart from that answer."""
    template_options: dict[str, Any] | None = None
    """The row's own."""
    columns: dict[str, Any] = field(default_factory=dict)
    """All the row's values, under the names that the file or --columns gives them."""
    references: tuple[str, ...] = ()
    """The answers that count as right: that one, or those in a column such as `solution`."""
    row: dict[str, Any] = field(default_factory=dict)
    """The row as a reward function gets it: as the file has it, and with the names that --columns adds."""


class Layouts:
    """Reads a row for each use, through the installed layouts."""

    def __init__(self, settings: SourceSettings, attachments: Attachments | None = None) -> None:
        self._each, self._attachments = [kind(settings) for kind in installed(Layout)], attachments
        self.columns = {name for layout in self._each for name in layout.columns} or set(_Standard.model_fields)
        self.columns.update(attachments.columns if attachments else ())

    def join(self, rows: Iterator[Row | RowError]) -> Iterator[Row | RowError]:
        return functools.reduce(lambda some, layout: layout.join(some), self._each, rows)

    def example(self, row: Row) -> Conversation:
        return _conversation(self._standard(row, "example"), "messages", "prompt", "completion")

    def pair(self, row: Row) -> tuple[Conversation, Conversation]:
        row = self._standard(row, "pair")
        if lacking := [side for side in ("chosen", "rejected") if not row.fields.get(side)]:
            raise field_error(row.where, lacking[0], "is missing. Add the answer.")
        return _conversation(row, "prompt", "chosen"), _conversation(row, "prompt", "rejected")

    def question(self, row: Row, as_trained: bool = False, continues: bool = False) -> Question:
        row = self._standard(row, "question", as_trained, continues)
        asked, answers = _conversation(row, "messages", "prompt", "text"), _turns(row, "completion")
        if "messages" in row.fields and asked.messages[-1]["role"] == "assistant" and not answers:
            answers = [asked.messages.pop()]
        answer = answers[-1] if answers and is_trained(answers[-1]) else None
        return Question(asked, row.fields.get("start", ""), answer, tuple(row.fields.get("references", ())))

    def chat(
        self, where: str, messages: object, tools: object = None, guest: list[object] | None = None
    ) -> Conversation:
        """One that is given from Python. It need not hold an answer."""
        for name, value in (fields := {"tools": tools, "messages": messages}).items():
            check_value(value, where, name)
        row = self._standard(Row(where, fields, guest=guest), "chat")
        return dataclasses.replace(_conversation(row, "messages"), notices=None, guest=guest)

    def prompt_keys(self, row: Row) -> list[int]:
        """48 bits that rows share if they ask the same, whatever their layout. Records store them: never change them.

        They are of the last prompt; of that without any system message; and of what comes before each earlier answer.
        """
        row = dataclasses.replace(row, notices=Notices())
        turns = [("", repr(row.fields.get("query") or row.fields.get("anchor") or row.fields))]
        for read in (
            lambda: self.question(row, continues=True).asked.messages,
            lambda: self.pair(row)[0].messages[:-1],
        ):
            with contextlib.suppress(RowError):
                turns = [(message["role"], message["content"].strip()) for message in read()]
                break
        earlier = (turns[:at] for at, (role, _) in enumerate(turns) if role == "assistant")
        prompts = turns, [turn for turn in turns if turn[0] != "system"], *earlier
        return [int(digest(repr(each))[:12], 16) for each in prompts]

    def _standard(self, row: Row, use: str, *arguments: bool) -> Row:
        def read(given: Row) -> Row:
            return functools.reduce(lambda each, layout: getattr(layout, use)(each, *arguments), self._each, given)

        row = self._attachments.attach(row, read) if self._attachments else read(row)
        try:
            _Standard.model_validate(row.fields)
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
            advice = "Rewrite the row, or switch on a plugin that reads its layout."
            raise field_error(
                row.where, str(problem["loc"][0]), f"is not standard ({problem['msg']}). {advice}"
            ) from None
        return row


def has_content(message: Message) -> bool:
    """Whether a standard message has text, reasoning or a call."""
    return "tool_calls" in message or "reasoning_content" in message or bool(message["content"].strip())


def is_trained(message: Message) -> bool:
    return message.get("weight") != 0


def _turns(row: Row, name: str) -> list[Message]:
    value, role = row.fields.get(name, []), "user" if name in ("prompt", "text") else "assistant"
    return [{"role": role, "content": value}] if isinstance(value, str) else value


def _conversation(row: Row, *names: str) -> Conversation:
    messages, fields = [message for name in names for message in _turns(row, name)], row.fields
    if not messages and not ("completion" in names and fields.get("text")):
        raise field_error(row.where, names[0], "is missing or empty. Add it.")
    text = None if messages else fields["text"]
    return Conversation(row.where, messages, fields.get("tools"), text, fields.get("chat_template_kwargs"), row.notices)
