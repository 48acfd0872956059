"""A token's log-probability is the model's own in the pass that wrote it, given the canvas as it then stood."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from lora_kit import Model
from lora_kit.decoding import Decoder, Gaps, Generation
from lora_kit_serve.errors import ApiError

_LEAST = -9999.0  # as OpenAI writes minus infinity


class Token(NamedTuple):
    text: str
    logprob: float
    alternatives: Sequence[tuple[str, float]]


class Recorder:
    def __init__(self, model: Model, made: Generation, alternatives: int) -> None:
        if type(made.decoder).gaps is Decoder.gaps:
            raise ApiError(
                "logprobs is not supported with these options. Leave it out.", "logprobs", code="unsupported_parameter"
            )
        if made.decoder.moves_tokens:
            message = (
                "logprobs is not supported with a decoder that moves tokens. Leave it out, or give another decoder."
            )
            raise ApiError(message, "logprobs", code="unsupported_parameter")
        self._model, self._made, self._count, self._reported = model, made, alternatives, 0
        self._written: dict[int, tuple[int, Token]] = {}  # by place
        made.watcher = self._watch

    def new_tokens(self, length: int) -> list[Token]:
        """Those that have become final, but for an end token. One that was forced, with no pass, is sure."""
        found, ids = [], self._made.ids[:length]
        for place, token in enumerate(ids[self._reported :], self._reported):
            written, own = self._written.pop(place, (None, None))
            if token not in self._model.stop_ids:
                found.append(own if own and written == token else Token(self._text(token), 0.0, ()))
        self._reported = len(ids)
        return found

    def _watch(self, all_gaps: Sequence[Gaps], logits: Tensor) -> None:
        canvas, rows = self._made.decoder.progress()[0], [(gaps, place) for gaps in all_gaps for place in gaps.places]
        for row, (gaps, place) in enumerate(rows):
            noted = self._written.get(place, [None])[0]
            if place >= len(canvas) or (token := canvas[place]) in (self._model.mask_id, noted):
                continue
            if len(all_gaps) > 1 and list(gaps.answer[:place]) != canvas[:place]:  # after a draft that was refused
                continue
            values = logits[row].float().log_softmax(-1).clamp(min=_LEAST)  # [vocabulary]
            best = values.masked_fill(~self._model.allowed_tokens.to(values.device), _LEAST).topk(self._count)
            others = list(zip(map(self._text, best.indices.tolist()), best.values.tolist(), strict=True))
            self._written[place] = token, Token(self._text(token), float(values[token]), others)

    def _text(self, token: int) -> str:
        chat = self._model.chat
        return chat.vocabulary.decode([token]) if token in self._model.stop_ids else chat.continued_text([token])
