"""LLaDA2.1's decoder, which may change its mind about any token of the current block."""

import numpy as np
from numpy.typing import NDArray

from lora_kit import LoraKitError
from lora_kit.decoding import BlockDecoder, Choice, DecodingModel, Request
from lora_kit_llada2.options import EditingSettings


class EditingDecoder(BlockDecoder):
    """Each pass fills masks as usual, and at once replaces the tokens for which it is sure enough of another."""

    supported_options = ("block_length", "threshold")

    def __init__(self, model: DecodingModel, request: Request) -> None:
        if model.pattern != "block-causal":
            raise LoraKitError("The editing decoder works in blocks. With --full-attention, give --decoder confidence.")
        super().__init__(model, request)
        assert isinstance(request.settings, EditingSettings)
        self._settings = request.settings
        self._generated = len(request.prompt) + np.flatnonzero(self.ids[len(request.prompt) :] == model.mask_id)
        self._post_steps, self._has_finished = 0, False

    @property
    def predicted(self) -> NDArray[np.int64]:
        block = self.blocks[0]
        return self._generated[(block.start <= self._generated) & (self._generated < block.stop)]

    def fill(self, choice: Choice) -> bool:
        settings, positions = self._settings, self.predicted
        is_mask = self.ids[positions] == self.model.mask_id
        is_sure = choice.probability > np.where(is_mask, settings.threshold or np.inf, settings.editing_threshold)
        taken = is_sure & (choice.tokens != self.ids[positions])
        if is_mask.any():
            taken[np.where(is_mask, choice.probability, -1).argmax()] = True
        else:
            self._post_steps += 1
        self.ids[positions[taken]] = choice.tokens[taken]
        if taken.any() and (len(self.masks) or self._post_steps < settings.max_post_steps):
            return False
        self._post_steps, self._has_finished = 0, len(self.blocks) == 1
        return True

    def progress(self) -> tuple[list[int], int]:
        """No token is final, an end token included, until its block is."""
        canvas, filled = super().progress()
        return canvas, filled if self._has_finished else min(filled, self.blocks[0].start - len(self.request.prompt))
