"""Turns conversations into the token sequences that a backbone trains on."""

import zlib
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lora_kit.data.chat import ChatFormat
from lora_kit.data.reading import Conversation, RowError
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
    block_size: int | None  # of block-causal attention
    is_diffusion: bool
    mask_id: int | None
    max_length: int
    settings: DataSettings

    def encode(self, conversation: Conversation) -> list[Example]:
        """Every assistant turn is supervised. Only a causal model, which cannot see ahead, takes several at once."""
        if conversation.text is not None:
            return [self._finish(self._text(conversation.text, conversation.where), conversation.where)]
        encode = self.chat.vocabulary.encode
        examples: list[Example] = []
        written = ""
        for prompt, answer in self.chat.turns(conversation):
            if self.is_causal and examples and prompt.startswith(written):
                start = examples.pop().extended(encode(prompt[len(written) :]), False)
            else:
                start = EMPTY.extended(encode(prompt), False)
            # Apart, as when generating: the prompt's last token must not merge with the answer's first.
            examples.append(start.extended(encode(answer), True))
            written = prompt + answer
        if not examples:
            raise RowError(f"{conversation.where}: there is no answer after a prompt to train on. Add one.")
        return [self._finish(example, conversation.where) for example in examples]

    def last_answer(self, conversation: Conversation) -> Example:
        """One example, in which only the last assistant turn is supervised."""
        if not (turns := list(self.chat.turns(conversation))):
            raise RowError(f"{conversation.where}: there is no answer after a prompt to train on. Add one.")
        prompt, answer = map(self.chat.vocabulary.encode, turns[-1])
        return self._finish(EMPTY.extended(prompt, False).extended(answer, True), conversation.where)

    def _text(self, text: str, where: str) -> Example:
        if self.chat.has_encoder:
            raise RowError(f"{where}: an encoder-decoder needs a prompt and an answer, not plain text. Split the row.")
        opening = EMPTY.extended(self.chat.vocabulary.encode(self.chat.opening), False)
        return opening.extended([*self.chat.vocabulary.encode_text(text), self.chat.end_id], True)

    def _finish(self, example: Example, where: str) -> Example:
        if self.is_causal:
            example.answer[0] = False  # nothing precedes it
        if not self.is_diffusion:
            return example
        if self.mask_id is not None and self.mask_id in example.ids:
            raise RowError(f"{where}: the text tokenises to the mask token. Choose a --mask-token that no text uses.")
        return example.extended(
            [self.chat.end_id] * min(self._tail(example), max(0, self.max_length - len(example))), True
        )

    def _tail(self, example: Example) -> int:
        """How many end tokens follow the answer, to teach the model what fills the rest of a canvas."""
        if self.block_size:
            return -len(example) % self.block_size
        # It varies, or the canvas's length would give the answer's away; by content, so that neighbours change nothing.
        most = self.settings.end_tail
        return 1 + zlib.crc32(example.ids.astype("<i8").tobytes()) % most if most else 0
