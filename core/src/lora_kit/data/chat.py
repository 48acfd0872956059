"""Renders conversations with a model's template, and finds the answers in the result."""

from __future__ import annotations

import datetime
import functools
import json
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from lora_kit.common import LoraKitError, digest
from lora_kit.data.reading import Conversation, RowError
from lora_kit.data.vocabulary import Vocabulary
from lora_kit.plugin import Backbone
from lora_kit.settings import SourceSettings
from lora_kit.sources import Source

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Messages = Sequence[dict[str, Any]]
Tools = list[dict[str, Any]] | None
_TODAY = datetime.datetime(2025, 1, 1)
_QUESTION = {"role": "user", "content": "PROBE-QUESTION"}
_ANSWER = {"role": "assistant", "content": "PROBE-ANSWER"}


class ChatFormat:
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        backbone: Backbone,
        source: Source,
        settings: SourceSettings,
        mask_token: str | None,
    ) -> None:
        self.tokenizer = tokenizer
        self.vocabulary = Vocabulary(tokenizer, [*backbone.end_tokens, *filter(None, [mask_token])])
        self.template = "plain" if settings.template == "auto" and not tokenizer.chat_template else settings.template
        self.has_encoder = backbone.pattern == "encoder-decoder"
        self.end_id: int = tokenizer.eos_token_id
        self._end_tokens = backbone.end_tokens

    @functools.cached_property
    def fingerprint(self) -> str:
        tokenizer = self.tokenizer
        facts = (
            self.template,
            self.has_encoder,
            tokenizer.chat_template,
            tokenizer.special_tokens_map,
            sorted(self.vocabulary.control_ids),
        )
        return digest([tokenizer.backend_tokenizer.to_str(), *facts])

    @functools.cached_property
    def stop_ids(self) -> frozenset[int]:
        """The tokens that end an answer."""
        known = [self.vocabulary.ids[token] for token in self._end_tokens if token in self.vocabulary.ids]
        return frozenset([self.end_id, self.turn_end_id, *known])

    @property
    def turn_end_id(self) -> int:
        return self.vocabulary.encode(self._turn_end)[-1]

    @functools.cached_property
    def opening(self) -> str:
        """What the tokenizer puts before any text, such as a start token."""
        marked, bare = self.tokenizer.encode("a"), self.tokenizer.encode("a", add_special_tokens=False)
        return "".join(self.tokenizer.convert_ids_to_tokens(marked[: marked.index(bare[0])]))

    def prompt_ids(self, conversation: Conversation) -> list[int]:
        """The whole conversation, ready for the next answer."""
        return self.vocabulary.encode(self.render(*self._prepared(conversation), conversation.where, ready=True))

    def turns(self, conversation: Conversation) -> Iterator[tuple[str, str]]:
        """For each assistant turn, the text before it and its own text with its end token. Both are escaped."""
        messages, tools = self._prepared(conversation)
        for index, message in enumerate(messages):
            if index and message["role"] == "assistant" and (message["content"].strip() or message.get("tool_calls")):
                prompt = self.render(messages[:index], tools, conversation.where, ready=True)
                yield prompt, self._answer(prompt, messages[: index + 1], tools, conversation.where) + self._turn_end

    def answer_text(self, ids: Sequence[int]) -> str:
        """What generated tokens say, up to the first end token."""
        end = next((index for index, token in enumerate(ids) if token in self.stop_ids), len(ids))
        text = self.vocabulary.decode(ids[:end])
        return text.removeprefix(" ") if self.template == "plain" else text

    def render(self, messages: Messages, tools: Tools, where: str, ready: bool) -> str:
        """`ready` ends the text with the opening of an assistant turn."""
        if self.template != "auto":
            return self._render_plainly(messages, ready)
        try:
            template = _with_fixed_date(self.tokenizer.get_chat_template(tools=tools))
            return self.tokenizer.apply_chat_template(
                messages, tools=tools, chat_template=template, add_generation_prompt=ready, tokenize=False
            )
        except Exception as error:  # templates are programs, and raise what they like
            raise RowError(
                f"{where}: the model's chat template refuses this conversation ({error}). "
                "Fix the row, or use --template plain."
            ) from error

    def _render_plainly(self, messages: Messages, ready: bool) -> str:
        end = self.tokenizer.eos_token
        labelled = self.template == "plain" and not (self.has_encoder and len(messages) == 1)
        lines = [
            (f"{message['role'].title()}: " if labelled else "")
            + message["content"]
            + (end if message["role"] == "assistant" and not self.has_encoder else "")
            for message in messages
        ]
        text = self.opening + "\n".join(lines + ["Assistant:"] * (ready and labelled))
        return text + end if self.has_encoder else text

    def _answer(self, prompt: str, messages: Messages, tools: Tools, where: str) -> str:
        content = messages[-1]["content"]
        if self.template != "auto":
            return f" {content}" if self.template == "plain" and not self.has_encoder else content
        whole = self.render(messages, tools, where, ready=False)
        if whole.startswith(prompt) and whole.endswith(self._after_answer):
            return whole[len(prompt) : len(whole) - len(self._after_answer)]
        # Some templates open a new answer differently from a past one. Generation continues the prompt.
        if messages[-1].get("tool_calls"):
            raise RowError(f"{where}: the chat template hides where this tool call begins. Use --template plain.")
        return content

    @functools.cached_property
    def _after_answer(self) -> str:
        """All that the template writes after a last answer. Some always open another turn there."""
        if self.template != "auto":
            return ""
        _, found, after = self.render([_QUESTION, _ANSWER], None, "A test chat", ready=False).rpartition("PROBE-ANSWER")
        if not found:
            raise LoraKitError("The model's chat template leaves out the assistant's text. Use --template plain.")
        return after

    @functools.cached_property
    def _turn_end(self) -> str:
        control = self.vocabulary.first_control(self._after_answer)
        if control is None or self._after_answer[: control.start()].strip():
            return self.tokenizer.eos_token
        return self._after_answer[: control.end()]

    def _prepared(self, conversation: Conversation) -> tuple[Messages, Tools]:
        messages, tools = conversation.messages, conversation.tools
        uses_tools = tools or any(message["role"] == "tool" or message.get("tool_calls") for message in messages)
        if uses_tools and not self._knows_tools:
            messages, tools = _tools_as_text(messages, tools), None
        return self.vocabulary.escape(messages), self.vocabulary.escape(tools)

    @functools.cached_property
    def _knows_tools(self) -> bool:
        """A template that does not would drop them without a word."""
        call = {"id": "123456789", "type": "function", "function": {"name": "PROBE-CALL", "arguments": {}}}
        result = {"role": "tool", "content": "PROBE-RESULT", "tool_call_id": call["id"]}
        tool = {"type": "function", "function": {"name": "PROBE-TOOL", "description": "", "parameters": {}}}
        try:
            text = self.render([_QUESTION, {**_ANSWER, "content": "", "tool_calls": [call]}, result], [tool], "", True)
        except RowError:
            return False
        return all(f"PROBE-{part}" in text for part in ("CALL", "RESULT", "TOOL"))


@functools.cache
def _with_fixed_date(template: str) -> str:
    """Examples must not change overnight."""
    return re.sub(r"strftime_now\(\s*(['\"])(.*?)\1\s*\)", lambda call: repr(_TODAY.strftime(call[2])), template)


def message_text(message: dict[str, Any]) -> str:
    """A message's content, with its tool calls written out."""
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls") or ()]
    return "\n".join(filter(None, [message["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]))


def _tools_as_text(messages: Messages, tools: Tools) -> list[dict[str, Any]]:
    written = [
        {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
        if message["role"] == "tool"
        else {"role": message["role"], "content": message_text(message)}
        for message in messages
    ]
    if tools:
        listing = "\n".join(["<tools>", *(json.dumps(tool, ensure_ascii=False) for tool in tools), "</tools>"])
        system = written.pop(0)["content"] + "\n\n" if written[0]["role"] == "system" else ""
        written.insert(0, {"role": "system", "content": f"{system}You may call these tools:\n{listing}"})
    return written
