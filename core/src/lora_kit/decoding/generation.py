"""One answer in the making, as its caller sees it."""

import reprlib
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from lora_kit.decoding.decoder import Decoder

FinishReason = Literal["end", "stop", "length", "cancelled", "error"]


class Generation:
    """The engine returns one for each request, and keeps it current after each pass."""

    def __init__(self, decoder: Decoder, adapter: str | None, to_text: Callable[[Sequence[int]], str]) -> None:
        self.decoder, self.adapter, self._to_text = decoder, adapter, to_text
        self._to_settled_text = to_text  # which leaves out what later tokens may still remove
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

    def __repr__(self) -> str:
        return f"<Generation {reprlib.repr(self.text)} after {self.passes} passes: {self.finish_reason or 'running'}>"

    def cancel(self) -> None:
        """It leaves the engine before the next pass. Safe to call from another thread."""
        self.finish_reason = self.finish_reason or "cancelled"

    def _fail(self, error: Exception) -> None:
        self.finish_reason, self.error = "error", error

    def _report(self) -> "Update":
        """Catch up with the decoder."""
        decoder, before, shown = self.decoder, self.canvas, len(self.text)
        canvas, final = decoder.progress()
        self.canvas = [int(token) for token in canvas or decoder.answer or ()]
        ids = [int(token) for token in (canvas[:final] if decoder.answer is None else decoder.answer)]
        if not self.finish_reason and (len(ids) > len(self.ids) or decoder.answer is not None):
            self._extend(ids[: decoder.request.length])
        changes = {at: token for at, token in enumerate(self.canvas) if at >= len(before) or before[at] != token}
        return Update(self, changes, self.text[shown:])

    def _extend(self, ids: list[int]) -> None:
        request, stop_ids = self.decoder.request, self.decoder.model.stop_ids
        end = next((at for at, token in enumerate(ids) if token in stop_ids), None) if request.canvas is None else None
        known, self.ids, stops = len(self.ids), ids if end is None else ids[: end + 1], request.settings.stop
        is_whole = end is not None or self.decoder.answer is not None
        text = (self._to_text if is_whole else self._to_settled_text)(self.ids)
        if any(stop in text for stop in stops):
            # A token at a time, so that the result is the same however many tokens a pass finishes.
            while not any(stop in (text := self._text_of_first(known)) for stop in stops):
                known += 1
            cut = min(text.index(stop) for stop in stops if stop in text)
            self.ids, self.text, self.finish_reason = self.ids[:known], text[:cut], "stop"
        elif is_whole:
            self.text, self.finish_reason = text, "length" if end is None else "end"
        else:
            text = text.rstrip("\ufffd")
            held = max(
                (n for stop in stops for n in range(min(len(stop), len(text) + 1)) if text.endswith(stop[:n])),
                default=0,
            )
            self.text = text[: len(text) - held] if len(text) - held > len(self.text) else self.text

    def _text_of_first(self, count: int) -> str:
        return (self._to_text if count == len(self.ids) else self._to_settled_text)(self.ids[:count])


class Update(NamedTuple):
    """What one pass did to one generation."""

    generation: Generation
    changes: dict[int, int]
    """The new token at each position of the canvas that changed."""
    text: str
    """What its `text` has grown by."""
