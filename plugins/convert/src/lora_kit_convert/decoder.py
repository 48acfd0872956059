"""The decoder of causal-diffusion. One pass checks the last pass's drafts, and fills masks with the next ones.

A draft is accepted only if it is the token that the model draws at its place, with the random number that a token a
pass would use there. So the masks decide how many passes an answer takes, and nothing else.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lora_kit import LoraKitError
from lora_kit.decoding import AutoregressiveDecoder, DecodingModel, Gaps, Request
from lora_kit.layers import Segment
from lora_kit_convert.blocks import with_masks
from lora_kit_convert.options import LONGEST_BLOCK, USUAL_BLOCK

_LEAST_CHANCE = 0.1  # that a draft and all before it are accepted, for it to be checked
_LIKELY_END = 0.15  # the chance that acceptance ends at a place, for masks to follow it
_MOST_BLOCKS = 3  # in a pass
_LONGEST_PROMPT = 256  # that shares its pass with masks. Attention to blocks takes a mask of queries by keys


class Draft(NamedTuple):
    token: int
    probability: float


class Outcome(NamedTuple):
    """The model's token after the text and after each draft, [drafts + 1], and what fills the masks, [masks]."""

    tokens: Any
    probability: Any
    filled: Any
    filled_probability: Any


class CheckedDecoder(AutoregressiveDecoder):
    supported_options = ("block_length",)

    def __init__(self, model: DecodingModel, request: Request) -> None:
        super().__init__(model, request)
        self._size = request.settings.block_length or USUAL_BLOCK
        self._guesses: list[Draft] = []  # for the places after the text
        self._drafts: list[int] = []  # those of them that this pass checks
        self._blocks: dict[int, range] = {}  # this pass's masks, by the number of drafts before them
        self.cache_length += _MOST_BLOCKS * self._size * model.supports_cache

    @classmethod
    def check_supported(cls, model: DecodingModel, settings: Any) -> None:
        if (settings.block_length or 0) > LONGEST_BLOCK:
            raise LoraKitError(f"--block-length is over {LONGEST_BLOCK} masks. Lower it.", option="block_length")

    def segments(self) -> list[Segment]:
        self._plan()
        done, text = len(self.tokens), np.append(self.ids, np.array(self._drafts, dtype=np.int64))
        self.sampler.expect(range(done, done + len(self._drafts) + 1))
        rows, blocks = np.arange(len(self.ids) - 1, len(text)), list(self._blocks.values())
        assert self.model.mask_id is not None
        return [with_masks(text, rows, blocks, self.model.mask_id, len(self.cached_ids))]

    def _plan(self) -> None:
        """Check the likely drafts, and put masks where acceptance is likely to end."""
        room = self.request.length - len(self.tokens) - 1  # beside the token that every pass gives
        (self._drafts, ends), self._blocks = self._likely_drafts(room), {}
        if len(self.ids) - len(self.cached_ids) > _LONGEST_PROMPT:
            return
        for count in np.argsort(-ends, kind="stable")[:_MOST_BLOCKS].tolist():
            if ends[count] >= _LIKELY_END and (size := min(self._size, room - count - 1)) > 0:
                self._blocks[count] = range(len(self.ids) + count, len(self.ids) + count + size)

    def _likely_drafts(self, room: int) -> tuple[list[int], NDArray[np.float64]]:
        """Also [drafts + 1]: the chance that just so many are accepted, and the answer goes on."""
        drafts, chances, chance_of_stop = list[int](), [1.0], 0.0
        for token, probability in self._guesses[:room]:
            chance = chances[-1] * probability
            if token in self.model.stop_ids:  # the row before it finds an end, after which nothing is to be drafted
                chance_of_stop = chance
                break
            if chance < _LEAST_CHANCE:
                break
            drafts.append(token)
            chances.append(chance)
        return drafts, -np.diff(chances, append=chance_of_stop)

    def gaps(self) -> list[Gaps]:
        return self.draft_gaps(self._drafts)

    def choose(self, logits: Tensor) -> Outcome:
        choice, masks = self.sampler(logits[: len(self._drafts) + 1]), logits[len(self._drafts) + 1 :]
        probability, filled = masks.softmax(-1, dtype=torch.float32).max(-1)
        return Outcome(choice.tokens, choice.probability, filled, probability)

    def update(self, choice: Any) -> None:
        known, accepted = len(self.ids), self.accept(self._drafts, choice.tokens.tolist())
        self._guesses, forced = [], len(self.ids) - known - accepted - 1  # by a constraint, after this pass's token
        if accepted in self._blocks:
            before = itertools.takewhile(lambda count: count != accepted, self._blocks)
            first = sum(len(self._blocks[count]) for count in before)  # its mask stands for this pass's token
            own = slice(first + forced, first + len(self._blocks[accepted]))
            self._guesses = list(map(Draft, choice.filled[own].tolist(), choice.filled_probability[own].tolist()))
