"""Finds each answer in what a template writes, and checks that nothing was lost on the way.

An answer is what the template adds to the prompt for that turn, up to the token that ends a turn.
"""

import json
from collections.abc import Iterator
from reprlib import repr as brief

from lora_kit.data import reasoning
from lora_kit.data.attachments import MARK
from lora_kit.data.probing import ANSWER, ProbedTemplate, shared_start
from lora_kit.data.reading.rows import RowError
from lora_kit.data.reading.standard import Conversation, Message, has_content, is_trained
from lora_kit.data.template_fit import fit
from lora_kit.data.templates import Messages, PlainTemplate, Tools, template_error
from lora_kit.data.vocabulary import Vocabulary

_MARK = "PROBE-MARK"
_CUT = "In {count} rows the chat template leaves out or changes text, first {example}. --template plain keeps it."
_NAME_UNUSED = (
    "In {count} rows a speaker has a name that the template does not write, first {example}. "
    "Move it into the message's content, or hide this with --ignore-columns name."
)
_UNTRAINED = (
    "In {count} rows an assistant turn is empty or has nothing before it, so it is not trained on, first {example}. "
    "Fix the rows to train on it."
)
_OTHER_OPENING = (
    "In {count} rows the chat template writes a finished answer without what it adds when generating, first "
    "{example}. They are trained as finished answers. --template-options can change that, as enable_thinking does."
)


class TurnWriter:
    def __init__(self, probed: ProbedTemplate, vocabulary: Vocabulary) -> None:
        self._probed, self._vocabulary = probed, vocabulary
        self.turn_end = probed.answer_ending.token
        self.end_tokens = [self.turn_end, probed.call_ending.token]

    def render(self, messages: Messages, tools: Tools, where: str, ready: bool) -> str:
        return self._probed.write(messages, tools, where, ready)

    def prompt(self, conversation: Conversation) -> str:
        chat = _Chat(conversation, self._probed, self._vocabulary)
        text = chat.write(chat.messages, ready=True)
        chat.note_losses(chat.messages, text)
        return text

    def turns(self, conversation: Conversation, only_last: bool) -> Iterator[tuple[str, str]]:
        chat = _Chat(conversation, self._probed, self._vocabulary)
        checked = 0
        for index, message in enumerate(chat.messages):
            if message["role"] != "assistant" or not (
                index == len(chat.messages) - 1 if only_last else is_trained(message)
            ):
                continue
            if not index or not has_content(message):
                conversation.note(_UNTRAINED, brief(message["content"]))
                continue
            prompt, answer = chat.turn(index)
            chat.note_losses(chat.messages[checked:index], prompt)
            chat.note_losses([message], answer, prompt)
            checked = index + 1
            yield prompt, answer


class _Chat:
    """One conversation, fitted to the template."""

    def __init__(self, conversation: Conversation, probed: ProbedTemplate, vocabulary: Vocabulary) -> None:
        self._conversation, self._probed, self._vocabulary = conversation, probed, vocabulary
        self.messages, self._tools = fit(conversation, probed, vocabulary)
        self._options = vocabulary.escape(conversation.template_options)

    def write(self, messages: Messages, ready: bool) -> str:
        return self._probed.write(messages, self._tools, self._conversation.where, ready, self._options)

    def turn(self, index: int) -> tuple[str, str]:
        """The text before an assistant turn, and its own text with its end token."""
        history, message = self.messages[:index], self.messages[index]
        ready = self.write(history, ready=True)
        if isinstance(template := self._probed.template, PlainTemplate):
            end = self._probed.answer_ending.token  # which the text can hold only if typed tokens are parsed
            return ready, template.answer(message["content"].removesuffix(end)) + end
        prompt, answer, unused = self._split(history, message, ready)
        inline = reasoning.split_inline(message["content"])
        thought = message.get("reasoning_content") or inline.reasoning
        if _is_reasoning_broken(thought, message["content"], prompt, answer, ready):
            bare = {key: value for key, value in message.items() if key != "reasoning_content"}
            prompt, answer, _ = self._split(history, bare | {"content": inline.answer}, ready)
            prompt, answer = reasoning.insert_block(
                inline.block or reasoning.think_block(thought), prompt, answer, ready
            )
            unused = ready.removeprefix(prompt) if ready.startswith(prompt) else ""
        if unused.strip():
            self._conversation.note(_OTHER_OPENING, brief(unused))
        return prompt, self._ended(answer, message)

    def note_losses(self, messages: Messages, text: str, header: str = "") -> None:
        if len(messages) * len(text) > 1 << 30:  # too slow to search, and too long for any model
            return
        if lost := next((piece for each in messages for piece in _pieces(each) if not _holds(text, piece)), None):
            self._conversation.note(_CUT, brief(self._vocabulary.unescape(lost)))
        names = (each["name"] for each in messages if "name" in each and each["role"] != "tool")
        if lost := next((name for name in names if name not in text and name not in header), None):
            self._conversation.note(_NAME_UNUSED, brief(self._vocabulary.unescape(lost)))

    def _split(self, history: Messages, message: Message, ready: str) -> tuple[str, str, str]:
        """The finished chat, cut where the answer begins; and what of the generation prompt `ready` it lacks."""
        whole = self.write([*history, message], ready=False)
        if whole.startswith(ready):
            return ready, whole[len(ready) :], ""
        # The two differ in their history or in how the turn opens. A mark after the last message lines them up.
        marked = [*history[:-1], history[-1] | {"content": history[-1]["content"] + _MARK}]
        opening, finished, stand_in = (
            self.write(marked + last, ready=not last).rpartition(_MARK)[2] for last in ([], [message], [ANSWER])
        )
        start = min(shared_start(opening, finished), shared_start(opening, stand_in))
        answer, unused = finished[start:], opening[start:]
        asked = [piece for each in history if each["role"] != "assistant" for piece in _pieces(each)]
        if not whole.endswith(answer) or not ready.endswith(unused):
            raise self._unclear()
        if any(piece in stand_in[start:].partition(ANSWER["content"])[0] for piece in asked if len(piece) > 16):
            raise self._unclear()
        prompt, asking = whole.removesuffix(answer), ready.removesuffix(unused)
        if prompt != asking and any(prompt.count(piece) < asking.count(piece) for piece in asked):
            prompt = asking  # the template writes some text, such as the system's, only when it asks
        return prompt, answer, unused

    def _ended(self, answer: str, message: Message) -> str:
        probed = self._probed
        endings = [probed.call_ending] * ("tool_calls" in message) + [probed.answer_ending]
        for ending in endings:
            if answer.endswith(ending.written):
                return answer.removesuffix(ending.written) + ending.trained
        for ending in endings:  # what follows the end token depends on the chat
            before, found, _ = answer.rpartition(ending.token)
            if found:
                return before + found
        if probed.answer_ending.token in probed.answer_ending.written:
            raise self._unclear()
        return answer + endings[0].trained

    def _unclear(self) -> RowError:
        return template_error(self._conversation.where, "does not show where an answer begins and ends")


def _is_reasoning_broken(thought: str, content: str, prompt: str, answer: str, ready: str) -> bool:
    """Whether the template lost a turn's reasoning, or left its block unclosed, unopened or doubled."""
    opened = reasoning.is_open(prompt)
    if not thought.strip():
        return opened and reasoning.CLOSE not in answer
    openings = opened + answer.count(reasoning.OPEN) - thought.count(reasoning.OPEN)
    is_doubled = openings > 1 + reasoning.split_inline(content).answer.count(reasoning.OPEN)
    is_lost = answer.count(thought.strip()) <= reasoning.split_inline(content).answer.count(thought.strip())
    return is_lost or is_doubled or (reasoning.is_open(ready) and not openings)


def _pieces(message: Message) -> list[str]:
    """The texts in a message that must reach the model. Templates may trim them, but for indentation."""
    texts = MARK.split(message["content"])[::3]
    if message["role"] == "assistant":
        inline = reasoning.split_inline(message["content"])
        names = [call["function"]["name"] for call in message.get("tool_calls", ())]
        texts = [message.get("reasoning_content", "").strip(), inline.reasoning.strip(), inline.answer, *names]
    return [text.rstrip() if text.startswith(("  ", "\t")) else text.strip() for text in texts if text.strip()]


def _holds(text: str, piece: str) -> bool:
    return piece in text or json.dumps(piece, ensure_ascii=False)[1:-1] in text
