"""Changes how many tokens a base has rows for, in memory and in its checkpoint's terms."""

import re
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lora_kit.layers import PackedModel
from lora_kit.layers.weights import stored_name
from lora_kit.network.network import Network
from lora_kit.network.targets import TargetMap
from lora_kit.sources import Source, TensorInfo

_SIZE_KEY = re.compile(r"(\w+_)?(vocab|embedding)_size")


def resized(name: str, values: Tensor, targets: TargetMap) -> Tensor:
    """A base tensor at the targets' vocabulary size. A new token's row is the mean of the others."""
    size = targets.vocabulary_size
    if name in targets.token_buffers:  # [1, vocabulary], added to the logits
        return F.pad(values, (0, size - values.shape[1]))
    if name not in targets.token_tables:
        return values
    if len(values) >= size:
        return values[:size]
    mean = values.mean(0, keepdim=True, dtype=torch.float32).to(values.dtype)
    return torch.cat([values, mean.expand(size - len(values), *values.shape[1:])])


class ResizedSource(Source):
    """A checkpoint's tensors at the vocabulary size that its module has been given."""

    def __init__(self, source: Source, module: nn.Module, targets: TargetMap) -> None:
        self.name, self.config, self._source, self._targets = source.name, source.config, source, targets
        names = (*self._targets.token_tables, *self._targets.token_buffers)
        self._own_names = {stored: name for name in names if (stored := stored_name(module, source, name))}
        self._tensors = dict(source.tensors())
        for stored, name in self._own_names.items():
            shape = resized(name, torch.empty(self._tensors[stored].shape, device="meta"), self._targets).shape
            self._tensors[stored] = self._tensors[stored]._replace(shape=tuple(shape))

    def tensors(self) -> Mapping[str, TensorInfo]:
        return self._tensors

    def read(self, name: str) -> Tensor:
        return resized(self._own_names.get(name, name), self._source.read(name), self._targets)

    def is_floating_point(self, name: str) -> bool:
        return self._source.is_floating_point(name)


def resized_config(config: Mapping[str, Any], targets: TargetMap) -> dict[str, Any]:
    """A config.json with the targets' vocabulary size wherever it has the checkpoint's."""

    def replaced(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {inner: replaced(inner, item) for inner, item in value.items()}
        return targets.vocabulary_size if _SIZE_KEY.fullmatch(key) and value == targets.checkpoint_vocabulary else value

    changed = replaced("", dict(config))
    return changed | {"vocab_size": targets.vocabulary_size} if targets.is_resized and changed == config else changed


@torch.no_grad()
def resize_vocabulary(network: Network, size: int) -> None:
    """Grow or shrink the embedding and the head of a base that holds no adapter."""
    module: Any = network.module
    targets = network.targets.with_vocabulary(size)
    firsts = {targets.tied_to(name)[0] for name in targets.token_tables}
    tables = {n: nn.Parameter(resized(n, module.get_parameter(n), targets), requires_grad=False) for n in firsts}
    for name in targets.token_tables:
        path, _, leaf = name.rpartition(".")
        setattr(owner := module.get_submodule(path), leaf, tables[targets.tied_to(name)[0]])
        for attribute in {"num_embeddings", "out_features"} & vars(owner).keys():
            setattr(owner, attribute, size)
    for name in targets.token_buffers:
        setattr(module, name, resized(name, getattr(module, name), targets))
    if isinstance(module, PackedModel):
        module.config.checkpoint_config = resized_config(module.config.checkpoint_config, targets)
    elif hasattr(getattr(module, "config", None), "get_text_config"):
        module.config.get_text_config().vocab_size = size
    network.targets = targets
