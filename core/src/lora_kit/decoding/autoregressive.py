"""Token-by-token decoding, for backbones that are not diffusion models."""

from collections.abc import Sequence

import numpy as np

from lora_kit.batch import Segment, Span
from lora_kit.decoding.decoder import Decoder, Gaps, Request
from lora_kit.decoding.sampler import Choice
from lora_kit.parts import DecodingModel


class AutoregressiveDecoder(Decoder):
    """One token a pass, left to right, with an exact cache."""

    def __init__(self, model: DecodingModel, request: Request) -> None:
        super().__init__(model, request)
        self.tokens: list[int] = []
        self.ids = request.prompt if request.decoder_start is None else np.array([request.decoder_start])
        self.cache_length = (len(self.ids) + request.length) * model.supports_cache
        if request.constraint:
            self.add_tokens([])

    def segments(self) -> list[Segment]:
        start, stop = len(self.cached_ids), len(self.ids)
        if self.request.constraint:  # forced tokens take no random number
            self.sampler.expect([len(self.tokens)])
        if not self.cache_length:
            source = None if self.request.decoder_start is None else self.request.prompt
            return [self.model.segment(self.ids, [stop - 1], source=source)]
        span = Span(range(stop - start), (range(stop),), causal=stop - start > 1)  # a lone query needs no mask
        return [Segment(self.ids[start:], np.arange(start, stop), np.array([stop - start - 1]), (span,))]

    def gaps(self) -> list[Gaps]:
        return self.draft_gaps([])

    def update(self, choice: Choice) -> None:
        self.accept([], choice.tokens.tolist())

    def draft_gaps(self, drafts: Sequence[int]) -> list[Gaps]:
        """For a pass that chooses a token after the text, and one after each of these drafts."""
        text = [*self.tokens, *drafts]
        return [Gaps([*text[:place], -1], [place]) for place in range(len(self.tokens), len(text) + 1)]

    def accept(self, drafts: Sequence[int], chosen: Sequence[int]) -> int:
        """Go on with what that pass chose, up to the first token that is not its draft. Returns how many were."""
        count, known = next((at for at, draft in enumerate(drafts) if draft != chosen[at]), len(drafts)), len(self.ids)
        self.add_tokens(chosen[: count + 1])
        if self.cache_length:
            self.cached_ids = self.ids[: known + count]
        return count

    def add_tokens(self, tokens: Sequence[int]) -> list[int]:
        """Go on with these and any that the constraint then forces, and return them all. It sets the `answer` too."""
        added, constraint = list(tokens), self.request.constraint
        self.tokens += added
        while self.model.stop_ids.isdisjoint(added) and len(self.tokens) < self.request.length:
            if not (forced := constraint and constraint.forced([*self.tokens, -1])):
                break
            added += forced.values()
            self.tokens += forced.values()
        else:
            self.answer = self.tokens
        self.ids = np.append(self.ids, np.array(added, dtype=np.int64))
        return added

    def progress(self) -> tuple[list[int], int]:
        return self.tokens, len(self.tokens)

    def reusable(self, known: int) -> int:
        return min(known, len(self.request.prompt) - 1)  # the last token is run for its logits
