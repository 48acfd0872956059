"""Fills a canvas of masks block by block."""

import itertools
import math
from types import MethodType
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lora_kit.batch import Segment, Span
from lora_kit.common import LoraKitError
from lora_kit.decoding.decoder import Decoder, Gaps, Request
from lora_kit.decoding.sampler import Choice
from lora_kit.parts import DecodingModel
from lora_kit.settings import DecodeSettings

_RULES = ("steps", "block_length", "confidence", *DecodeSettings.thresholds, "order", "guidance")


class CanvasDecoder(Decoder):
    """For full attention. Each pass runs the prompt and the whole canvas.

    With a cache (arXiv 2505.22618), only a block's first pass does. Later ones run the block (dual), or it and all that
    follows (prefix), against the stored keys of the rest.
    """

    supported_options: ClassVar[tuple[str, ...]] = (*_RULES, "cache", "cache_refresh", "grow_by")
    fills_gaps = True

    def __init__(self, model: DecodingModel, request: Request) -> None:
        super().__init__(model, request)
        self._grows = bool(request.settings.grow_by) and request.canvas is None
        blocks, settings = self.plan_blocks(), request.settings
        given = request.prompt if request.canvas is None else np.concatenate([request.prompt, request.canvas])
        self.ids = np.concatenate([given, np.full(blocks[-1].stop - len(given), model.mask_id)])
        self._is_given = self.ids != model.mask_id
        self._is_given[: len(request.prompt)] = True
        self._open_blocks(blocks)
        if self.keeps_keys():
            longest = max(len(self.ids), len(request.prompt) + request.length * self._grows)
            self.cache_length = longest * (2 if settings.guidance else 1)

    def plan_blocks(self) -> list[range]:
        """The canvas's positions, in the blocks that are filled one after another."""
        return self._blocks_from(len(self.request.prompt))

    def keeps_keys(self) -> bool:
        return self.request.settings.cache != "none"

    def window(self) -> tuple[range, tuple[Span, ...]]:
        """The positions that the next pass runs, and what they attend to."""
        settings, block, window = self.request.settings, self.blocks[0], range(len(self.ids))
        if self.cache_length and self._passes_in_block % (settings.cache_refresh or math.inf):
            # A shifted model predicts the block's first token from the position before it.
            start = max(block.start - self.model.backbone.shift, 0)
            window = range(start, block.stop if settings.cache == "dual" else len(self.ids))
        return window, (Span(range(len(window)), (range(len(self.ids)),)),)

    @property
    def masks(self) -> NDArray[np.int64]:
        """The positions still to fill in the current block."""
        block = self.blocks[0]
        return block.start + np.flatnonzero(self.ids[block.start : block.stop] == self.model.mask_id)

    @property
    def predicted(self) -> NDArray[np.int64]:
        """The positions whose tokens the next pass chooses."""
        return self.masks

    def segments(self) -> list[Segment]:
        window, spans = self.window()
        positions = np.arange(window.start, window.stop)
        rows = np.maximum(self.predicted - self.model.backbone.shift, 0) - window.start
        copies = [self.ids]
        if self.request.settings.guidance:
            copies.append(np.where(self._is_given, self.model.mask_id or 0, self.ids))
        return [Segment(ids[positions], positions, rows, spans, None, n * len(ids)) for n, ids in enumerate(copies)]

    def choose(self, logits: Tensor) -> Choice:
        if weight := self.request.settings.guidance:
            with_text, without = logits.float().chunk(2)
            logits = without + (1 + weight) * (with_text - without)
        return self.sampler(logits)

    def gaps(self) -> list[Gaps]:
        return [Gaps(self._answer_so_far(), (self.predicted - len(self.request.prompt)).tolist())]

    def shared_sampling(self) -> Any:
        is_plain = self.choose == MethodType(CanvasDecoder.choose, self) and not self.request.settings.guidance
        return self.sampler.shared() if is_plain else None

    def fill(self, choice: Choice) -> bool:
        """Write some of the tokens that were chosen for `predicted` into `ids`. Returns whether the block is done."""
        masks, settings = self.masks, self.request.settings
        quota = math.ceil(len(masks) / max(1, self._block_passes - self._passes_in_block)) if settings.steps else 1
        chosen = masks_to_fill(choice, settings, quota, self.request.rng)
        self.ids[masks[chosen]] = choice.tokens[chosen]
        return bool(chosen.all()) or self.fill_forced()

    def fill_forced(self) -> bool:
        """Write the block's tokens that a constraint forces. Returns whether that leaves the block no mask."""
        if not (constraint := self.request.constraint):
            return False
        for place, token in constraint.forced(self._answer_so_far()).items():
            self.ids[len(self.request.prompt) + place] = token
        return not len(self.masks)

    def update(self, choice: Choice) -> None:
        is_done = self.fill(choice)
        self._passes_in_block += 1
        self._passes_left -= 1
        if is_done and len(self.blocks) > 1:
            self.blocks.pop(0)
            self._open_block()
            self._skip_forced_blocks()
        while self._grows and self.model.mask_id not in self.ids[self.blocks[-1]] and self._finished() is None:
            blocks = self._blocks_from(len(self.ids))
            added = blocks[-1].stop - len(self.ids)
            self.ids = np.append(self.ids, np.full(added, self.model.mask_id))
            self._is_given = np.append(self._is_given, np.zeros(added, np.bool_))
            self._open_blocks(blocks)
        self.answer = self._finished()

    def progress(self) -> tuple[list[int], int]:
        canvas = self.ids[len(self.request.prompt) :][: self.request.length].tolist()
        return canvas, canvas.index(self.model.mask_id) if self.model.mask_id in canvas else len(canvas)

    def _answer_so_far(self) -> list[int]:
        """Up to the current block's end, with -1 for each mask."""
        answer = self.ids[len(self.request.prompt) : self.blocks[0].stop]
        return np.where(answer == self.model.mask_id, -1, answer).tolist()

    def _finished(self) -> list[int] | None:
        canvas, final = self.progress()
        has_ended = self.request.canvas is None and not self.model.stop_ids.isdisjoint(canvas[:final])
        return canvas[:final] if has_ended or final == (self.request.length if self._grows else len(canvas)) else None

    def _blocks_from(self, start: int) -> list[range]:
        """Up to the canvas's end, or as far as it grows at once."""
        settings, stop = self.request.settings, len(self.request.prompt) + self.request.length
        stop = min(stop, start + (settings.grow_by or 0)) if self._grows else stop
        size = settings.block_length or stop - start
        return [range(at, min(at + size, stop)) for at in range(start, stop, size)]

    def _open_blocks(self, blocks: list[range]) -> None:
        self._counts = {block: count for block in blocks if (count := int((~self._is_given[block]).sum()))}
        self.blocks = list(self._counts)  # those still to fill, the current one first
        self._passes_left = max(self.request.settings.steps or len(self.ids), len(self.blocks))
        self._open_block()
        self._skip_forced_blocks()

    def _skip_forced_blocks(self) -> None:
        while self.fill_forced() and len(self.blocks) > 1 and self._finished() is None:
            self.blocks.pop(0)
            self._open_block()

    def _open_block(self) -> None:
        """Give the block its share of the passes that are left."""
        counts = [self._counts[block] for block in self.blocks]
        share = round(self._passes_left * counts[0] / sum(counts))
        self._block_passes, self._passes_in_block = max(1, min(share, self._passes_left - len(counts) + 1)), 0


class BlockDecoder(CanvasDecoder):
    """For block-causal attention. Finished blocks never change, so caching them is exact."""

    supported_options: ClassVar[tuple[str, ...]] = _RULES

    @property
    def origin(self) -> int:
        """A position at which a block of attention starts."""
        return 0

    def plan_blocks(self) -> list[range]:
        if self.request.settings.block_length not in (None, size := self.model.block_size):
            raise LoraKitError(
                f"This backbone decodes in attention blocks of {size}. Set --block-size.", option="block_length"
            )
        return self.whole_blocks()

    def whole_blocks(self) -> list[range]:
        """From the prompt's end to that of the last block that the answer can reach: it was trained on whole ones."""
        start = len(self.request.prompt)
        stop = self._block_stop(start + self.request.length - 1)
        return self._blocks(start, min(stop, self.model.max_length or stop))

    def keeps_keys(self) -> bool:
        return self.model.supports_cache

    def window(self) -> tuple[range, tuple[Span, ...]]:
        # A shifted model predicts a block's first token from a cached position, which is then run again.
        first, last = np.maximum(self.predicted[[0, -1]] - self.model.backbone.shift, 0).tolist()
        start, stop = min(len(self.cached_ids), first), min(self._block_stop(last), len(self.ids))
        spans = (Span(block, (range(block.stop),)).moved(-start, 0) for block in self._blocks(start, stop))
        return range(start, stop), tuple(spans)

    def update(self, choice: Choice) -> None:
        if self.cache_length:  # that pass stored the final keys of the blocks before the current one
            self.cached_ids = self.ids[: self._block_start(self.blocks[0].start)].copy()
        super().update(choice)

    def reusable(self, known: int) -> int:
        return 0 if self.request.settings.guidance else self._block_start(known)

    def _block_start(self, position: int) -> int:
        return max(0, self._block_stop(position) - self.model.block_size)

    def _block_stop(self, position: int) -> int:
        return position + self.model.block_size - (position - self.origin) % self.model.block_size

    def _blocks(self, start: int, stop: int) -> list[range]:
        """These positions, cut where blocks of attention meet."""
        edges = start, *range(self._block_stop(start), stop, self.model.block_size), stop
        return list(itertools.starmap(range, itertools.pairwise(edges)))


def masks_to_fill(choice: Choice, settings: DecodeSettings, quota: int, rng: np.random.Generator) -> NDArray[np.bool_]:
    """[masks]: those that any rule accepts, and then others in `settings.order` until there are `quota`."""
    chosen = choice.probability > (settings.threshold or math.inf)
    if settings.entropy_threshold is not None:
        chosen |= choice.entropy <= settings.entropy_threshold
    if settings.factor:  # Wu et al., arXiv 2505.22618, algorithm 1
        ranked = np.argsort(-choice.probability, kind="stable")
        passing = np.flatnonzero((np.arange(len(ranked)) + 2) * (1 - choice.probability[ranked]) < settings.factor)
        chosen[ranked[: passing.max(initial=-1) + 1]] = True
    if (short := quota - int(chosen.sum())) > 0:
        rank = -choice.confidence if settings.order == "confidence" else np.arange(len(chosen))
        rank = rng.permutation(rank) if settings.order == "random" else rank
        chosen[np.argsort(np.where(chosen, np.inf, rank), kind="stable")[:short]] = True
    return chosen
