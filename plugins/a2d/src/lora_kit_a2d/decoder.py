"""dllm's block decoder. It pads a prompt on the left, unseen, so that the answer starts a block."""

from typing import Any

from lora_kit import LoraKitError
from lora_kit.decoding import BlockDecoder, DecodingModel, Request


class AlignedDecoder(BlockDecoder):
    """Blocks count from the prompt's end, so the prompt's first block is the short one."""

    def __init__(self, model: DecodingModel, request: Request) -> None:
        super().__init__(model, request)
        self.cache_kind = self.origin % model.block_size  # the same tokens have other keys in other blocks

    @classmethod
    def check_supported(cls, model: DecodingModel, settings: Any) -> None:
        if model.pattern == "full":
            problem = "--decoder aligned works in blocks. Leave out either it or --full-attention."
            raise LoraKitError(problem, option="decoder")

    @property
    def origin(self) -> int:
        return len(self.request.prompt) if self.request.canvas is None else 0  # gaps are filled as in training

    def plan_blocks(self) -> list[range]:
        """The last one ends at the answer's limit."""
        *others, last = super().plan_blocks()
        return [*others, last[: len(self.request.prompt) + self.request.length - last.start]]
