"""The makers' linear self-speculation: draft a block by diffusion, then verify it causally."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from lora_kit import LoraKitError
from lora_kit.commands import WarnOnce
from lora_kit.decoding import AutoregressiveDecoder, DecodingModel, Gaps, Request
from lora_kit.layers import Segment, open_blocks

_DRAFTER = "linear_spec_lora"
_warn_once = WarnOnce()


class Drafts(NamedTuple):
    tokens: Any


def _drafter(model: DecodingModel) -> str | None:
    if folder := model.source.subfolder(_DRAFTER):
        return model.stack_adapter(str(folder))
    _warn_once(f"{model.source.name} has no {_DRAFTER}/, so it drafts without: the same answers, in more passes.")
    return None


class SelfSpeculation(AutoregressiveDecoder):
    """A draft is accepted if it is what causal decoding would choose, so the answer is causal decoding's."""

    supported_options = ("block_length",)

    def __init__(self, model: DecodingModel, request: Request) -> None:
        super().__init__(model, request)
        self._drafter = _drafter(model)
        self._size = min(request.settings.block_length or model.block_size, max(request.length, model.block_size))
        self._drafts: list[int] | None = []  # to verify, or None if they are to be made
        self.cache_length += self._size

    @classmethod
    def check_supported(cls, model: DecodingModel, settings: Any) -> None:
        if model.pattern == "full":
            problem = "--decoder self-speculation verifies causally. Leave out either it or --full-attention."
            raise LoraKitError(problem, option="decoder")
        _drafter(model)

    def segments(self) -> list[Segment]:
        last, cached = len(self.ids) - 1, len(self.cached_ids)
        if self._drafts is not None:
            self.sampler.expect(range(len(self.tokens), len(self.tokens) + len(self._drafts) + 1))
            ids = np.array([*self.ids, *self._drafts])
            return [open_blocks(ids, {}, clean_rows=np.arange(last, len(ids)), cached=cached)]
        # It was trained on whole blocks, so only the model's limit shortens one.
        masks = min(self._size, (self.model.max_length or last + self._size) - last) - 1
        block = {last: np.array([self.ids[-1], *[self.model.mask_id] * masks])}
        segment = open_blocks(self.ids[:last], block, open_rows=last + 1 + np.arange(masks), cached=cached)
        return [dataclasses.replace(segment, adapter=self._drafter)]

    def gaps(self) -> list[Gaps]:
        return self.draft_gaps(self._drafts or [])

    def shared_sampling(self) -> Any:
        return None if self._drafts is None else self.sampler.shared()

    def choose(self, logits: Tensor) -> tuple[Tensor, ...]:
        if self._drafts is not None:
            return self.sampler(logits)
        return Drafts(logits.masked_fill(~self.model.allowed_tokens.to(logits.device), -np.inf).argmax(-1))

    def update(self, choice: Any) -> None:
        if self._drafts is None:
            self._drafts = choice.tokens[: self.request.length - len(self.tokens) - 1].tolist()
            return
        self.accept(self._drafts, choice.tokens.tolist())
        self._drafts = None if min(self.request.length - len(self.tokens), self._size) > 1 else []
