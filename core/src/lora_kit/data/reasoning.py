"""Reasoning that is written inside an answer's text, in <think> tags or a template's own."""

import re
from collections.abc import Sequence
from typing import NamedTuple

OPEN, CLOSE = "<think>", "</think>"
_EMPTY_AT_END = re.compile(rf"{OPEN}\s*({CLOSE}\s*)?\Z")
_EMPTY_AT_START = re.compile(rf"\s*{OPEN}\s*({CLOSE}\s*)?")
_BLOCK = re.compile(rf"(?s){OPEN}((?:(?!{OPEN}).)*?){CLOSE}")

Tags = tuple[str, str]  # what opens reasoning, and what closes it


class Frame(NamedTuple):
    """What a template writes around an answer's own words."""

    prompt: str
    start: str
    closing: str  # of the reasoning
    end: str


class Inline(NamedTuple):
    block: str
    """As it was written, with its tags and the space that follows. Empty if there is none."""
    reasoning: str
    answer: str


def split_inline(content: str) -> Inline:
    """The opening tag may be missing, as it is from a model whose prompt supplied it."""
    before, closed, after = content.partition(CLOSE)
    reasoning = before.lstrip().removeprefix(OPEN)
    if not closed or OPEN in reasoning:
        return Inline("", "", content)
    answer = after.lstrip("\n")
    return Inline(content[: len(content) - len(answer)], reasoning.strip("\n"), answer)


def split_answer(text: str, tags: Sequence[Tags], is_open: bool = False) -> tuple[str, str]:
    """A model's reasoning and what follows it. An answer that was cut off while reasoning has nothing after it.

    `is_open` says that the prompt opened the block.
    """
    thought, answer = _split_first(text, tags, is_open)
    thoughts = [thought, *(block.strip("\n") for block in _BLOCK.findall(answer))]
    return "\n".join(filter(None, thoughts)), _BLOCK.sub("", answer)


def _split_first(text: str, tags: Sequence[Tags], is_open: bool) -> tuple[str, str]:
    if (inline := split_inline(text)).block:
        return inline.reasoning, inline.answer
    for opening, closing in tags:
        thought, closed, answer = text.partition(closing)
        if (closed and closing != CLOSE) or (opening and text.lstrip().startswith(opening)):
            return thought.lstrip().removeprefix(opening).strip("\n"), answer.lstrip("\n")
    return (text.strip("\n"), "") if is_open and CLOSE not in text else ("", text)


def without_empty_reasoning(text: str, tags: Sequence[Tags], is_open: bool, is_whole: bool) -> str:
    """Of a text that is still growing, the start of what may become an empty block is held back too."""
    space = "" if is_open else text[: len(text) - len(text.lstrip())]
    for opening, closing in tags:
        opening = "" if is_open else opening
        rest = text.lstrip()
        if not (is_whole or is_open) and opening.startswith(rest):
            return space
        if rest.startswith(opening):
            rest = rest.removeprefix(opening).lstrip()
            if rest.startswith(closing):
                return space + rest.removeprefix(closing).lstrip("\n")
            if not is_whole and closing.startswith(rest):
                return space
    return text


def think_block(reasoning: str) -> str:
    return f"{OPEN}\n{reasoning}\n{CLOSE}\n\n"


def is_open(prompt: str) -> bool:
    return prompt[-64:].rstrip().endswith(OPEN)


def without_empty_block(prompt: str) -> str:
    found = _EMPTY_AT_END.search(prompt, max(0, len(prompt) - 64))
    return prompt[: found.start()] if found else prompt


def insert_block(block: str, prompt: str, answer: str, generation_prompt: str) -> tuple[str, str]:
    """Put a block into a turn that was written without one, in place of any empty block of the template's."""
    header = without_empty_block(prompt)
    answer = prompt[len(header) :] + answer
    space = answer[: len(answer) - len(answer.lstrip())]
    answer = answer[empty.end() :] if (empty := _EMPTY_AT_START.match(answer)) else answer[len(space) :]
    inside = block.lstrip().removeprefix(OPEN)
    if is_open(generation_prompt):
        return generation_prompt, (inside if generation_prompt.endswith(OPEN) else inside.lstrip("\n")) + answer
    return header, space + OPEN + inside + answer
