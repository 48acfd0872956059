"""The fastest way that each device has to multiply few rows by a frozen weight."""

import functools
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from lora_kit.layers.nf4 import BLOCK, NF4Weight
from lora_kit.layers.onednn import PackedWeights, swapped_product
from lora_kit.layers.products import FEW_ROWS, InParts, Weight, multiply
from lora_kit.layers.trials import problem_with, random_inputs

_SWAPPED_ROWS = 64  # beyond these, swapping roles with the weight gains nothing
Products = Callable[[Tensor], Sequence[Tensor]]


class FewRows:
    """A model's choices, and the weights that it has packed."""

    def __init__(self) -> None:
        self.fuses_nf4 = self.swaps = False
        self.packed: PackedWeights | None = None

    @property
    def version(self) -> int | None:
        """Whenever it changes, ask for the products again."""
        return self.packed.version if self.packed else None

    def product(self, weights: Sequence[Weight], biases: Sequence[Tensor | None], dtype: torch.dtype) -> Products:
        """A function from x [tokens, inputs] in `dtype` to its product with each weight, plus that one's bias."""
        dense = [weight for weight in weights if isinstance(weight, Tensor) and weight.dtype == dtype]
        if self.packed and len(dense) == len(weights) and (joined := self.packed.product(dense, biases)):
            return joined
        each = [self._alone(weight, bias, dtype) for weight, bias in zip(weights, biases, strict=True)]
        return lambda x: [product(x) for product in each]

    def _alone(self, weight: Weight, bias: Tensor | None, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
        if isinstance(weight, NF4Weight) and self.fuses_nf4 and weight.shape[1] % BLOCK == 0:
            return functools.partial(weight.multiply, bias=bias)
        if isinstance(weight, NF4Weight) or weight.dtype != dtype:
            return functools.partial(multiply, weight=weight, bias=bias)
        if not weight.is_cpu or dtype != torch.float32:
            return lambda x: F.linear(x, weight, bias)
        in_parts = InParts(weight) if torch.get_num_threads() > 1 else None
        swapped = swapped_product(weight, bias) if self.swaps else None

        def product(x: Tensor) -> Tensor:
            if swapped and 1 < x.shape[0] <= _SWAPPED_ROWS:
                return swapped(x)
            if x.shape[0] > FEW_ROWS or not in_parts:
                return F.linear(x, weight, bias)
            return in_parts(x) if bias is None else in_parts(x).add_(bias)

        return product


def try_fused_nf4(device: torch.device, dtype: torch.dtype) -> str | None:
    """What is wrong with it on this device, if anything. bitsandbytes has one kernel for single rows, and others."""
    x, matrix = random_inputs(device, dtype, (41, 1024), (1024, 1024))
    (weight := NF4Weight(tuple(matrix.shape), dtype, device)).store(matrix)
    return problem_with(
        lambda x: torch.cat([weight.multiply(rows) for rows in x.split([1, 8, 32])]),
        lambda x: multiply(x, weight),
        [x],
        backward=False,
    )
