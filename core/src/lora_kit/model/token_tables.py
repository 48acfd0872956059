"""Products with the two matrices that have a row for each token: the head and the embedding."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor

from lora_kit.common.devices import product_dtype, to_device
from lora_kit.layers import chunked_cross_entropy, elementwise
from lora_kit.layers.linear import frozen_projection
from lora_kit.layers.projection import has_hooks
from lora_kit.layers.usual_sizes import usual_size
from lora_kit.model.passes import recompute_options

if TYPE_CHECKING:
    from lora_kit.model.model import Model

_EMBEDDING_ROWS = 1 << 14  # that `soft_embeddings` copies at a time


def all_logits(model: Model, states: Tensor) -> Tensor:
    """[rows, width] -> [rows, vocabulary]"""
    head, count = model.module.get_submodule(model._sites.head), len(states)
    if model._wants_usual_sizes and states.dim() == 2 and (spare := usual_size(count) - count):
        logits = head(F.pad(states.to(model._head_device), (0, 0, 0, spare)))[:count]
    else:
        logits = head(states.to(model._head_device))
    return model._loaded.adjust_logits(logits) if model._loaded.adjust_logits else logits


def token_logits(model: Model, states: Tensor, tokens: ArrayLike) -> Tensor:
    """[rows, width] -> [rows, tokens]"""
    wanted = to_device(torch.as_tensor(tokens, dtype=torch.int64), model._head_device)
    head: Any = model.module.get_submodule(model._sites.head)
    whole = head.projection() if hasattr(head, "projection") else frozen_projection(head)
    is_plain = not has_hooks(head) and not model._loaded.adjust_logits
    if whole is None or whole.split or not isinstance(whole.weight, Tensor) or not is_plain:
        return torch.cat([model.head(chunk)[:, wanted] for chunk in states.split(model._head_rows)])
    states = states.to(model._head_device)
    logits = F.linear(states, whole.weight[wanted], None if whole.bias is None else whole.bias[wanted])
    if whole.factors:
        a, b = whole.factors
        logits = logits + (whole.scale * (states.to(a.dtype) @ a.T) @ b[wanted].T).to(logits.dtype)
    return logits


def cross_entropy(model: Model, states: Tensor, targets: ArrayLike) -> Tensor:
    """[rows, width] and [rows] -> [rows]"""
    trained = any(p.requires_grad for p in model.module.get_submodule(model._sites.head).parameters())
    wanted = to_device(torch.as_tensor(targets, dtype=torch.int64), model._head_device)
    options = {"rows": model._head_rows, "head_is_frozen": not trained, **recompute_options(model)}
    with elementwise.using(model._kernels):
        return chunked_cross_entropy(states.to(model._head_device), wanted, model.head, **options)


def soft_embeddings(model: Model, probabilities: Tensor) -> Tensor:
    """[rows, vocabulary] -> [rows, width]"""
    embedding = model.module.get_submodule(model._sites.embedding)  # called, so that any adapter or split applies
    total = torch.zeros(len(probabilities), model.width, device=model.device)
    for ids in torch.arange(model.vocabulary_size, device=model.device).split(_EMBEDDING_ROWS):
        table = embedding(ids)
        dtype = product_dtype(table)
        total += probabilities.to(model.device).index_select(1, ids).to(dtype) @ table.to(dtype)
    return total.to(model.dtype)
