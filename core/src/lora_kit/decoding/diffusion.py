"""Fills a canvas of masks block by block, most confident tokens first."""

import math

import numpy as np
from numpy.typing import NDArray

from lora_kit.common import LoraKitError
from lora_kit.decoding.decoder import Decoder, Request
from lora_kit.decoding.protocol import DecodingModel
from lora_kit.layers import Segment
from lora_kit.layers.batch import block_spans


class CanvasDecoder(Decoder):
    """For full attention: each pass runs the prompt and the whole canvas."""

    supported_options = ("steps", "block_length", "confidence", "threshold")

    def __init__(self, model: DecodingModel, request: Request) -> None:
        super().__init__(model, request)
        self.blocks = self.plan_blocks()  # those still to fill, the current one first
        self.ids = np.concatenate([request.prompt, np.full(self.blocks[-1].stop - len(request.prompt), model.mask_id)])
        self._passes_left = max(request.settings.steps or len(self.ids), len(self.blocks))
        self._block_passes = self._share_of_passes()

    def plan_blocks(self) -> list[range]:
        """The canvas's positions, in the blocks that are filled one after another."""
        start, size = len(self.request.prompt), self.request.settings.block_length or self.request.length
        stop = start + self.request.length
        return [range(at, min(at + size, stop)) for at in range(start, stop, size)]

    @property
    def masks(self) -> NDArray[np.int64]:
        """The positions still to fill in the current block."""
        return self.blocks[0].start + np.flatnonzero(self.ids[self.blocks[0]] == self.model.mask_id)

    def segments(self) -> list[Segment]:
        return [self.model.segment(self.ids, np.maximum(self.masks - self.model.backbone.shift, 0))]

    def update(self, tokens: NDArray, probability: NDArray, confidence: NDArray) -> None:
        masks, settings = self.masks, self.request.settings
        chosen = probability > (settings.threshold or math.inf)
        quota = math.ceil(len(masks) / self._block_passes) if settings.steps else 1
        if (short := quota - int(chosen.sum())) > 0:
            chosen[np.argsort(np.where(chosen, np.inf, -confidence), kind="stable")[:short]] = True
        self.ids[masks[chosen]] = tokens[chosen]
        self._block_passes -= 1
        self._passes_left -= 1
        if chosen.all() and len(self.blocks) > 1:
            self.blocks.pop(0)
            self._block_passes = self._share_of_passes()
        canvas = self.ids[len(self.request.prompt) :][: self.request.length].tolist()
        filled = canvas[: canvas.index(self.model.mask_id)] if self.model.mask_id in canvas else canvas
        if filled == canvas or not self.model.stop_ids.isdisjoint(filled):  # no later token could change the answer
            self.answer = filled

    def _share_of_passes(self) -> int:
        share = round(self._passes_left * len(self.blocks[0]) / sum(map(len, self.blocks)))
        return max(1, min(share, self._passes_left - len(self.blocks) + 1))


class BlockDecoder(CanvasDecoder):
    """For block-causal attention. Finished blocks never change, so caching them is exact."""

    def __init__(self, model: DecodingModel, request: Request) -> None:
        if request.settings.block_length not in (None, model.block_size):
            raise LoraKitError(f"This backbone decodes in attention blocks of {model.block_size}. Set --block-size.")
        super().__init__(model, request)
        self.cache_length, self._cached = len(self.ids) * model.supports_cache, 0

    def plan_blocks(self) -> list[range]:
        # The model's blocks count from position 0, and it was trained on whole ones.
        start, size = len(self.request.prompt), self.model.block_size
        stop = math.ceil((start + self.request.length) / size) * size
        stop = min(stop, self.model.max_length or stop)
        return [range(max(at, start), min(at + size, stop)) for at in range(start // size * size, stop, size)]

    def segments(self) -> list[Segment]:
        start, stop, size = self._cached, self.blocks[0].stop, self.model.block_size
        if self.cache_length:  # this pass stores the final keys of the blocks before the current one
            self._cached = self.blocks[0].start // size * size
        return [
            Segment(self.ids[start:stop], np.arange(start, stop), self.masks - start, block_spans(start, stop, size))
        ]
