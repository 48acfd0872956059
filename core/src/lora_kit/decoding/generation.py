"""One answer in the making, as its caller sees it."""

import reprlib
from collections.abc import Callable, Hashable, Sequence
from typing import Literal, NamedTuple

from torch import Tensor

from lora_kit.decoding.decoder import Decoder, Gaps

FinishReason = Literal["end", "stop", "length", "cancelled", "error"]


class Generation:
    """The engine returns one for each request, and keeps it current after each pass."""

    def __init__(self, decoder: Decoder, adapter: str | None, to_text: Callable[[Sequence[int]], str]) -> None:
        self.decoder, self.adapter, self._to_text = decoder, adapter, to_text
        self.canvas: list[int] = list(decoder.progress()[0])
        """The answer's tokens as they stand, masks included."""
        self.ids: list[int] = []
        """Those that are final, up to and with the first end token, or the token that completes a stop string."""
        self.text = ""
        """Their text. It only ever grows: half a character, or what may become a stop string, is held back."""
        self.passes = 0
        self.finish_reason: FinishReason | None = None
        """An `end` token, a `stop` string or the canvas's `length`; `cancelled`; or an `error`. None until then."""
        self.error: Exception | None = None
        self.group: Hashable = None
        """Set it, as to a client, for the generations that are to share one request's part of the passes."""
        self.watcher: Callable[[Sequence[Gaps], Tensor], object] | None = None
        """Set it to be called after each pass, with any `gaps` of its decoder before it, and all its rows' logits."""

    def __repr__(self) -> str:
        return f"<Generation {reprlib.repr(self.text)} after {self.passes} passes: {self.finish_reason or 'running'}>"

    @property
    def probabilities(self) -> dict[str, float] | None:
        """Of each answer that it could have given, where those are listed. Known once it has finished."""
        return self.decoder.probabilities

    @property
    def closed_early(self) -> bool:
        """Whether a constraint completed it with its very last token, and so may have left it no room to say more."""
        return (
            self.finish_reason == "end" and self.ids[-1] not in self.decoder.model.stop_ids and not self.probabilities
        )

    def cancel(self) -> None:
        """It leaves the engine before the next pass. Safe to call from another thread."""
        self.finish_reason = self.finish_reason or "cancelled"


class Update(NamedTuple):
    """What one pass did to one generation."""

    generation: Generation
    changes: dict[int, int]
    """The new token at each position of the canvas that changed."""
    text: str
    """What its `text` has grown by."""
