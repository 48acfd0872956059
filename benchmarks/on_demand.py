"""python -m benchmarks.on_demand ARGUMENTS: `lora-kit`, for which a config file is a MODEL with random weights.

Each tensor is made when it is read, so a model can be measured that the disk has no room for.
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
from lora_kit.plugin import LoadRequest, hookimpl, register
from lora_kit.plugin.registry import registry
from lora_kit.sources import Source, TensorInfo

_POOL = 1_000_003  # values that every matrix repeats, since drawing them all would take longer than the steps


class RandomSource(Source):
    def __init__(self, path: Path) -> None:
        self.name, self.config, self._path = str(path), read_json(path), path
        self._pool = torch.randn(_POOL, generator=torch.Generator().manual_seed(0))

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
        pool = (self._pool.roll(named_seed(0, name) % _POOL) * shape[-1] ** -0.5).bfloat16()
        return pool.repeat(math.prod(shape) // _POOL + 1)[: math.prod(shape)].view(shape)


@hookimpl
def sources(path: Path, config: Mapping[str, Any]) -> Source | None:
    return RandomSource(path) if path.suffix == ".json" else None


if __name__ == "__main__":
    register(sys.modules[__name__], "on-demand")
    main(sys.argv[1:])
