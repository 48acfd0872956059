"""Products with a frozen weight, be it dense, quantised, or in a dtype that the device multiplies slowly."""

from collections.abc import Iterator

import torch
from torch import Tensor

from lora_kit.layers.nf4 import BLOCK, NF4Weight

Weight = Tensor | NF4Weight
_TILE = 1 << 22  # values converted at a time on a CPU, where a whole converted weight would fall out of the cache


def tiles(weight: Weight, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
    """The weight in `dtype`, in runs of its first dimension. Whole, unless it must be converted on a CPU."""
    count, each = weight.shape[0], weight.shape[1:].numel()
    if weight.device.type != "cpu" or (isinstance(weight, Tensor) and weight.dtype == dtype):
        step = count
    else:
        step = max(1, _TILE // each) if each % BLOCK == 0 else BLOCK * max(1, _TILE // each // BLOCK)
    for start in range(0, count, step):
        rows = slice(start, min(start + step, count))
        yield rows, weight[rows].to(dtype) if isinstance(weight, Tensor) else weight.dequantize(dtype, rows)


def multiply(x: Tensor, weight: Weight) -> Tensor:
    """x [tokens, inputs] times weight [outputs, inputs] transposed, in x's dtype."""
    output = x.new_empty(len(x), weight.shape[0])
    for rows, tile in tiles(weight, x.dtype):
        torch.mm(x, tile.T, out=output[:, rows])
    return output


def multiply_back(grad: Tensor, weight: Weight, total: Tensor | None = None) -> Tensor:
    """grad [tokens, outputs] times weight [outputs, inputs], added in place to `total` if there is one."""
    for rows, tile in tiles(weight, grad.dtype):
        total = grad[:, rows] @ tile if total is None else total.addmm_(grad[:, rows], tile)
    assert total is not None
    return total
