"""Estimates a run's peak memory on one device."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from lora_kit.builtin.planning.sizes import Sizes
from lora_kit.layers import NF4Weight, PackedAttention, Shape, chunk_rows

CUDA_CONTEXT = 600 << 20
USABLE = 0.9  # of the free memory, since the estimate can be a tenth short
_BUDGETS = (16384, 8192, 4096, 2048, 1024, 512)
_CPU_BUDGET = 2048


@dataclass(frozen=True, kw_only=True)
class Workload:
    """What decides a run's memory."""

    sizes: Sizes
    device: torch.device
    dtype: torch.dtype
    longest: int  # tokens in one sequence
    step_tokens: int  # in a large step
    token_budget: int
    checkpointing: bool = False
    quantized: bool = False
    parallel: str = "ddp"
    processes: int = 1
    tp_size: int = 1
    devices: int = 1  # of equal size, over which one process spreads the model
    is_supervised: bool = True  # so fsdp can split the head
    program: int = CUDA_CONTEXT  # bytes that the process has before it loads

    def replace(self, **changes: Any) -> "Workload":
        return dataclasses.replace(self, **changes)

    @property
    def pass_tokens(self) -> int:
        return max(self.longest, min(self.token_budget, self.step_tokens * self.tp_size // self.processes))

    @property
    def total(self) -> float:
        return sum(self.parts().values())

    def parts(self) -> dict[str, float]:
        """Bytes, by what they hold."""
        rounded = self.dtype.itemsize * (self.sizes.is_full and self.dtype.itemsize < 4)  # the copy that a pass uses
        trained = self.sizes.trained * (4 * 4 + rounded)  # weights, gradients and two moments
        of_weights, of_blocks = self._largest_shares()
        return {
            "program": self.program,
            "weights": self._weights() * of_weights,
            "adapter and optimiser": trained * of_weights,
            "activations": self._activations(of_blocks) + self._temporaries(),
        }

    def choices(self, given: Mapping[str, Any], recorded: Mapping[str, Any]) -> list["Workload"]:
        """For what the user left open, the fastest first. Checkpointing takes half as long again, so it comes last."""
        largest = recorded.get("token_budget", largest_budget(self.device, self.sizes.has_experts))
        smaller = (each for each in _BUDGETS if each < largest)
        budgets = [given["token_budget"]] if "token_budget" in given else [largest, *smaller]
        modes = [given["checkpointing"]] if "checkpointing" in given else [recorded.get("checkpointing", False), True]
        return [self.replace(token_budget=each, checkpointing=mode) for mode in modes for each in budgets]

    @property
    def _bytes_in_blocks(self) -> float:
        return 0.5 + 4 / NF4Weight.block if self.quantized else self.dtype.itemsize

    def _largest_shares(self) -> tuple[float, float]:
        """The most that one device has of the weights, and of the blocks. As in loading, no piece is divided."""
        sizes, each = self.sizes, self.dtype.itemsize
        if self.devices == 1:
            return 1, 1
        blocks = [size * self._bytes_in_blocks for size in sizes.blocks]
        pieces = np.array([sizes.embedding * each, *blocks, (sizes.head or sizes.embedding) * each])
        places = ((pieces.cumsum() - pieces / 2) / pieces.sum() * self.devices).astype(int)
        pieces[-1] = sizes.head * each  # a tied head lies with the embedding
        most_bytes, most_blocks = np.bincount(places, pieces).max(), np.bincount(places[1:-1]).max()
        return float(most_bytes / pieces.sum()), int(most_blocks) / len(blocks)

    def _weights(self) -> float:
        sizes, each, in_blocks = self.sizes, self.dtype.itemsize, self._bytes_in_blocks
        whole = sizes.embedding + sizes.head
        if self.parallel == "tp":
            return (sum(sizes.blocks) * in_blocks + whole * each) / self.tp_size + sizes.others * each
        if self.parallel != "fsdp" or self.processes == 1:
            return sum(sizes.blocks) * in_blocks + (whole + sizes.others) * each
        splits_head = self.is_supervised and sizes.shape is not None and not sizes.is_head_trained
        split = sizes.embedding * bool(sizes.head) + sizes.head * splits_head
        # FSDP runs one block while it gathers the next, which arrives in a buffer of its own.
        gathered = 2 * max(sizes.blocks, default=0)
        return ((sum(sizes.blocks) + split) / self.processes + gathered + whole - split + sizes.others) * each

    def _activations(self, share: float) -> float:
        sizes, each = self.sizes, self.dtype.itemsize
        blocks = [(own.whole + own.split / self.tp_size) * each + 4 * own.in_float32 for own in sizes.kept] or [0.0]
        # The backward pass through one block needs about twice again what that block kept.
        kept = len(blocks) * sizes.width * each * share + max(blocks) if self.checkpointing else sum(blocks) * share
        kept += 2 * max(blocks)
        logits = min(chunk_rows(sizes.vocabulary, self.device), self.pass_tokens) * sizes.vocabulary
        return kept * self.pass_tokens + 3 * 4 * logits

    def _temporaries(self) -> float:
        """Bytes that one step of a layer needs only while it runs: the largest of several kinds."""
        sizes = self.sizes
        return max(
            sizes.largest_stack * self.dtype.itemsize * (self.quantized and self.device.type != "cpu"),  # dequantised
            3 * 4 * sizes.largest_dora,  # the weight, the update and their sum in float32, for a norm
            self._block_attention(sizes.shape, sizes.block_size) if sizes.shape and sizes.block_size else 0,
        )

    def _block_attention(self, shape: Shape, block: int) -> float:
        """Bytes, where each block of a short example gets a copy of its keys."""
        size = self.dtype.itemsize
        keys = min(self.pass_tokens * self.longest / 2 / block, PackedAttention.gathered_keys)
        copies = 2 * keys * shape.key_heads * shape.head_size * (2 * size + 4)  # with their gradients
        if self.device.type != "cuda" or block < PackedAttention.smallest_block:
            return copies
        # flash-attn's backward pass: float32 sums with 128 spare queries a block, and key gradients for every head.
        queries = self.pass_tokens * (1 + 128 / block)
        return copies + (4 * queries + 2 * keys * size) * shape.heads * shape.head_size


def largest_budget(device: torch.device, has_experts: bool) -> int:
    """A CPU gains nothing from larger passes, unless their tokens are spread over experts."""
    return _BUDGETS[0] if device.type != "cpu" or has_experts else _CPU_BUDGET


def first_fitting(choices: list[Workload], room: float) -> int:
    """Failing that, the first of the smallest: a budget below the longest example is slower, and saves nothing."""
    totals = [each.total for each in choices]
    return next(at for at, total in enumerate(totals) if total <= max(room, min(totals)))
