"""Products with the two matrices that have a row for each token: the head and the embedding."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor

from lora_kit.common.devices import product_dtype, to_device
from lora_kit.layers import chunked_cross_entropy, elementwise
from lora_kit.layers.buckets import bucket_size
from lora_kit.layers.linear import frozen_projection
from lora_kit.layers.projection import has_hooks, lean, project
from lora_kit.network.network import Network

_EMBEDDING_ROWS = 1 << 14  # that `soft_embeddings` copies at a time


def all_logits(network: Network, states: Tensor) -> Tensor:
    """[rows, width] -> [rows, vocabulary]"""
    head, count = network.module.get_submodule(network.targets.head), len(states)
    states, path = states.to(_device(network)), lean.get()
    if network.needs_shape_buckets and states.dim() == 2 and (spare := bucket_size(count) - count):
        states = F.pad(states, (0, 0, 0, spare))
    logits = project(states, head)[0] if path and not path.is_observed else head(states)
    logits = logits if len(logits) == count else logits[:count]
    return network.loaded.adjust_logits(logits) if network.loaded.adjust_logits else logits


def token_logits(network: Network, states: Tensor, tokens: ArrayLike) -> Tensor:
    """[rows, width] -> [rows, tokens]"""
    wanted = to_device(torch.as_tensor(tokens, dtype=torch.int64), _device(network))
    head: Any = network.module.get_submodule(network.targets.head)
    whole = head.projection() if hasattr(head, "projection") else frozen_projection(head)
    is_plain = not has_hooks(head) and not network.loaded.adjust_logits
    if whole is None or whole.split or not isinstance(whole.weight, Tensor) or not is_plain:
        return torch.cat([all_logits(network, chunk)[:, wanted] for chunk in states.split(network.head_rows)])
    states = states.to(_device(network))
    logits = F.linear(states, whole.weight[wanted], None if whole.bias is None else whole.bias[wanted])
    if whole.factors:
        a, b = whole.factors
        logits = logits + (whole.scale * (states.to(a.dtype) @ a.T) @ b[wanted].T).to(logits.dtype)
    return logits


def cross_entropy(network: Network, states: Tensor, targets: ArrayLike, recompute: Mapping[str, Any]) -> Tensor:
    """[rows, width] and [rows] -> [rows]"""
    trained = any(p.requires_grad for p in network.module.get_submodule(network.targets.head).parameters())
    wanted = to_device(torch.as_tensor(targets, dtype=torch.int64), _device(network))
    options = {"rows": network.head_rows, "head_is_frozen": not trained, **recompute}
    with elementwise.using(network.kernels.steps):
        return chunked_cross_entropy(
            states.to(_device(network)), wanted, functools.partial(all_logits, network), **options
        )


def soft_embeddings(network: Network, probabilities: Tensor) -> Tensor:
    """[rows, vocabulary] -> [rows, width]"""
    embedding = network.module.get_submodule(network.targets.embedding)  # called, so that any adapter or split applies
    total = torch.zeros(len(probabilities), network.width, device=network.device)
    for ids in torch.arange(network.targets.vocabulary_size, device=network.device).split(_EMBEDDING_ROWS):
        table = embedding(ids)
        dtype = product_dtype(table)
        total += probabilities.to(network.device).index_select(1, ids).to(dtype) @ table.to(dtype)
    return total.to(network.dtype)


def _device(network: Network) -> torch.device:
    return network.weight_of(network.targets.head).device
