"""Turns conversations into the token sequences that a backbone trains on."""

import math
import zlib
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from lora_kit.data.attachments import FIRST_ID
from lora_kit.data.chat import ChatFormat
from lora_kit.data.reading.rows import RowError
from lora_kit.data.reading.standard import Conversation, has_content, is_trained
from lora_kit.data.template_fit import note_typed_controls
from lora_kit.settings import DataSettings


@dataclass(frozen=True, eq=False)
class Example:
    """For an encoder-decoder, the tokens before the answer are the encoder's input."""

    ids: NDArray[np.int64]  # [length]
    answer: NDArray[np.bool_]  # [length]: true at the supervised tokens

    def __len__(self) -> int:
        return len(self.ids)

    def cut(self, length: int) -> "Example":
        return Example(self.ids[:length], self.answer[:length])

    def extended(self, ids: list[int], supervised: bool) -> "Example":
        added = np.array(ids, dtype=np.int64)
        return Example(np.concatenate([self.ids, added]), np.concatenate([self.answer, np.full(len(ids), supervised)]))


EMPTY = Example(np.empty(0, dtype=np.int64), np.empty(0, dtype=np.bool_))


@dataclass(frozen=True)
class Encoder:
    chat: ChatFormat
    is_causal: bool  # so no answer can see the turns after it
    block_size: int | None  # if attention has blocks
    has_tail: bool  # of end tokens
    mask_id: int | None
    max_length: int
    settings: DataSettings
    blocks_from_answer: bool = False

    @property
    def enough(self) -> int:
        """The length from which an example is not tokenised to its end, since none of the rest could be kept."""
        return max(4096, 2 * self.max_length)

    def encode(self, conversation: Conversation) -> list[Example]:
        """Every assistant turn is supervised. Only a causal model, which cannot see ahead, takes several at once."""
        if conversation.text is not None:
            *others, last = self._pieces(conversation, self._text(conversation, conversation.text))
            return [self._checked(each, conversation.where) for each in others] + [
                self._finish(last, conversation.where)
            ]
        examples: list[Example] = []
        written, messages = "", conversation.messages
        turns_left = sum(
            each["role"] == "assistant" and has_content(each) and is_trained(each) for each in messages[1:]
        )
        is_cut = len(messages) > self.enough  # each takes a token at least
        for prompt, answer in self.chat.turns(replace(conversation, messages=messages[: self.enough])):
            continues = self.is_causal and bool(examples) and prompt.startswith(written)
            start, written = (examples.pop(), written) if continues else (EMPTY, "")
            start = self._continue(start, written, prompt[len(written) :], False)
            examples.append(self._answered(start, prompt, answer))
            written, turns_left = prompt + answer, turns_left - 1
            if self._ends_chat(start):
                is_cut = not continues
                break
        too_long = [self._too_long()] * turns_left if is_cut else []
        if not examples and not too_long:
            raise RowError(f"{conversation.where}: there is no answer after a prompt to train on. Add one.")
        return [self._finish(example, conversation.where) for example in examples] + too_long

    def last_answer(self, conversation: Conversation) -> Example:
        """One example, in which only the last assistant turn is supervised."""
        if len(conversation.messages) > self.enough:  # each takes a token at least
            return self._too_long()
        if not (turns := list(self.chat.turns(conversation, only_last=True))):
            raise RowError(f"{conversation.where}: there is no answer after a prompt to train on. Add one.")
        prompt, answer = turns[-1]
        start = self._continue(EMPTY, "", prompt, False)
        return self._finish(self._answered(start, prompt, answer), conversation.where)

    def _ends_chat(self, prompt: Example) -> bool:
        return len(prompt) >= self.enough  # and later prompts are longer still

    def _too_long(self) -> Example:
        """Stands for an example whose prompt is far over the limit, so that it is counted as it is dropped."""
        return EMPTY.extended([self.chat.end_id] * self.enough, False)

    def _answered(self, start: Example, prompt: str, answer: str) -> Example:
        chat, example = self.chat, self._continue(start, prompt, answer, True)
        if example.ids[-1] in chat.stop_ids or len(example) >= self.enough:
            return example
        # Some tokenizers know their end token only after a space. A model that never saw it would not stop.
        token = next(token for token in chat.stop_tokens if answer.endswith(token))
        return self._continue(start, prompt, answer.removesuffix(token), True).extended(
            [chat.vocabulary.ids[token]], True
        )

    def _continue(self, example: Example, written: str, text: str, supervised: bool) -> Example:
        """The example, which holds `written`, with `text` after it: in the tokens that the two have as one string."""
        chat, vocabulary = self.chat, self.chat.vocabulary
        if len(example) >= self.enough:
            return example
        context = "" if chat.has_encoder else vocabulary.open_end(written)
        before = vocabulary.encode(context) if context else []
        ids = vocabulary.encode_start(context + text, self.enough + len(before))
        same = next((at for at, (old, new) in enumerate(zip(before, ids, strict=False)) if old != new), len(before))
        if same < len(before) and chat.template != "auto":
            # No template's ids are there to match, so the prompt keeps the tokens that it has when generating.
            return example.extended(vocabulary.encode_start(text, self.enough), supervised)
        example = example.cut(len(example) - len(before) + same)
        if same < len(before):  # only a token that holds some of the new text is its own
            own = same + vocabulary.count_within(ids[same:], before[same:])
            example, same = example.extended(ids[same:own], False), own
        return example.extended(ids[same:], supervised)

    def _text(self, conversation: Conversation, text: str) -> Example:
        chat, vocabulary = self.chat, self.chat.vocabulary
        if chat.has_encoder:
            raise RowError(
                f"{conversation.where}: an encoder-decoder needs a prompt and an answer, not plain text. Split the row."
            )
        escaped = vocabulary.escape(text)
        note_typed_controls(conversation, vocabulary, escaped)
        # Where typed tokens are parsed, the text can bring its own start and end.
        body = escaped.removeprefix(chat.opening)
        ids = (
            vocabulary.encode(body) if self.settings.overlong == "split" else vocabulary.encode_start(body, self.enough)
        )
        ending = [] if escaped.rstrip().endswith(chat.tokenizer.eos_token) else [chat.end_id]
        return EMPTY.extended(vocabulary.encode(chat.opening), False).extended(ids + ending, True)

    def _pieces(self, conversation: Conversation, text: Example) -> list[Example]:
        """Each begins as a text does. They are of even lengths, so that the last is no stub of end tokens."""
        opening = text.cut(int(text.answer.argmax()))
        room = self.max_length - len(opening)
        if self.settings.overlong != "split" or len(text) <= self.max_length or room < 2:
            return [text]
        conversation.note(f"Split {{count}} texts over {self.max_length:,} tokens into pieces, first {{example}}.")
        body = text.ids[len(opening) :]
        return [opening.extended(part.tolist(), True) for part in np.array_split(body, math.ceil(len(body) / room))]

    def _checked(self, example: Example, where: str) -> Example:
        if self.is_causal:
            example.answer[0] = False  # nothing precedes it
        if (example.ids[example.answer] >= FIRST_ID).any():
            raise RowError(f"{where}: an answer or a plain text has an attachment. Move it into a prompt.")
        if self.mask_id is not None and self.mask_id in example.ids:
            raise RowError(f"{where}: the text tokenises to the mask token. Choose a --mask-token that no text uses.")
        return example

    def _finish(self, example: Example, where: str) -> Example:
        tail = min(self._tail(example), max(0, self.max_length - len(example))) if self.has_tail else 0
        return self._checked(example, where).extended([self.chat.end_id] * tail, True)

    def _tail(self, example: Example) -> int:
        """How many end tokens follow the answer, to teach the model what fills the rest of a canvas."""
        if self.block_size:
            origin = int(example.answer.argmax()) * self.blocks_from_answer
            return (origin - len(example)) % self.block_size
        # It varies, or the canvas's length would give the answer's away; by content, so that neighbours change nothing.
        most = self.settings.end_tail
        return 1 + zlib.crc32(example.ids.astype("<i8").tobytes()) % most if most else 0
