"""Fast-dLLM v2's decoder, which fills a block from left to right, a sub-block at a time."""

import itertools
from typing import Any

from lora_kit import LoraKitError
from lora_kit.decoding import BlockDecoder, DecodingModel

_SUB_BLOCK = 8


class SubBlockDecoder(BlockDecoder):
    """A pass still runs the whole block. A block's first token comes from the pass that caches the block before it."""

    @classmethod
    def check_supported(cls, model: DecodingModel, settings: Any) -> None:
        if model.pattern == "full":
            problem = "--decoder sub-blocks works within blocks. Leave out either it or --full-attention."
            raise LoraKitError(problem, option="decoder")
        if (settings.block_length or 0) > model.block_size:
            problem = f"Here --block-length is that of a sub-block, so at most {model.block_size}. Lower it."
            raise LoraKitError(problem, option="block_length")

    def plan_blocks(self) -> list[range]:
        size, length = self.model.block_size, self.request.settings.block_length or _SUB_BLOCK
        parts: list[range] = []
        for block in self.whole_blocks():
            starts = [at for at in block if at == block.start or at % size == 1 or at % size % length == 0]
            parts += itertools.starmap(range, itertools.pairwise([*starts, block.stop]))
        return parts
