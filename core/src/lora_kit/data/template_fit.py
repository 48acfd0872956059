"""Rewrites what a template has no place for, so that all of a conversation reaches the model."""

import itertools
import json
import re
from reprlib import repr as brief
from typing import Any

from lora_kit.data import reasoning
from lora_kit.data.attachments import live_marks
from lora_kit.data.probing import ProbedTemplate
from lora_kit.data.reading.standard import Conversation, Message, is_trained
from lora_kit.data.templates import Messages, ModelTemplate, Tools
from lora_kit.data.vocabulary import Vocabulary

_TYPED = (
    "{count} rows hold a typed control token, which stays ordinary text, first {example}. "
    "--parse-control-tokens takes it as the token."
)
_SYSTEM_MOVED = (
    "In {count} rows the chat template has no place for a system message, so its text goes at the top of a user "
    "turn, first {example}. --template plain keeps it apart."
)
_JOINED = (
    "In {count} rows one speaker has two turns running, which the chat template refuses, so they are joined, "
    "first {example}. --template plain keeps them apart."
)
_CALLS_AS_TEXT = (
    "In {count} rows the chat template cannot write the tool calls, so they are written in <tool_call> tags, "
    "first {example}. --tokenizer can give a template that does."
)
_RESULTS_SWAPPED = (
    "In {count} rows tool results come in another order than their calls, first {example}. Sort them, unless the "
    "template writes call ids."
)
_UNCLOSED = "In {count} rows an answer opens <think> and never closes it, first {example}. Close it in the data."
_OPTION_UNUSED = (
    "In {count} rows chat_template_kwargs sets an option that the template does not take, first {example}. "
    "--ignore-columns chat_template_kwargs leaves them out."
)
_CALL_ID = re.compile("[A-Za-z0-9]{9}")


def fit(conversation: Conversation, probed: ProbedTemplate, vocabulary: Vocabulary) -> tuple[list[Message], Tools]:
    """The messages and tools to give the template, with users' text escaped."""
    messages = [_escaped(message, vocabulary, conversation) for message in conversation.messages]
    tools = vocabulary.escape(conversation.tools)
    note_typed_controls(conversation, vocabulary, [messages, tools])
    if unused := set(conversation.template_options or ()) - probed.template.option_names:
        conversation.note(_OPTION_UNUSED, brief(min(unused)))
    messages = [
        _place_reasoning(each, probed, conversation) if each["role"] == "assistant" else each for each in messages
    ]
    if tools and not probed.lists_tools:
        messages, tools = list_tools_as_text(messages, tools), None
    if any(message["role"] == "tool" or "tool_calls" in message for message in messages):
        _note_swapped_results(conversation)
        messages = _place_calls(messages, bool(tools), probed, conversation)
    messages = _place_systems(messages, probed, conversation)
    return messages if probed.takes_repeats else _join_repeats(messages, conversation), tools


def note_typed_controls(conversation: Conversation, vocabulary: Vocabulary, escaped: Any) -> None:
    if token := vocabulary.first_typed(escaped):
        conversation.note(_TYPED, brief(token))


def message_text(message: Message) -> str:
    """A message's content, with its tool calls written out."""
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls") or ()]
    return "\n".join(filter(None, [message["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]))


def call_as_text(message: Message) -> Message:
    if message["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
    inline = reasoning.split_inline(message["content"])
    text = inline.block + message_text(message | {"content": inline.answer})
    return {key: value for key, value in message.items() if key != "tool_calls"} | {"content": text}


def list_tools_as_text(messages: Messages, tools: list[dict[str, Any]]) -> list[Message]:
    listing = "\n".join(["<tools>", *(json.dumps(tool, ensure_ascii=False) for tool in tools), "</tools>"])
    has_system = messages[0]["role"] == "system"
    system = messages[0]["content"] + "\n\n" if has_system else ""
    return [{"role": "system", "content": f"{system}You may call these tools:\n{listing}"}, *messages[has_system:]]


def _escaped(message: Message, vocabulary: Vocabulary, conversation: Conversation) -> Message:
    """The marks of attachments are not typed text, and nor are the tags around an answer's reasoning."""
    escaped, content = vocabulary.escape(message), message["content"]
    if attachments := vocabulary.attachments:
        for mark in set(live_marks(content, attachments, conversation.where, conversation.guest)):
            escaped["content"] = escaped["content"].replace(vocabulary.escape(mark), mark)
    if message["role"] == "assistant" and content.lstrip().startswith(reasoning.OPEN) and reasoning.CLOSE in content:
        for tag in (reasoning.OPEN, reasoning.CLOSE):
            escaped["content"] = escaped["content"].replace(vocabulary.escape(tag), tag, 1)
    return escaped


def _place_reasoning(message: Message, probed: ProbedTemplate, conversation: Conversation) -> Message:
    """In the template's own field, or else in the text. If it keeps neither, `turn_writer` puts the reasoning back."""
    inline, given = reasoning.split_inline(message["content"]), message.get("reasoning_content")
    if not inline.block and message["content"].lstrip().startswith(reasoning.OPEN):
        conversation.note(_UNCLOSED, brief(message["content"]))
    if not given and not inline.block:
        return message
    fate = probed.inline_reasoning
    if not given and (fate == "kept" or (fate == "cut" and not probed.has_reasoning_field)):
        return message
    thought = (
        given if given and inline.reasoning.strip() in given else "\n\n".join(filter(None, [given, inline.reasoning]))
    )
    rest = {key: value for key, value in message.items() if key != "reasoning_content"}
    if fate == "kept" and not probed.has_reasoning_field:
        return rest | {"content": reasoning.think_block(thought) + inline.answer}
    return rest | {"content": inline.answer, "reasoning_content": thought}


def _note_swapped_results(conversation: Conversation) -> None:
    """Most templates write no ids, so a model can pair results with calls only by their order."""
    waiting: list[str | None] = []
    for message in conversation.messages:
        if "tool_calls" in message:
            waiting = [call.get("id") for call in message["tool_calls"]]
        elif (key := message.get("tool_call_id")) and key in waiting:
            if key != waiting[0]:
                conversation.note(_RESULTS_SWAPPED, brief(key))
            waiting.remove(key)


def _place_calls(
    messages: Messages, has_tools: bool, probed: ProbedTemplate, conversation: Conversation
) -> list[Message]:
    is_parallel = any(len(message.get("tool_calls", ())) > 1 for message in messages)
    if probed.writes_calls[has_tools] and (not is_parallel or probed.writes_parallel_calls):
        return _link_results(messages, probed)
    if isinstance(probed.template, ModelTemplate):
        conversation.note(_CALLS_AS_TEXT)
    written: list[Message] = []
    for are_results, run in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        texts = [call_as_text(message) for message in run]
        written += [{"role": "user", "content": "\n".join(each["content"] for each in texts)}] if are_results else texts
    return written


def _link_results(messages: Messages, probed: ProbedTemplate) -> list[Message]:
    """Give each call an id that the template accepts, and each result the id and name of its call."""
    numbers = itertools.count(1)
    waiting: list[tuple[str | None, dict[str, Any]]] = []  # each unanswered call, after the id that it came with
    linked = []

    def with_id(call: dict[str, Any]) -> dict[str, Any]:
        is_fit = (
            (probed.takes_any_call_id or _CALL_ID.fullmatch(call["id"])) if "id" in call else not probed.wants_call_ids
        )
        return call if is_fit else call | {"id": f"call{next(numbers):05}"}

    for message in messages:
        if "tool_calls" in message:
            waiting = [(call.get("id"), with_id(call)) for call in message["tool_calls"]]
            message = message | {"tool_calls": [call for _, call in waiting]}
        elif message["role"] == "tool" and waiting:
            by_id = (each for each in waiting if each[0] and each[0] == message.get("tool_call_id"))
            by_name = (each for each in waiting if each[1]["function"]["name"] == message.get("name"))
            given, call = next(itertools.chain(by_id, by_name, waiting))
            waiting.remove((given, call))
            if "id" in call and (probed.wants_call_ids or call["id"] != given):
                message = message | {"tool_call_id": call["id"]}
            if probed.wants_result_names:
                message = {"name": call["function"]["name"]} | message
        linked.append(message)
    return linked


def _place_systems(messages: Messages, probed: ProbedTemplate, conversation: Conversation) -> list[Message]:
    placed: list[Message] = []
    held: list[str] = []
    has_results = any(message["role"] == "tool" for message in messages)
    takes_first = probed.keeps_system_after_results if has_results else probed.takes_system
    for index, message in enumerate(messages):
        if message["role"] == "system" and not (probed.takes_late_system if index else takes_first):
            conversation.note(_SYSTEM_MOVED, brief(message["content"]))
            held.append(message["content"])
            continue
        if held and message["role"] == "user":
            message = message | {"content": "\n\n".join([*held, message["content"]])}
        elif held:
            placed.append({"role": "user", "content": "\n\n".join(held)})
        placed.append(message)
        held = []
    return placed + [{"role": "user", "content": "\n\n".join(held)}] * bool(held)


def _join_repeats(messages: Messages, conversation: Conversation) -> list[Message]:
    joined: list[Message] = []
    for (role, _), run in itertools.groupby(messages, lambda message: (message["role"], is_trained(message))):
        turns = list(run)
        is_text = role != "tool" and not any("tool_calls" in each or "reasoning_content" in each for each in turns)
        if len(turns) > 1 and is_text:
            conversation.note(_JOINED, brief(turns[1]["content"]))
            turns = [turns[0] | {"content": "\n\n".join(each["content"] for each in turns)}]
        joined += turns
    return joined
