"""Changes how many tokens a base has rows for, in memory and in its checkpoint's terms."""

import re
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lora_kit.adapters.live import Adapters
from lora_kit.adapters.sites import SiteMap
from lora_kit.layers import PackedModel
from lora_kit.layers.weights import stored_name
from lora_kit.sources import Source, TensorInfo

_SIZE_KEY = re.compile(r"(\w+_)?(vocab|embedding)_size")


def resized(name: str, values: Tensor, sites: SiteMap) -> Tensor:
    """A base tensor at the sites' vocabulary size. A new token's row is the mean of the others."""
    size = sites.vocabulary_size
    if name in sites.token_buffers:  # [1, vocabulary], added to the logits
        return F.pad(values, (0, size - values.shape[1]))
    if name not in sites.token_tables:
        return values
    if len(values) >= size:
        return values[:size]
    mean = values.mean(0, keepdim=True, dtype=torch.float32).to(values.dtype)
    return torch.cat([values, mean.expand(size - len(values), *values.shape[1:])])


class ResizedSource(Source):
    """A checkpoint's tensors at the vocabulary size that its module has been given."""

    def __init__(self, source: Source, adapters: Adapters) -> None:
        self.name, self.config, self._source, self._sites = source.name, source.config, source, adapters.sites
        names = (*self._sites.token_tables, *self._sites.token_buffers)
        self._own_names = {stored: name for name in names if (stored := stored_name(adapters.module, source, name))}
        self._tensors = dict(source.tensors())
        for stored, name in self._own_names.items():
            shape = resized(name, torch.empty(self._tensors[stored].shape, device="meta"), self._sites).shape
            self._tensors[stored] = self._tensors[stored]._replace(shape=tuple(shape))

    def tensors(self) -> Mapping[str, TensorInfo]:
        return self._tensors

    def read(self, name: str) -> Tensor:
        return resized(self._own_names.get(name, name), self._source.read(name), self._sites)

    def is_floating_point(self, name: str) -> bool:
        return self._source.is_floating_point(name)


def resized_config(config: Mapping[str, Any], sites: SiteMap) -> dict[str, Any]:
    """A config.json with the sites' vocabulary size wherever it has the checkpoint's."""

    def replaced(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {inner: replaced(inner, item) for inner, item in value.items()}
        return sites.vocabulary_size if _SIZE_KEY.fullmatch(key) and value == sites.checkpoint_vocabulary else value

    changed = replaced("", dict(config))
    return changed | {"vocab_size": sites.vocabulary_size} if sites.is_resized and changed == config else changed


@torch.no_grad()
def resize_vocabulary(adapters: Adapters, size: int) -> None:
    """Grow or shrink the embedding and the head of a base that holds no adapter."""
    assert not adapters.layouts
    module: Any = adapters.module
    sites = adapters.sites.with_vocabulary(size)
    firsts = {sites.tied_to(name)[0] for name in sites.token_tables}
    tables = {n: nn.Parameter(resized(n, adapters.base_tensor(n), sites), requires_grad=False) for n in firsts}
    for name in sites.token_tables:
        owner, leaf = adapters.owner(name)
        setattr(owner, leaf, tables[sites.tied_to(name)[0]])
        for attribute in {"num_embeddings", "out_features"} & vars(owner).keys():
            setattr(owner, attribute, size)
    for name in sites.token_buffers:
        setattr(module, name, resized(name, getattr(module, name), sites))
    if isinstance(module, PackedModel):
        module._source_config = resized_config(module._source_config, sites)
    elif hasattr(getattr(module, "config", None), "get_text_config"):
        module.config.get_text_config().vocab_size = size
    adapters.sites = sites
