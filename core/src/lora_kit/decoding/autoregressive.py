"""Token-by-token decoding, for backbones that are not diffusion models."""

import numpy as np

from lora_kit.batch import Segment, Span
from lora_kit.decoding.decoder import Decoder, Request
from lora_kit.decoding.sampler import Choice
from lora_kit.parts import DecodingModel


class AutoregressiveDecoder(Decoder):
    """One token a pass, left to right, with an exact cache."""

    def __init__(self, model: DecodingModel, request: Request) -> None:
        super().__init__(model, request)
        self.tokens: list[int] = []
        self.ids = request.prompt if request.decoder_start is None else np.array([request.decoder_start])
        self.cache_length = (len(self.ids) + request.length) * model.supports_cache

    def segments(self) -> list[Segment]:
        start, stop = len(self.cached_ids), len(self.ids)
        if not self.cache_length:
            source = None if self.request.decoder_start is None else self.request.prompt
            return [self.model.segment(self.ids, [stop - 1], source=source)]
        span = Span(range(stop - start), (range(stop),), causal=stop - start > 1)  # a lone query needs no mask
        return [Segment(self.ids[start:], np.arange(start, stop), np.array([stop - start - 1]), (span,))]

    def update(self, choice: Choice) -> None:
        if self.cache_length:
            self.cached_ids = self.ids
        self.tokens.append(int(choice.tokens[0]))
        self.ids = np.append(self.ids, self.tokens[-1])
        if self.tokens[-1] in self.model.stop_ids or len(self.tokens) == self.request.length:
            self.answer = self.tokens

    def progress(self) -> tuple[list[int], int]:
        return self.tokens, len(self.tokens)

    def reusable(self, known: int) -> int:
        return min(known, len(self.request.prompt) - 1)  # the last token is run for its logits
