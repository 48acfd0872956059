"""Whether an answer is right: a part of it is compared with the same part of the row's."""

import re
import reprlib
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from lora_kit.builtin.prompts import Prompts
from lora_kit.builtin.scores.call_formats import CallFormat, find_call_format
from lora_kit.builtin.scores.mathematics import are_equivalent, final_expression
from lora_kit.builtin.scores.notation import marked_part
from lora_kit.builtin.scores.numbers import final_number
from lora_kit.builtin.scores.structure import as_structure
from lora_kit.commands import DecodeSettings, LoraKitError, RowError, import_extra, log
from lora_kit.model import Model, Prompt

OPEN, CLOSE = "<think>", "</think>"
_MOST_TOKENS = 1 << 17  # that are counted, for a model that states no limit


class Completion(Protocol):
    """What a model wrote, such as an `Answer` or a `Generation`."""

    @property
    def text(self) -> str: ...
    @property
    def ids(self) -> list[int]: ...


def extractor(pattern: str) -> Callable[[str], object]:
    """A function from an answer to the part that is compared, or to None if it has no such part."""
    if pattern == "number":
        return final_number
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise LoraKitError(
            f"--extract is not a regular expression: {error}. Fix it, or use --extract number."
        ) from None

    def extract(text: str) -> object:
        # Many patterns also match nothing at a text's end, and every answer would agree on that.
        found = [part for match in compiled.finditer(text) if (part := (match[min(1, compiled.groups)] or "").strip())]
        return found[-1] if found else None

    return extract


class Matcher:
    """Compares what follows an answer's reasoning with a row's `references`: the whole, or what `extract` finds.

    JSON and tool calls are compared by value.
    """

    def __init__(self, extract: str | None = None) -> None:
        self._extract: Callable[[str], object] = (lambda text: text or None) if extract is None else extractor(extract)
        self._reads_reasoning, self._is_pattern = "think>" in (extract or ""), extract not in (None, "number")
        self._formats: dict[str, CallFormat | None] = {}  # by the chat format's fingerprint
        self._problem = {
            None: "is empty. Fill it in",
            "number": "does not end in one plain number. Write one, or use --reward math",
        }.get(extract, "has nothing that --extract finds. Fix the row or the pattern")

    def read(self, model: Model, prompt: Prompt, answer: Completion) -> Any:
        """The part of a model's answer that is compared, or None if it has none."""
        return self._by_value(model, prompt, self._part(model, answer.text, prompt.ids, answer.ids))

    def references(self, model: Model, prompt: Prompt) -> list[Any]:
        """The same part of each answer that the row accepts. Raises a `RowError` if one has none."""
        if not prompt.references:
            advice = "Add one, as text, a number or a list of those, or give --columns completion=YOUR_COLUMN"
            if "chosen" in prompt.columns:
                advice = "It is a preference pair: give --columns completion=chosen"
            raise RowError(f"{prompt.where} ends in no answer to compare with. {advice}.")
        # A pattern may be for the chat's last turn, such as one that reads ####, and not for a bare result beside it.
        for texts in (prompt.references, [prompt.reference] * bool(self._is_pattern and prompt.reference)):
            parts = [self._reference_part(model, text or "") for text in texts]
            if parts and None not in parts:
                return [self._by_value(model, prompt, part) for part in parts]
        unread = next(text for text in prompt.references if self._reference_part(model, text) is None)
        raise RowError(f"{prompt.where}: the answer {reprlib.repr(unread)} {self._problem}.")

    def is_right(self, model: Model, prompt: Prompt, answer: Completion) -> bool:
        found = self.read(model, prompt, answer)
        return any(self.agree(wanted, found) for wanted in self.references(model, prompt))

    def agree(self, reference: Any, part: Any) -> bool:
        """Whether two parts say the same. None agrees with nothing."""
        return part is not None and reference == part

    def _by_value(self, model: Model, prompt: Prompt, part: Any) -> Any:
        if not isinstance(part, str):
            return part
        if prompt.tools and model.chat.fingerprint not in self._formats:
            self._formats[model.chat.fingerprint] = find_call_format(model)
        return as_structure(part, self._formats[model.chat.fingerprint] if prompt.tools else None, prompt.tools or ())

    def _part(self, model: Model, text: str, prompt_ids: Sequence[int] = (), ids: Sequence[int] = ()) -> Any:
        if not self._reads_reasoning:
            return self._extract(model.chat.final_answer(text, prompt_ids, ids))
        has_lost_block = CLOSE not in text and CLOSE in model.chat.vocabulary.decode(ids)
        return self._extract((OPEN + CLOSE) * has_lost_block + text)

    def _reference_part(self, model: Model, text: str) -> Any:
        return self._part(model, text)


class MathMatcher(Matcher):
    def __init__(self) -> None:
        import_extra("math_verify", "--reward math", "math-verify")
        super().__init__()
        self._extract = final_expression
        self._problem = r"has no one mathematical result. Put it in \boxed{}, or use --reward exact"

    def agree(self, reference: Any, part: Any) -> bool:
        return part is not None and reference is not None and are_equivalent(reference, part)

    def _by_value(self, model: Model, prompt: Prompt, part: Any) -> Any:
        return part  # [1, 2] is an interval here

    def _reference_part(self, model: Model, text: str) -> Any:
        return final_expression(model.chat.final_answer(text), must_be_clear=True)


class ResultMatcher(Matcher):
    """For a vote on answers that only a function can score: what they mark, or their last number, or else the whole."""

    def __init__(self) -> None:
        super().__init__()
        self._extract = _likely_result


def _likely_result(text: str) -> object:
    number, marked = final_number(text), marked_part(text)
    return number if number is not None else (marked.text.strip() if marked else text) or None


def warn_of_long_references(model: Model, prompts: Prompts, settings: DecodeSettings) -> None:
    """Of the answers that a model would be trained on, and so would write."""
    limit = model.max_length or _MOST_TOKENS
    texts = ((prompt.reasoning or "") + prompt.reference for prompt in prompts if prompt.reference)
    lengths = [len(model.chat.vocabulary.encode_text(text[: 16 * limit])) for text in texts]
    if too_long := sum(length > settings.max_new_tokens for length in lengths):
        advice = f"--max-new-tokens {max(lengths) + 2} fits them all."
        log.warning(
            f"{too_long:,} of {len(lengths):,} reference answers are longer than the {settings.max_new_tokens:,} "
            "tokens that the model may write, so the score may be too low. "
            + (advice if max(lengths) < limit else "Some are longer than the model takes: leave those rows out.")
        )
