"""Adapters' changes to a base parameter itself, for what cannot be a layer beside it."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from lora_kit.network.targets import Target


def by_expert(a: Tensor, b: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """PEFT's A [count * rank, inputs], B [outputs, rank * count] -> [count, rank, inputs], [count, outputs, rank]"""
    return a.unflatten(0, (count, -1)), b.unflatten(1, (-1, count)).permute(2, 0, 1)


def stacked_factors(target: Target, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """PEFT's A and B -> two stacks whose product is laid out as the target's parameter is."""
    a, b = by_expert(a, b, target.count)
    return (a.mT, b.mT) if target.transposed else (b, a)


class Change(nn.Module):
    """What one adapter does to one parameter: any of a copy in its place, rows of its own, and LoRA."""

    def __init__(self) -> None:
        super().__init__()
        self.copy: Tensor | None = None
        self.rows: Tensor | None = None
        self.a: Tensor | None = None
        self.b: Tensor | None = None

    def put_copy(self, values: Tensor) -> None:
        """A parameter is trained. Any other tensor is not."""
        del self.copy
        if isinstance(values, nn.Parameter):
            self.register_parameter("copy", values)
        else:
            self.register_buffer("copy", values, persistent=False)

    def put_rows(self, ids: tuple[int, ...], rows: nn.Parameter) -> None:
        self.ids, self.rows = nn.Buffer(torch.tensor(ids, device=rows.device), persistent=False), rows

    def put_factors(self, target: Target, scaling: float, a: nn.Parameter, b: nn.Parameter) -> None:
        self._target, self._scaling, self.a, self.b = target, scaling, a, b

    def forward(self, original: Tensor) -> Tensor:
        weight = original if self.copy is None else self.copy.to(original.dtype)
        if self.rows is not None:
            weight = weight.index_copy(0, self.ids, self.rows.to(weight.dtype))
        if self.a is not None and self.b is not None:
            left, right = (factor.to(weight.dtype) for factor in stacked_factors(self._target, self.a, self.b))
            stack = weight.reshape(-1, *weight.shape[-2:])  # [count, rows, columns]
            weight = torch.baddbmm(stack, left, right, alpha=self._scaling).to(weight.dtype).view_as(weight)
        return weight


class Changes(nn.Module):
    """Each adapter's change to one parameter. A subclass applies the active one."""

    def __init__(self) -> None:
        super().__init__()
        self.changes = nn.ModuleDict()
        self._active: str | None = None

    def select(self, name: str | None) -> None:
        self._active = name if name in self.holds() else None

    def holds(self) -> set[str]:
        return set(self.changes)

    def drop(self, name: str) -> None:
        del self.changes[name]

    def uninstall(self) -> None:
        raise NotImplementedError


class Overlay(Changes):
    """A parametrisation that applies the active adapter's change, in the base's dtype."""

    def __init__(self, owner: nn.Module, leaf: str) -> None:
        super().__init__()
        self._place, self._hooks = (owner, leaf), list[torch.utils.hooks.RemovableHandle]()
        parametrize.register_parametrization(owner, leaf, self, unsafe=True)

    def compute_once_per_pass(self) -> None:
        """For an owner that may read the parameter again for each expert."""
        owner, open_caches = self._place[0], []

        def enter(*_: object) -> None:
            open_caches.append(cache := parametrize.cached())
            cache.__enter__()

        def leave(*_: object) -> None:
            while open_caches:
                open_caches.pop().__exit__(None, None, None)

        if not self._hooks:
            self._hooks = [owner.register_forward_pre_hook(enter), owner.register_forward_hook(leave, always_call=True)]

    def uninstall(self) -> None:
        for hook in self._hooks:
            hook.remove()
        parametrize.remove_parametrizations(*self._place, leave_parametrized=False)

    def forward(self, original: Tensor) -> Tensor:
        return original if self._active is None else self.changes[self._active](original)


class TokenRows(Changes):
    """Corrects the layer's output at the tokens for which the active adapter has rows."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self._place = (layer,)  # in a tuple, or it would become a submodule
        layer.token_rows = self
        self._hook = layer.register_forward_hook(self._correct)

    def uninstall(self) -> None:
        self._hook.remove()
        del self._place[0].token_rows

    def _correct(self, layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        if self._active is None:
            return output
        change: Any = self.changes[self._active]
        (x,), rows = inputs, change.rows.to(output.dtype)  # [tokens with rows, width]
        if not isinstance(layer, nn.Embedding):  # states [..., width] -> logits [..., vocabulary]
            return output.index_copy(-1, change.ids, x @ rows.T)
        matches = x[..., None] == change.ids  # ids [...] -> [..., tokens with rows]
        # A product, since the gradient of a look-up is a scattered sum, which a GPU does not repeat exactly.
        return torch.where(matches.any(-1, keepdim=True), matches.to(rows.dtype) @ rows, output)
