"""A tokenizer's control tokens, and tokenising in which what a user typed never becomes one."""

from __future__ import annotations

import copy
import functools
import itertools
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from lora_kit.common import digest
from lora_kit.data.attachments import FIRST_ID, MARK, Attachments, expanded

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Unicode noncharacters, which are reserved for a program's internal use.
_ESCAPE = "\ufdd0"
_ESCAPED = re.compile(f"{_ESCAPE}(\\d+)\ufdd1")
_MARK_START = "<|"
_ALWAYS_WHOLE = 1 << 16  # characters


class Vocabulary:
    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, also_control: Iterable[str], attachments: Attachments | None = None
    ) -> None:
        self.tokenizer, self.attachments = tokenizer, attachments
        self.ids: dict[str, int] = tokenizer.get_vocab()
        added = tokenizer.added_tokens_decoder.values()
        special = [token.content for token in added if token.special]
        controls = {*special, *tokenizer.all_special_tokens, *also_control} & self.ids.keys()
        self._controls = [*sorted(controls, key=lambda token: (-len(token), token)), _ESCAPE, _MARK_START]
        self.control = re.compile("(" + "|".join(map(re.escape, self._controls[:-2])) + ")")
        self._hide(self._controls[:-1])
        self.control_ids = {self.ids[token] for token in controls}
        self.added = {token.content for token in added if token.content.strip()}
        # The tokenizer cuts text at these before it does anything else.
        self._anchors = {token.content for token in added if not token.normalized and not token.single_word}

    def parse_typed_controls(self, but: str | None) -> None:
        """From now on, a control token that a user typed is that token."""
        self._hide([_ESCAPE, *filter(None, [but])])

    def _hide(self, texts: Iterable[str]) -> None:
        typed_mark = [f"(?={MARK.pattern}){re.escape(_MARK_START)}"] * bool(self.attachments)
        self._unsafe = re.compile("|".join([*map(re.escape, texts), *typed_mark]))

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

    def unescape(self, text: str) -> str:
        return _ESCAPED.sub(lambda match: self._controls[int(match[1])], text)

    def first_typed(self, escaped: Any) -> str | None:
        """The first control token that `escape` hid in a value."""
        if isinstance(escaped, str):
            hidden = (self._controls[int(match[1])] for match in _ESCAPED.finditer(escaped))
            return next((token for token in hidden if token not in (_ESCAPE, _MARK_START)), None)
        items = escaped.values() if isinstance(escaped, dict) else escaped if isinstance(escaped, list) else ()
        return next(filter(None, map(self.first_typed, items)), None)

    def encode(self, text: str) -> list[int]:
        """Tokenise a template's output, in which users' strings were escaped."""
        if self.attachments and MARK.search(text):
            return expanded(text, self.attachments, self.encode)
        if _ESCAPE not in text:
            return self._encode(text)
        first, *rest = self.control.split(text)
        ids = self.encode_text(self.unescape(first))
        for control, piece in zip(rest[::2], rest[1::2], strict=True):
            if _ESCAPE in piece or control not in self._anchors:
                ids += [self.ids[control], *self.encode_text(self.unescape(piece))]
            else:
                ids += self._encode(control + piece)  # alone, the piece could gain a leading space
        return ids

    def encode_start(self, text: str, enough: int | None) -> list[int]:
        """As `encode`, but a very long text is tokenised only until there are `enough` ids."""
        size = max(_ALWAYS_WHOLE, 4 * enough) if enough else len(text)
        while len(ids := self.encode(text[:size])) < (enough or 0) and size < len(text):
            size *= 2
        return ids

    def open_end(self, text: str) -> str:
        """The end of a text whose tokens could change if more followed: all from its last control token on."""
        for start in (max(0, len(text) - 256), 0):
            if found := [match.start() for match in self.control.finditer(text, start) if match[0] in self._anchors]:
                return text[found[-1] :]
        return text

    def count_within(self, ids: list[int], same_text: list[int]) -> int:
        """How many of the first ids spell no more than `same_text`, which is another way to tokenise their start."""
        room = sum(len(self._backend.id_to_token(each)) for each in same_text)
        lengths = itertools.accumulate(len(self._backend.id_to_token(each)) for each in ids)
        return sum(1 for _ in itertools.takewhile(lambda length: length <= room, lengths))

    def encode_text(self, text: str) -> list[int]:
        """Tokenise a user's string as ordinary text."""
        if not (typed := list(self.control.finditer(text))):
            return self._encode(text)
        ids = self._without_specials.encode(text, add_special_tokens=False).ids
        # Where the vocabulary proper holds the token too, it has to be cut in two.
        present = set(ids)
        while typed and self.ids[typed[-1][0]] not in present:
            typed.pop()
        cuts = [match.start() + 1 for match in itertools.takewhile(lambda match: len(match[0]) > 1, typed)]
        pieces = (text[start:end] for start, end in itertools.pairwise([0, *cuts, len(text)]))
        return [token for piece in pieces for token in self.encode_text(piece)] if cuts else ids

    def plain(self, ids: Iterable[int]) -> list[int]:
        """As the tokenizer knows them: with its placeholder for each id of an attachment."""
        placeholder = self.ids[self.attachments.token] if self.attachments else 0
        return [each if each < FIRST_ID else placeholder for each in ids]

    def decode(self, ids: Iterable[int]) -> str:
        return self.tokenizer.decode(self.plain(ids), clean_up_tokenization_spaces=False)

    def show(self, ids: Iterable[int]) -> str:
        """As `decode`, but no leading space is hidden, and a control token that is mere text follows a backslash."""
        shown, lead = [], [self.tokenizer.eos_token_id]  # decoders drop the space at the very start
        for are_controls, run in itertools.groupby(self.plain(ids), self.control_ids.__contains__):
            if are_controls:
                shown += self.tokenizer.convert_ids_to_tokens(list(run))
            else:
                shown.append(self.control.sub(r"\\\1", self.decode([*lead, *run]).removeprefix(self.decode(lead))))
        return "".join(shown)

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
