"""A tokenizer's control tokens, and tokenising in which what a user typed never becomes one."""

from __future__ import annotations

import copy
import functools
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from lora_kit.common import digest

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Unicode noncharacters, which are reserved for a program's internal use.
_ESCAPE = "\ufdd0"
_ESCAPED = re.compile(f"{_ESCAPE}(\\d+)\ufdd1")


class Vocabulary:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, also_control: Iterable[str]) -> None:
        self.tokenizer = tokenizer
        self.ids: dict[str, int] = tokenizer.get_vocab()
        special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        controls = {*special, *tokenizer.all_special_tokens, *also_control} & self.ids.keys()
        self._controls = [*sorted(controls, key=lambda token: (-len(token), token)), _ESCAPE]
        self._control = re.compile("(" + "|".join(map(re.escape, self._controls[:-1])) + ")")
        self._unsafe = re.compile("|".join(map(re.escape, self._controls)))
        self.control_ids = {self.ids[token] for token in controls}

    @functools.cached_property
    def fingerprint(self) -> str:
        """Of the ordinary tokens' ids. Added tokens are left out: versions of transformers add different ones."""
        added = self.tokenizer.added_tokens_decoder
        return digest({token: id for token, id in self.ids.items() if id not in added})

    def escape(self, value: Any) -> Any:
        """Hide the control tokens in a user's strings, at any depth, so that `encode` takes them as text."""
        if isinstance(value, str):
            return self._unsafe.sub(lambda match: f"{_ESCAPE}{self._controls.index(match[0])}\ufdd1", value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return [self.escape(item) for item in value] if isinstance(value, list) else value

    def first_control(self, text: str) -> re.Match[str] | None:
        return self._control.search(text)

    def encode(self, text: str) -> list[int]:
        """Tokenise a template's output, in which users' strings were escaped."""
        if _ESCAPE not in text:
            return self._encode(text)
        ids: list[int] = []
        for index, piece in enumerate(self._control.split(text)):
            if index % 2:
                ids.append(self.ids[piece])
            else:
                ids += self.encode_text(_ESCAPED.sub(lambda match: self._controls[int(match[1])], piece))
        return ids

    def encode_text(self, text: str) -> list[int]:
        """Tokenise a user's string as ordinary text."""
        if not (match := self._control.search(text)):
            return self._encode(text)
        ids = self._without_specials.encode(text, add_special_tokens=False).ids
        if len(match[0]) > 1 and any(self.ids[token] in ids for token in self._control.findall(text)):
            # The vocabulary proper holds the token too, so it has to be cut in two.
            return self.encode_text(text[: match.start() + 1]) + self.encode_text(text[match.start() + 1 :])
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        return self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)

    def _encode(self, text: str) -> list[int]:
        return self._backend.encode(text, add_special_tokens=False).ids

    @functools.cached_property
    def _backend(self) -> Any:
        backend = copy.deepcopy(self.tokenizer.backend_tokenizer)
        backend.no_truncation()
        backend.no_padding()
        return backend

    @functools.cached_property
    def _without_specials(self) -> Any:
        backend = copy.deepcopy(self._backend)
        backend.encode_special_tokens = True
        return backend
