"""Inputs beside the text, such as images.

In a message, one is a mark that holds its key. Among token ids, it is an id for each of its vectors, made of that key
and the vector's place. So whatever compares, caches or fingerprints ids tells attachments apart, without knowing them.
"""

from __future__ import annotations

import itertools
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING

from lora_kit.data.reading.rows import Row, RowError

if TYPE_CHECKING:  # `--help` imports this
    import numpy as np
    from numpy.typing import NDArray
    from torch import Tensor

MARK = re.compile(r"<\|([a-z]+):([0-9a-f]{12})\|>")
FIRST_ID, _PLACE_BITS = 1 << 62, 14


class Attachments(ABC):
    """What one checkpoint takes beside text. A key is 48 bits that stand for an attachment's content."""

    kind: str
    """The type of an attachment's part in a chat template, in lower-case letters."""
    token: str
    """What the chat template writes for an attachment, and what `text` has for each of its vectors."""
    columns: Collection[str] = ()
    """Those that `attach` reads."""

    @abstractmethod
    def attach(self, row: Row, read: Callable[[Row], Row]) -> Row:
        """The standard row that `read` makes of it, with a `mark` in its text for each attachment.

        For one that cannot be read, raise a `RowError` with the code "attachment". Callers keep `row`, so replace
        any large value in its `fields` and `as_stored` with a small one.
        """

    @abstractmethod
    def hold(self, key: int) -> object:
        """Something that keeps an attachment known for as long as it lives. Raise a `RowError` for an unknown key."""

    @abstractmethod
    def text(self, key: int) -> str:
        """What a prompt has in its place, with at most 16,384 of `token`."""

    @abstractmethod
    def vectors(self, key: int, like: Tensor) -> Tensor:
        """The first block's input at those tokens, [tokens, width], in the dtype and on the device of `like`, which is
        the embedding's weight.
        """

    def mark(self, key: int) -> str:
        return f"<|{self.kind}:{key:012x}|>"


def live_marks(text: str, attachments: Attachments, where: str, guest: list[object] | None) -> Iterator[str]:
    """Those in a message that stand for attachments, and are not mere text. A guest's stand only for its own."""
    for mark in (mark for mark in MARK.finditer(text) if mark[1] == attachments.kind):
        try:
            held = attachments.hold(int(mark[2], 16))
        except RowError as error:
            if guest is None:
                raise RowError(f"{where}: {error}", code="attachment") from None
        else:
            if guest is None or held in guest:
                yield mark[0]


def expanded(text: str, attachments: Attachments, encode: Callable[[str], list[int]]) -> list[int]:
    """The ids of a text that has marks."""
    keys = [int(key, 16) for _, key in MARK.findall(text)]
    texts = {key: attachments.text(key) for key in keys}
    counts = [texts[key].count(attachments.token) for key in keys]
    ids, placeholder = encode(MARK.sub(lambda mark: texts[int(mark[2], 16)], text)), encode(attachments.token)
    places = [place for place, token in enumerate(ids) if token in placeholder]
    if len(places) != sum(counts) or max(counts) > 1 << _PLACE_BITS:
        raise RowError(
            f"A prompt has {len(places):,} of {attachments.token} for the {sum(counts):,} vectors of its attachments, "
            f"each of which may have {1 << _PLACE_BITS:,}. Check --parse-control-tokens and --processor-options."
        )
    own = (FIRST_ID + (key << _PLACE_BITS) + at for key, count in zip(keys, counts, strict=True) for at in range(count))
    for place, token in zip(places, own, strict=True):
        ids[place] = token
    return ids


def as_parts(text: str) -> list[dict[str, str]]:
    """As chat templates take a message: a part for each mark, and for each text between them."""
    pieces, parts = MARK.split(text), []  # a text, then a kind, a key and a text for each mark
    for own, kind in itertools.zip_longest(pieces[::3], pieces[1::3]):
        parts += [{"type": "text", "text": own}] * bool(own) + [{"type": kind}] * bool(kind)
    return parts


def keys_and_places(ids: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Of the ids that are attachments', each [those ids]."""
    return divmod(ids[ids >= FIRST_ID] - FIRST_ID, 1 << _PLACE_BITS)
