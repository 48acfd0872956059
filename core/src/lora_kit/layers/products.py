"""Products with a frozen weight, be it dense, quantised, or in a dtype that the device multiplies slowly."""

import itertools
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from lora_kit.layers.nf4 import BLOCK, NF4Weight

Weight = Tensor | NF4Weight
FEW_ROWS = 128
_TILE = 1 << 22  # values converted at a time on a CPU, where a whole converted weight would fall out of the cache


def tiles(
    weight: Weight, dtype: torch.dtype, wanted: Callable[[int], bool] | None = None
) -> Iterator[tuple[slice, Tensor]]:
    """The weight in `dtype`, in runs of its first dimension. Whole, unless it must be converted on a CPU.

    Of a stack of matrices, only those that are `wanted`.
    """
    count, each = weight.shape[0], weight.shape[1:].numel()
    if weight.device.type != "cpu" or (isinstance(weight, Tensor) and weight.dtype == dtype):
        step = count
    else:
        step = max(1, _TILE // each) if each % BLOCK == 0 else BLOCK * max(1, _TILE // each // BLOCK)
    runs = [list(run) for keep, run in itertools.groupby(range(count), wanted) if keep] if wanted else [[0, count - 1]]
    for run in runs:
        for start in range(run[0], run[-1] + 1, step):
            rows = slice(start, min(start + step, run[-1] + 1))
            yield rows, weight[rows].to(dtype) if isinstance(weight, Tensor) else weight.dequantize(dtype, rows)


def multiply(x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
    """x [tokens, inputs] times weight [outputs, inputs] transposed, plus bias [outputs], in x's dtype."""
    if not x.is_cpu:
        return F.linear(x, next(tiles(weight, x.dtype))[1], bias)
    output = x.new_empty(len(x), weight.shape[0])
    for rows, tile in tiles(weight, x.dtype):
        if len(x) <= FEW_ROWS and x.dtype == torch.float32:
            output[:, rows] = InParts(tile)(x)
        else:
            torch.mm(x, tile.T, out=output[:, rows])
    return output if bias is None else output.add_(bias)


class InParts:
    """A weight as a part for each thread. A CPU's float32 product shares few rows badly, and one row not at all."""

    def __init__(self, weight: Tensor) -> None:
        outputs = len(weight)
        self._count = min(torch.get_num_threads(), outputs)
        even, self._rest = weight.split_with_sizes((outputs - outputs % self._count, outputs % self._count))
        self._parts, self._is_even = even.unflatten(0, (self._count, -1)).mT, outputs % self._count == 0

    def __call__(self, x: Tensor) -> Tensor:
        """[tokens, inputs] -> [tokens, outputs]"""
        y = torch.bmm(x.expand(self._count, -1, -1), self._parts)  # [parts, tokens, outputs / parts]
        if x.shape[0] == 1 and self._is_even:
            return y.view(1, -1)
        return torch.cat(y.unbind() if self._is_even else (*y.unbind(), F.linear(x, self._rest)), 1)


def multiply_back(grad: Tensor, weight: Weight, total: Tensor | None = None) -> Tensor:
    """grad [tokens, outputs] times weight [outputs, inputs], added in place to `total` if there is one."""
    for rows, tile in tiles(weight, grad.dtype):
        total = grad[:, rows] @ tile if total is None else total.addmm_(grad[:, rows], tile)
    assert total is not None
    return total
