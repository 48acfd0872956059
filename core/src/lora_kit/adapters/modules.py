"""The modules that carry adapters. Each can hold several, and applies the one that `select` names.

A linear layer also applies the pass's stacked adapters, each to its own tokens.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from peft import LoraConfig
from peft.tuners import lora
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from lora_kit.adapters.layout import AdaptedModule, AdapterLayout
from lora_kit.adapters.overlays import by_expert
from lora_kit.common.devices import product_dtype
from lora_kit.layers import Projection
from lora_kit.layers.experts import GroupedLinear
from lora_kit.layers.linear import SplitLinear, frozen_projection
from lora_kit.layers.projection import apply_projection, has_hooks, lean
from lora_kit.layers.stacking import current_stack


class _PeftLayer(lora.LoraLayer):
    """Manages a PEFT layer's adapters without `set_adapter`, which would change what is frozen."""

    active_adapter: Sequence[str] = ()  # in place of PEFT's property, which its layers read

    def select(self, name: str | None) -> None:
        object.__setattr__(self, "active_adapter", [name] if name and name in self.r else [])  # a module's is slow

    def holds(self) -> set[str]:
        return set(self.r)

    def drop(self, name: str) -> None:
        for attribute in (*self.adapter_layer_names, *self.other_param_names, "lora_variant", "use_dora", "use_rslora"):
            if name in (held := getattr(self, attribute)):
                del held[name]

    def put(self, name: str, parameters: list[nn.Parameter]) -> None:
        raise NotImplementedError


class LoraLinear(_PeftLayer, lora.Linear):
    """PEFT's layer, with its parameters, names and results, on the fused path wherever that can express it."""

    def put(self, name: str, parameters: list[nn.Parameter]) -> None:
        for holder, parameter in zip((self.lora_A, self.lora_B, self.lora_magnitude_vector), parameters, strict=False):
            holder[name].weight = parameter

    def get(self, name: str) -> list[Tensor]:
        return [held[name].weight for held in (self.lora_A, self.lora_B, self.lora_magnitude_vector) if name in held]

    def projection(self) -> Projection | None:
        if path := lean.get():
            path.note_bypass()
        own, stack = self._with_active(), current_stack.get()
        if own is None or stack is None or self.r.keys().isdisjoint(stack.names):
            return own
        if not stack.is_whole or own.dropout or not (top := self.projection_with(stack.names[0])):
            return None
        if not own.factors:
            return top
        a, b = [p.factors[0] for p in (own, top)], [p.factors[1] * p.scale for p in (own, top)]
        return own._replace(factors=(torch.cat(a), torch.cat(b, dim=1)), scale=1.0)

    def _with_active(self) -> Projection | None:
        return self.projection_with(self.active_adapter[0] if self.active_adapter else None)

    def projection_with(self, name: str | None) -> Projection | None:
        base = None if has_hooks(self.base_layer) else frozen_projection(self.base_layer)
        if base is None or name is None or name not in self.r:
            return base
        if name in self.lora_variant:
            return None
        (a, b), dropout = self.get(name), self.lora_dropout[name]
        rate = dropout.p if dropout.training and isinstance(dropout, nn.Dropout) else 0.0
        factors = base.split.factors(a, b) if base.split else (a, b)
        return base._replace(factors=factors, scale=self.scaling[name], dropout=rate)

    def forward(self, x: Tensor) -> Tensor:
        if (path := lean.get()) and (output := path.forward(self, x)) is not None:
            return output
        if projection := self.projection():
            return apply_projection(projection, x)
        if projection := self._with_active():
            output = apply_projection(projection, x)
        elif isinstance(self.base_layer, SplitLinear) and self.active_adapter:
            output = self.base_layer(x) + self._update(self.active_adapter[0], x)
        else:
            output = lora.Linear.forward(self, x)
        if stack := current_stack.get():
            rows = x.reshape(-1, x.shape[-1])
            for name in (name for name in stack.names if name in self.r):
                output = output + self._update(name, rows, stack.without(name, rows)).view(output.shape)
        return output

    def _update(self, name: str, x: Tensor, left_out: Tensor | None = None) -> Tensor:
        """What an adapter adds for x [tokens, inputs], with zeros for the tokens that are `left_out`."""
        split = self.base_layer.split if isinstance(self.base_layer, SplitLinear) else None
        a, b = split.factors(*self.get(name)) if split else self.get(name)
        low = self.lora_dropout[name]((split.enter(x) if split else x).to(a.dtype)) @ a.T
        update = ((low if left_out is None else low.masked_fill(left_out, 0)) @ b.T * self.scaling[name]).to(x.dtype)
        return split.leave(update) if split else update


class LoraEmbedding(_PeftLayer, lora.Embedding):
    def put(self, name: str, parameters: list[nn.Parameter]) -> None:
        self.lora_embedding_A[name], self.lora_embedding_B[name] = parameters

    def get(self, name: str) -> list[Tensor]:
        return [self.lora_embedding_A[name], self.lora_embedding_B[name]]


def with_lora(layer: Any, name: str, module: AdaptedModule, layout: AdapterLayout) -> LoraLinear | LoraEmbedding:
    """The layer, wrapped unless it already is, with room for one more adapter."""
    base = layer.base_layer if isinstance(layer, _PeftLayer) else layer
    config = LoraConfig(
        lora_dropout=module.dropout,
        use_rslora=layout.rslora,
        use_dora=layout.dora,
        fan_in_fan_out=isinstance(base, Conv1D),
    )
    arguments = {"r": module.rank, "lora_alpha": module.alpha, "config": config}
    if base is not layer:
        layer.update_layer(name, **arguments)
        return layer
    return (LoraEmbedding if isinstance(base, nn.Embedding) else LoraLinear)(base, name, **arguments)


class _ExpertFactors(nn.Module):
    """One adapter's factors for a stack of experts.

    Experts of a lower rank, or with no adapter, are padded with zeros in both A and B, which get no gradient.
    """

    scaling: Tensor  # [experts, 1, 1]

    def __init__(self, base: GroupedLinear, experts: Mapping[int, AdaptedModule]) -> None:
        super().__init__()
        (count, outputs, inputs), self._split = base.shape, base.split
        first, device = next(iter(experts.values())), base.weight.device
        rank, dtype = max(module.rank for module in experts.values()), getattr(torch, first.dtype)
        self.ranks = {expert: module.rank for expert, module in experts.items()}
        self.dropout = nn.Dropout(first.dropout)
        self.a = nn.Parameter(torch.zeros(count, rank, inputs, dtype=dtype, device=device))
        self.b = nn.Parameter(torch.zeros(count, outputs, rank, dtype=dtype, device=device))
        scalings = [experts[expert].scaling if expert in experts else 0.0 for expert in range(count)]
        self.register_buffer("scaling", torch.tensor(scalings, device=device)[:, None, None], persistent=False)

    def stacks(self) -> tuple[Tensor, Tensor]:
        """A [experts, rank, inputs] and B [experts, outputs, rank]."""
        return self.a, self.b

    def forward(self, x: Tensor, ends: Tensor, product: Callable[..., Tensor]) -> Tensor:
        dtype, spare = product_dtype(x), -self.a.shape[1] % 8  # grouped products want a multiple of 8
        a, b = self._split.factors(*self.stacks()) if self._split else self.stacks()
        a, b = F.pad(a * self.scaling, (0, 0, 0, spare)).to(dtype), F.pad(b, (0, spare)).to(dtype)
        return product(product(self.dropout(x).to(dtype), a.mT, ends), b.mT, ends).to(x.dtype)


class _FusedFactors(_ExpertFactors):
    """The same for a stack that is adapted as one parameter, in PEFT's layout."""

    def __init__(self, base: GroupedLinear, module: AdaptedModule, a: nn.Parameter, b: nn.Parameter) -> None:
        nn.Module.__init__(self)
        self._count, self._split, self.a, self.b = base.shape[0], base.split, a, b
        self.dropout = nn.Dropout(module.dropout)
        self.scaling = nn.Buffer(torch.tensor(module.scaling, device=a.device), persistent=False)

    def stacks(self) -> tuple[Tensor, Tensor]:
        a, b = by_expert(self.a, self.b, self._count)
        return a, b.contiguous()


class LoraExperts(nn.Module):
    def __init__(self, base_layer: GroupedLinear) -> None:
        super().__init__()
        self.base_layer = base_layer
        self.lora = nn.ModuleDict()
        self.split = base_layer.split
        self._active: str | None = None

    def add(self, name: str, experts: Mapping[int, AdaptedModule]) -> None:
        self.lora[name] = _ExpertFactors(self.base_layer, experts)

    def put(self, name: str, module: AdaptedModule, a: nn.Parameter, b: nn.Parameter) -> None:
        self.lora[name] = _FusedFactors(self.base_layer, module, a, b)

    def get(self, name: str, expert: int | None = None) -> list[Tensor]:
        """Views of one expert's A and B, or those that were `put`."""
        factors: Any = self.lora[name]
        if expert is None:
            return [factors.a, factors.b]
        rank = factors.ranks[expert]
        return [factors.a.detach()[expert, :rank], factors.b.detach()[expert, :, :rank]]

    def select(self, name: str | None) -> None:
        self._active = name if name in self.holds() else None

    def holds(self) -> set[str]:
        return set(self.lora)

    def drop(self, name: str) -> None:
        del self.lora[name]

    def forward(self, x: Tensor, ends: Tensor) -> Tensor:
        output = self.base_layer(x, ends)
        return (
            output
            if self._active is None
            else output + self.lora[self._active](x, ends, self.base_layer.kernel.product)
        )
