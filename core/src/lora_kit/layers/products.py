"""Products with a frozen weight, be it dense, quantised, or in a dtype that the device multiplies slowly."""

import itertools
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from lora_kit.layers.nf4 import BLOCK, NF4Weight

Weight = Tensor | NF4Weight
_FEW_TOKENS = range(16, 34)  # as in decoding one block, where oneDNN is a quarter faster than the default product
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
        if len(x) in _FEW_TOKENS and x.dtype == torch.float32 and torch.backends.mkldnn.is_available():
            output[:, rows] = torch.ops.mkldnn._linear_pointwise(x, tile, None, "none", [], "")  # noqa: SLF001
        else:
            torch.mm(x, tile.T, out=output[:, rows])
    return output if bias is None else output.add_(bias)


def multiply_back(grad: Tensor, weight: Weight, total: Tensor | None = None) -> Tensor:
    """grad [tokens, outputs] times weight [outputs, inputs], added in place to `total` if there is one."""
    for rows, tile in tiles(weight, grad.dtype):
        total = grad[:, rows] @ tile if total is None else total.addmm_(grad[:, rows], tile)
    assert total is not None
    return total
