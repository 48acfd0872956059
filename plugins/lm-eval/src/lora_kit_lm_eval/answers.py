"""Generates the text that a task scores: what follows any reasoning, up to the first stop string."""

import functools
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from lm_eval.models.utils import postprocess_generated_text

import lora_kit
from lora_kit import Answer, Model
from lora_kit.commands import DecodeSettings

_THINK = "<think>"
_GAP = re.compile(r"\A(\s*\n)?( (?! ))?")  # between reasoning and answer. Code keeps its indentation


class Prompt(NamedTuple):
    ids: list[int]
    stream: int


class Response(NamedTuple):
    text: str
    reasoning: str | None
    """None without a block of reasoning, and empty for an empty one."""
    passes: int
    is_cut_off: bool


class Responder:
    def __init__(self, model: Model) -> None:
        self._model = model

    def respond(self, prompts: Mapping[int, Prompt], settings: DecodeSettings) -> Iterator[tuple[int, Response]]:
        """Each prompt's key and response, in any order.

        The engine ends an answer at any stop string. Where that may lie in reasoning, the answer is generated again
        without them, from the same random numbers.
        """

        def generate(keys: list[int], settings: DecodeSettings) -> Iterator[tuple[int, Answer]]:
            numbered = ((prompts[key].stream, prompts[key].ids) for key in keys)
            return zip(keys, lora_kit.answer_all(self._model, numbered, settings), strict=True)

        doubtful: dict[int, Response] = {}
        for key, answer in generate(list(prompts), settings):
            response = self._read(prompts[key], answer, settings)
            if answer.finish_reason == "stop" and self._may_be_unfinished(prompts[key], answer, settings):
                doubtful[key] = response
            else:
                yield key, response
        if doubtful:
            for key, answer in generate(list(doubtful), settings.replace(stop=())):
                response, first = self._read(prompts[key], answer, settings), doubtful[key]
                yield key, first if response.reasoning is None and first.reasoning is None else response

    def _may_be_unfinished(self, prompt: Prompt, answer: Answer, settings: DecodeSettings) -> bool:
        reasoning, content = self._split(prompt, answer)
        if reasoning is None:
            start = content.strip()  # which may be part of an opening tag
            return _THINK.startswith(start) or start.startswith(self._special_tokens)
        return not any(stop in content for stop in settings.stop)

    def _read(self, prompt: Prompt, answer: Answer, settings: DecodeSettings) -> Response:
        reasoning, content = self._split(prompt, answer)
        has_stop = any(stop in content for stop in settings.stop)
        if reasoning is None:
            # As lm-eval decodes. `answer.text` can lack its first space, which code and many tasks' patterns need.
            text = self._decode(answer, skip_special_tokens=True)
        else:
            text = postprocess_generated_text(content, settings.stop, None)
            for token in self._special_tokens:
                text = text.replace(token, "")
        text = postprocess_generated_text(text, settings.stop, None)
        return Response(text, reasoning, answer.passes, answer.finish_reason == "length" and not has_stop)

    def _split(self, prompt: Prompt, answer: Answer) -> tuple[str | None, str]:
        """The reasoning and the content, with their special tokens, since the tags can be such."""
        text = self._decode(answer, clean_up_tokenization_spaces=False)
        message = self._model.chat.read_answer(text, prompt.ids)
        if message["content"].strip() != text.strip():
            return message.get("reasoning_content", ""), _GAP.sub("", message["content"])
        return None, text

    def _decode(self, answer: Answer, **options: bool) -> str:
        ids = [token for token in answer.ids if token not in self._model.stop_ids]
        return str(self._model.tokenizer.decode(ids, **options))

    @functools.cached_property
    def _special_tokens(self) -> tuple[str, ...]:
        return tuple(token.content for token in self._model.tokenizer.added_tokens_decoder.values() if token.special)
