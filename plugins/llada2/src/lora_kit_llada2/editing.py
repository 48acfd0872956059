"""LLaDA2.1's decoder, which may change its mind about any token of the current block."""

from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lora_kit import LoraKitError
from lora_kit.decoding import BlockDecoder, Choice, DecodingModel, Gaps, Request
from lora_kit_llada2.options import EditingSettings


class EditingDecoder(BlockDecoder):
    """Each pass fills masks as usual, and at once replaces the tokens for which it is sure enough of another."""

    supported_options: ClassVar[tuple[str, ...]] = ("block_length", "threshold")

    def __init__(self, model: DecodingModel, request: Request) -> None:
        if model.pattern != "block-causal":
            raise LoraKitError(
                "A decoder that edits works in blocks. With --full-attention, give --decoder confidence."
            )
        assert isinstance(request.settings, EditingSettings)
        self._settings, self._post_steps, self._has_finished = request.settings, 0, False
        self._reopened: list[int] = []  # places in the answer that a constraint may change in this pass
        super().__init__(model, request)  # which may fill forced tokens, and ask for the progress
        given: Any = (
            [] if request.canvas is None else len(request.prompt) + np.flatnonzero(request.canvas != model.mask_id)
        )
        self._generated = np.setdiff1d(np.arange(len(request.prompt), len(self.ids)), given)

    @property
    def predicted(self) -> NDArray[np.int64]:
        block = self.blocks[0]
        return self._generated[(block.start <= self._generated) & (self._generated < block.stop)]

    def choose(self, logits: Tensor) -> Choice:
        """Tokens that are drawn under a constraint hold only together, so the edits are decided before the draw."""
        if self.request.constraint:
            probability, tokens = (each.cpu().numpy() for each in logits.float().softmax(-1).max(-1))
            is_doubted = (probability > self._settings.editing_threshold) & (tokens != self.ids[self.predicted])
            self._reopened = (self.predicted[is_doubted] - len(self.request.prompt)).tolist()
        return self.sampler(logits)

    def shared_sampling(self) -> Any:
        return self.sampler.shared() if type(self).choose is EditingDecoder.choose else None

    def gaps(self) -> list[Gaps]:
        ((answer, places),) = super().gaps()
        return [Gaps([-1 if place in self._reopened else token for place, token in enumerate(answer)], places)]

    def fill(self, choice: Choice) -> bool:
        settings, positions = self._settings, self.predicted
        is_mask = self.ids[positions] == self.model.mask_id
        is_sure = choice.probability > np.where(is_mask, settings.threshold or np.inf, settings.editing_threshold)
        is_sure |= ~is_mask & bool(self.request.constraint)  # only those that were reopened can differ
        taken = is_sure & (choice.tokens != self.ids[positions])
        if is_mask.any():
            taken[np.where(is_mask, choice.probability, -1).argmax()] = True
        else:
            self._post_steps += 1
        self.ids[positions[taken]] = choice.tokens[taken]
        self.fill_forced()
        if taken.any() and (len(self.masks) or self._post_steps < settings.max_post_steps):
            return False
        return self.close_block()

    def close_block(self) -> bool:
        """For `fill` to return."""
        self._post_steps, self._has_finished = 0, len(self.blocks) == 1
        return True

    def progress(self) -> tuple[list[int], int]:
        """No token is final, an end token included, until its block is."""
        canvas, filled = super().progress()
        return canvas, filled if self._has_finished else min(filled, self.blocks[0].start - len(self.request.prompt))
