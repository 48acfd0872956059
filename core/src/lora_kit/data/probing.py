"""Learns what a template takes and how it ends a turn, by having it write small test chats."""

import functools
import json
import os
import re
from collections.abc import Collection
from typing import Any, NamedTuple

from lora_kit.common import LoraKitError
from lora_kit.data import reasoning
from lora_kit.data.attachments import MARK, as_parts
from lora_kit.data.reading.rows import RowError
from lora_kit.data.templates import Messages, ModelTemplate, Options, Template, Tools, template_error
from lora_kit.data.vocabulary import Vocabulary

SYSTEM, QUESTION, ANSWER, FOLLOW_UP = (
    {"role": role, "content": f"PROBE-{name}"}
    for role, name in (("system", "SYSTEM"), ("user", "QUESTION"), ("assistant", "ANSWER"), ("user", "NEXT"))
)
THOUGHT = "PROBE-THOUGHT"
_SCHEMA = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
_TOOLS = [{"type": "function", "function": {"name": "PROBE-TOOL", "description": "x", "parameters": _SCHEMA}}]
_MARKER = re.compile(r"PROBE-[A-Z]+\d?")
_UNFINISHED_TAG = re.compile(r"[<\[][^<>\[\]\s]*\Z")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


class Ending(NamedTuple):
    written: str
    """All that the template writes after the last turn's own text. Some always open another turn there."""
    trained: str
    """What the model writes there. It ends with `token`."""
    token: str


class ProbedTemplate:
    """A template, with what it is known to take. `write` gives it each message in the form that it wants."""

    def __init__(self, template: Template, vocabulary: Vocabulary, end_tokens: Collection[str]) -> None:
        self.template, self._vocabulary, self._end_tokens = template, vocabulary, end_tokens
        self._attachments = vocabulary.attachments if isinstance(template, ModelTemplate) else None
        self._roles_in_parts: set[str] = set()
        self._arguments_as_text = False
        self._header = ("", "")  # what to take off the end of a prompt, and what to put on
        eos = vocabulary.tokenizer.eos_token
        self.answer_ending = self.call_ending = Ending("", eos, eos)
        self.takes_system = self.takes_late_system = self.takes_repeats = True
        self.lists_tools = False
        self.writes_calls = {False: False, True: False}  # by whether tools are given, which can select another template
        if isinstance(template, ModelTemplate):
            self._probe_turns()
            self._probe_tools()

    def write(self, messages: Messages, tools: Tools, where: str, ready: bool, options: Options = None) -> str:
        text = self.template.write([self._shaped(message) for message in messages], tools, where, ready, options)
        if self._attachments and (
            marks := [mark[0] for each in messages for mark in MARK.finditer(str(each["content"]))]
        ):
            first, *pieces = text.split(token := self._attachments.token)
            if len(pieces) != len(marks):
                problem = f"writes {token} {len(pieces)} times, and not {len(marks)}"
                raise template_error(where, problem, "Keep attachments to user turns, or use --template plain")
            text = first + "".join(map(str.__add__, marks, pieces))
        return text.removesuffix(self._header[0]) + self._header[1] if ready else text

    @functools.cached_property
    def has_reasoning_field(self) -> bool:
        return self._shows([QUESTION, ANSWER | {"reasoning_content": THOUGHT}], ready=False)

    @functools.cached_property
    def inline_reasoning(self) -> str:
        """What becomes of a <think> block in an answer's text: it is kept, cut or doubled."""
        chat = [QUESTION, ANSWER | {"content": reasoning.think_block(THOUGHT) + ANSWER["content"]}]
        turn = self._try(chat).rpartition(QUESTION["content"])[2]
        return "cut" if THOUGHT not in turn else "doubled" if turn.count(reasoning.OPEN) > 1 else "kept"

    @functools.cached_property
    def writes_parallel_calls(self) -> bool:
        return self._shows(_calling(2), _TOOLS)

    @functools.cached_property
    def keeps_system_after_results(self) -> bool:
        return self._shows([SYSTEM, *_calling(1)], _TOOLS)

    @functools.cached_property
    def wants_call_ids(self) -> bool:
        """Unless it prints them where they are given and does without, ids do no harm, and tell results apart."""
        prints_them = "probe0001" in self._try(_calling(1), _TOOLS)
        return not (prints_them and self._shows(_calling(1, None), _TOOLS))

    @functools.cached_property
    def takes_any_call_id(self) -> bool:
        return self._shows(_calling(1, "call_"), _TOOLS)

    @functools.cached_property
    def wants_result_names(self) -> bool:
        *asked, result = _calling(1)
        return not self._shows([*asked, {key: value for key, value in result.items() if key != "name"}], _TOOLS)

    def _shaped(self, message: dict[str, Any]) -> dict[str, Any]:
        if self._attachments and isinstance(message["content"], str) and MARK.search(message["content"]):
            message = message | {"content": as_parts(message["content"])}
        elif message["role"] in self._roles_in_parts and isinstance(message["content"], str):
            message = message | {"content": [{"type": "text", "text": message["content"]}]}
        if "reasoning_content" in message:
            message = message | dict.fromkeys(_REASONING_KEYS, message["reasoning_content"])
        if self._arguments_as_text and message.get("tool_calls"):
            message = message | {"tool_calls": [_with_text_arguments(call) for call in message["tool_calls"]]}
        return message

    def _try(self, messages: Messages, tools: Tools = None, ready: bool = False) -> str:
        try:
            return self.write(messages, tools, "A test chat", ready)
        except RowError:
            return ""

    def _shows(self, messages: Messages, tools: Tools = None, ready: bool = True) -> bool:
        """A template that has no place for something mostly drops it without a word."""
        text = self._try(messages, tools, ready)
        return "'type': 'text'" not in text and all(marker in text for marker in _MARKER.findall(str(messages)))

    def _settle_parts(self, roles: set[str], messages: Messages, tools: Tools = None, ready: bool = True) -> bool:
        """Whether the chat shows with these roles' text as a string or as a list of parts. The form that does stays."""
        for _ in range(2):
            if self._shows(messages, tools, ready):
                return True
            self._roles_in_parts ^= roles
        return False

    def _probe_turns(self) -> None:
        if not self._settle_parts({"system", "user", "assistant", "tool"}, [QUESTION, ANSWER], ready=False):
            self.write([QUESTION, ANSWER], None, "A test chat", ready=False)  # for the template's own complaint
            raise LoraKitError("The model's chat template leaves out the messages' text. Use --template plain.")
        self.takes_system = self._settle_parts({"system"}, [SYSTEM, QUESTION])
        self.takes_late_system = self._shows([QUESTION, ANSWER, SYSTEM, FOLLOW_UP])
        self.takes_repeats = self._shows([QUESTION, FOLLOW_UP])
        before, _, after = self._try([QUESTION, ANSWER]).rpartition(ANSWER["content"])
        following = self._try([QUESTION, ANSWER, FOLLOW_UP]).rpartition(ANSWER["content"])[2]
        self.answer_ending = self.call_ending = self._answer_ending(after, following)
        prompt = self._try([QUESTION], ready=True)
        trailer = after.removeprefix(self.answer_ending.trained).strip()
        always_opens = (
            self.answer_ending.token in after
            and trailer
            and prompt.rstrip().endswith(trailer)
            and before.startswith(prompt)
        )
        if prompt == self._try([QUESTION]) and not always_opens:
            # It has no generation prompt, so the header comes from a finished turn.
            shared = shared_start(prompt, before)
            header = reasoning.without_empty_block(before[shared:])
            self._header = (prompt[shared:], header) if header.strip() else ("", "")
            prompt = self._try([QUESTION], ready=True)
        ids = self._vocabulary.encode(prompt)
        if prompt.endswith(" ") and self._vocabulary.encode(prompt + "the")[: len(ids)] != ids:
            # The space is part of the answer's first token.
            self._header = (self._header[0], self._header[1][:-1]) if self._header[1] else (" ", "")

    def _answer_ending(self, after: str, following: str) -> Ending:
        """From what follows an answer when it is the last turn, and when it is not."""
        tokens = list(self._vocabulary.control.finditer(after))
        declared = [
            token for token in tokens if token[0] in self._end_tokens and following.startswith(after[: token.end()])
        ]
        if chosen := next(iter(declared + tokens), None):
            return Ending(after, after[: chosen.end()], chosen[0])
        if added := max(filter(after.lstrip().startswith, self._vocabulary.added), key=len, default=None):
            return Ending(after, after[: after.index(added) + len(added)], added)
        return self._next_opening(after, following) or self.answer_ending._replace(written=after)

    def _next_opening(self, after: str, following: str) -> Ending | None:
        """A model whose turns have no closing token stops at the token that opens the next."""
        token = self._vocabulary.control.search(following)
        if token and token[0] in self._end_tokens and not following[: token.start()].strip():
            return Ending(after, following[: token.end()], token[0])
        return None

    def _probe_tools(self) -> None:
        self.lists_tools = "PROBE-TOOL" in self._try([QUESTION], _TOOLS, ready=True)
        tools = _TOOLS if self.lists_tools else None
        for self._arguments_as_text in (False, True):
            if self._settle_parts({"tool"}, _calling(1), tools):
                self.writes_calls = {True: True, False: self._shows(_calling(1))}
                self.call_ending = self._call_ending(tools)
                return
        self._arguments_as_text = False

    def _call_ending(self, tools: Tools) -> Ending:
        usual = self.answer_ending
        last, followed, double = (
            self._try(chat, tools).partition("PROBE-VALUE1")[2]
            for chat in (_calling(1)[:2], _calling(1), _calling(2)[:2])
        )
        if usual.token in usual.written and last.endswith(usual.written):
            return usual
        body = last.removesuffix(usual.written.removeprefix(usual.trained)).rstrip()
        token = next((match[0] for match in self._vocabulary.control.finditer(body) if match.end() == len(body)), None)
        # A token that closes each of several calls does not close the turn.
        if token and (token in self._end_tokens or double.count(token) <= 1):
            return Ending(last[len(body) - len(token) :], token, token)
        after = last[len(body) :]
        return self._next_opening(after, followed.removeprefix(body)) or usual._replace(written=after)


def shared_start(first: str, second: str) -> int:
    """How many characters two texts begin with alike, short of any tag in which they part."""
    shared = os.path.commonprefix([first, second])  # noqa: RUF071
    unfinished = _UNFINISHED_TAG.search(shared, max(0, len(shared) - 64)) if shared not in (first, second) else None
    return unfinished.start() if unfinished else len(shared)


def _calling(count: int, id_prefix: str | None = "probe000") -> list[dict[str, Any]]:
    """A question, a turn of calls and their results."""
    calls, results = [], []
    for number in range(1, count + 1):
        function = {"name": f"PROBE-CALL{number}", "arguments": {"x": f"PROBE-VALUE{number}"}}
        calls.append({"type": "function", "function": function})
        results.append({"role": "tool", "name": function["name"], "content": f"PROBE-RESULT{number}"})
        if id_prefix:
            calls[-1]["id"] = results[-1]["tool_call_id"] = f"{id_prefix}{number}"
    return [QUESTION, {"role": "assistant", "content": "", "tool_calls": calls}, *results]


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"]
    return call | {"function": function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}}
