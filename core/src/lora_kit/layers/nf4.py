"""Frozen weights in bitsandbytes' 4-bit NormalFloat (Dettmers et al., arXiv 2305.14314).

Only its functions are used. Its layers repack their weights after an evaluation pass on some
CPUs, after which their gradients are wrong.
"""

import contextlib
import functools
import logging
import math
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lora_kit.common import LoraKitError, import_extra

BLOCK = 64  # values that share a scale


@contextlib.contextmanager
def _without_hub_kernels() -> Iterator[None]:
    """On some CPUs, importing bitsandbytes downloads and runs a kernel that we never call, through `kernels`."""
    logger, before = logging.getLogger("bitsandbytes.backends.cpu.ops"), sys.modules.get("kernels")
    sys.modules["kernels"], logger.disabled = None, True  # type: ignore[assignment]
    try:
        yield
    finally:
        logger.disabled = False
        del sys.modules["kernels"]
        sys.modules.update({"kernels": before} if before else {})


class NF4Weight(nn.Module):
    """Stands in for a weight of shape [..., outputs, inputs]."""

    requires_grad = False
    block = BLOCK
    """How many values share a scale."""
    packed: Tensor  # [values / 2], uint8
    scales: Tensor  # [values / BLOCK], float32

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        if math.prod(shape[-2:]) % BLOCK:
            raise LoraKitError(
                f"A {list(shape[-2:])} matrix is no whole number of {BLOCK}-value blocks. Drop --quantize."
            )
        self.shape, self.dtype = torch.Size(shape), dtype
        self.register_buffer("packed", torch.empty(self.numel() // 2, dtype=torch.uint8, device=device))
        self.register_buffer("scales", torch.empty(self.numel() // BLOCK, dtype=torch.float32, device=device))
        self.require()

    @staticmethod
    def require() -> Any:
        """bitsandbytes' functions, or an error that says how to install it."""
        if sys.modules.get("bitsandbytes") is None:
            with _without_hub_kernels():
                import_extra("bitsandbytes", "--quantize nf4")
        return sys.modules["bitsandbytes"].functional

    @property
    def device(self) -> torch.device:
        return self.packed.device

    def numel(self) -> int:
        return self.shape.numel()

    def code(self) -> Tensor:
        """The 16 values that four bits stand for, in float32 on its device."""
        return _code(self.device)

    def store(self, matrix: Tensor, index: int = 0) -> None:
        """Quantise matrix number `index` of the stack, a piece at a time."""
        start = index * matrix.numel()
        for piece in matrix.flatten().split(BLOCK << 14):
            packed, state = self.require().quantize_4bit(piece.to(self.device), blocksize=BLOCK, quant_type="nf4")
            stop = start + len(piece)
            self.packed[start // 2 : stop // 2] = packed.flatten()
            self.scales[start // BLOCK : stop // BLOCK] = state.absmax
            start = stop

    def multiply(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """x [tokens, inputs] -> [tokens, outputs]. For few rows, a GPU then never writes the weight out."""
        return torch.ops.bitsandbytes.gemm_4bit.default(
            x, self.packed[:, None], self.shape, self.scales, BLOCK, "nf4", bias
        )

    def dequantize(self, dtype: torch.dtype, rows: slice = slice(None)) -> Tensor:
        """Rows of the first dimension, starting at a whole block."""
        first, last, _ = rows.indices(self.shape[0])
        start, stop = first * self.shape[1:].numel(), last * self.shape[1:].numel()
        functions = self.require()
        state = functions.QuantState(
            absmax=self.scales[start // BLOCK : stop // BLOCK],
            shape=torch.Size([(stop - start) // BLOCK, BLOCK]),
            code=self.code(),
            blocksize=BLOCK,
            quant_type="nf4",
            dtype=dtype,
        )
        values = functions.dequantize_4bit(self.packed[start // 2 : stop // 2, None], state)
        return values.view(last - first, *self.shape[1:])


@functools.cache
def _code(device: torch.device) -> Tensor:
    return NF4Weight.require().get_4bit_type("nf4", device="cpu").to(device)
