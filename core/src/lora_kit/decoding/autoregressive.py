"""Token-by-token decoding, for backbones that are not diffusion models."""

from numpy.typing import NDArray

from lora_kit.decoding.decoder import Decoder, Request
from lora_kit.decoding.protocol import DecodingModel
from lora_kit.layers import Segment


class AutoregressiveDecoder(Decoder):
    def __init__(self, model: DecodingModel, request: Request) -> None:
        super().__init__(model, request)
        self.tokens: list[int] = []

    def segments(self) -> list[Segment]:
        prompt, start = self.request.prompt, self.request.decoder_start
        ids = [*(prompt if start is None else [start]), *self.tokens]
        return [self.model.segment(ids, [len(ids) - 1], source=None if start is None else prompt)]

    def update(self, tokens: NDArray, *_: NDArray) -> None:
        self.tokens.append(int(tokens[0]))
        if self.tokens[-1] in self.model.stop_ids or len(self.tokens) == self.request.length:
            self.answer = self.tokens
