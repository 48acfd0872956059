"""python -m benchmarks.on_demand ARGUMENTS: `lora-kit`, for which a config file is a MODEL with random weights.

Each tensor is made when it is read, so a model can be measured that the disk has no room for. Its values repeat,
so NF4 quantises one period and repeats that: the same codes in the same memory, in a small part of the time.
"""

import functools
import math
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lora_kit.cli.app import main
from lora_kit.common import named_seed, read_json
from lora_kit.layers.nf4 import BLOCK, NF4Weight
from lora_kit.plugin import LoadRequest, hookimpl, register
from lora_kit.plugin.registry import registry
from lora_kit.sources import Source, TensorInfo

_PERIOD = 1009 * BLOCK  # a prime number of blocks, so that neighbouring rows differ
_store = NF4Weight.store


class RandomSource(Source):
    def __init__(self, path: Path) -> None:
        self.name, self.config, self._path = str(path), read_json(path), path
        self._pool = torch.randn(_PERIOD, generator=torch.Generator().manual_seed(0))

    def tensors(self) -> Mapping[str, TensorInfo]:
        return self._tensors

    @functools.cached_property
    def _tensors(self) -> dict[str, TensorInfo]:
        request = LoadRequest(source=self, dtype=torch.bfloat16, device=torch.device("meta"))
        module = registry().detect(self.config, self.name).ask("load", request=request).module
        first_names = {id(tensor): name for name, tensor in reversed(module.state_dict(keep_vars=True).items())}
        state = module.state_dict()
        return {name: TensorInfo(tuple(state[name].shape), self._path) for name in first_names.values()}

    def is_floating_point(self, name: str) -> bool:
        return True

    def read(self, name: str) -> Tensor:
        shape = self._tensors[name].shape
        if len(shape) < 2:
            return torch.ones(shape, dtype=torch.bfloat16)
        pool = (self._pool.roll(named_seed(0, name) % _PERIOD) * shape[-1] ** -0.5).bfloat16()
        return _repeated(pool, math.prod(shape)).view(shape)


def _repeated(values: Tensor, count: int) -> Tensor:
    return values.repeat(-(-count // len(values)))[:count]


def store_repeating(weight: NF4Weight, matrix: Tensor, index: int = 0) -> None:
    first = matrix.flatten()[:_PERIOD].view(-1, BLOCK)
    _store(period := NF4Weight(tuple(first.shape), weight.dtype, weight.device), first)
    for whole, part, count in (
        (weight.packed, period.packed, matrix.numel() // 2),
        (weight.scales, period.scales, matrix.numel() // BLOCK),
    ):
        whole[index * count : (index + 1) * count] = _repeated(part, count)


@hookimpl
def sources(path: Path, config: Mapping[str, Any]) -> Source | None:
    return RandomSource(path) if path.suffix == ".json" else None


if __name__ == "__main__":
    NF4Weight.store = store_repeating  # type: ignore[method-assign,assignment]
    register(sys.modules[__name__], "on-demand")
    main(sys.argv[1:])
