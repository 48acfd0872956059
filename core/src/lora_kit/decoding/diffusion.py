"""Fills canvases of masks block by block, most confident tokens first."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from lora_kit.common.errors import LoraKitError
from lora_kit.decoding.sampler import TokenSampler
from lora_kit.layers.batch import KeyValueCache, Segment, block_spans
from lora_kit.model.network import Network
from lora_kit.settings import DecodeSettings


class _Canvas:
    """A prompt and its answer so far."""

    def __init__(self, model: Network, prompt: NDArray[np.int64], length: int, settings: DecodeSettings) -> None:
        self._model, self._settings = model, settings
        self.start, self.length = len(prompt), length
        if model.pattern == "block-causal":  # its blocks count from position 0, and it was trained on whole ones
            size = model.block_size
            first, stop = self.start // size * size, math.ceil((self.start + length) / size) * size
            stop = min(stop, model.max_length or stop)
        else:
            size = settings.block_length or length
            first, stop = self.start, self.start + length
        self.ids = np.concatenate([prompt, np.full(stop - self.start, model.mask_id)])
        self.blocks = [range(max(at, self.start), min(at + size, stop)) for at in range(first, stop, size)]
        self._passes_left = max(settings.steps or len(self.ids), len(self.blocks))
        self._open = self.blocks[0]
        self._block_passes = self._share_of_passes()
        self.cache_start = self._cached = 0

    @property
    def masks(self) -> NDArray[np.int64]:
        """The positions still to fill in the current block."""
        return self._open.start + np.flatnonzero(self.ids[self._open.start : self._open.stop] == self._model.mask_id)

    @property
    def answer(self) -> list[int] | None:
        """Once nothing that is left to fill could change it."""
        tokens = self.ids[self.start : self.start + self.length].tolist()
        for index, token in enumerate(tokens):
            if token == self._model.mask_id:
                return None
            if token in self._model.chat.stop_ids:
                return tokens[: index + 1]
        return tokens

    def segment(self, cached: bool) -> Segment:
        model = self._model
        if model.pattern != "block-causal":
            return model.segment(self.ids, np.maximum(self.masks - model.backbone.shift, 0))
        start, stop = self._cached, self._open.stop
        if cached:  # this pass stores the final keys of the blocks before the current one
            self._cached = self._open.start // model.block_size * model.block_size
        spans = block_spans(start, stop, model.block_size)
        return Segment(self.ids[start:stop], np.arange(start, stop), self.masks - start, spans, None, self.cache_start)

    def fix(self, tokens: NDArray[np.int64], probability: NDArray[np.float32], confidence: NDArray[np.float32]) -> None:
        masks = self.masks
        chosen = probability > (self._settings.threshold or math.inf)
        quota = math.ceil(len(masks) / self._block_passes) if self._settings.steps else 1
        if (short := quota - int(chosen.sum())) > 0:
            chosen[np.argsort(np.where(chosen, np.inf, -confidence), kind="stable")[:short]] = True
        self.ids[masks[chosen]] = tokens[chosen]
        self._block_passes -= 1
        self._passes_left -= 1
        if chosen.all() and len(self.blocks) > 1:
            self.blocks.pop(0)
            self._open = self.blocks[0]
            self._block_passes = self._share_of_passes()

    def _share_of_passes(self) -> int:
        share = round(self._passes_left * len(self._open) / sum(map(len, self.blocks)))
        return max(1, min(share, self._passes_left - len(self.blocks) + 1))


def fill_canvases(
    model: Network,
    prompts: Sequence[NDArray[np.int64]],
    room: Sequence[int],
    settings: DecodeSettings,
    sampler: TokenSampler,
) -> list[list[int]]:
    if model.pattern == "block-causal" and settings.block_length not in (None, model.block_size):
        raise LoraKitError(f"This backbone decodes in its attention's blocks of {model.block_size}. Set --block-size.")
    canvases = [_Canvas(model, prompt, length, settings) for prompt, length in zip(prompts, room, strict=True)]
    cache = None
    if model.pattern == "block-causal" and model.mask_format == "packed":  # finished blocks never change
        slots = 0
        for canvas in canvases:
            canvas.cache_start, slots = slots, slots + len(canvas.ids)
        cache = KeyValueCache(slots)
    while busy := [index for index, canvas in enumerate(canvases) if canvas.answer is None]:
        segments = [canvases[index].segment(cached=cache is not None) for index in busy]
        counts = [len(segment.rows) for segment in segments]
        owners, states, step = np.repeat(busy, counts).tolist(), model.states(segments, cache), model.head_rows
        choices = [
            sampler(model.head(states[at : at + step]), owners[at : at + step]) for at in range(0, len(states), step)
        ]
        columns = [torch.cat(parts).cpu().numpy() for parts in zip(*choices, strict=True)]
        if not np.isfinite(columns[1]).all():
            raise LoraKitError("The model's logits are not finite. Try --dtype bf16 or fp32, or another adapter.")
        for index, *parts in zip(busy, *(np.split(column, np.cumsum(counts)[:-1]) for column in columns), strict=True):
            canvases[index].fix(*parts)
    return [canvas.answer or [] for canvas in canvases]
