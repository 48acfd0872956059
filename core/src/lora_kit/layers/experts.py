"""Routed experts as grouped matrix products over stacked weights."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lora_kit.common.devices import product_dtype
from lora_kit.layers import elementwise
from lora_kit.layers.grouped_products import TORCH, multiply_frozen
from lora_kit.layers.products import Weight
from lora_kit.layers.split import Split


class _FrozenGroupedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, ends: Tensor, layer: "GroupedLinear") -> Tensor:
        ctx.save_for_backward(ends)
        ctx.layer = layer
        return multiply_frozen(x, layer.weight, ends, True, layer.kernel)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return multiply_frozen(grad, ctx.layer.weight, ctx.saved_tensors[0], False, ctx.layer.kernel), None, None


class _WeightedGate(torch.autograd.Function):
    """silu(gate) * up * weight, keeping only its inputs."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up, weight)
        ctx.kernels = elementwise.current.get()
        return ctx.kernels.swiglu(gate, up).mul_(weight)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        gate, up, weight = ctx.saved_tensors
        grad_gate, grad_up, value = ctx.kernels.swiglu_gradient((grad * weight).to(grad.dtype), gate, up)
        return grad_gate, grad_up, value.mul_(grad).sum(-1, keepdim=True, dtype=weight.dtype)


class GroupedLinear(nn.Module):
    """One matrix for each expert."""

    weight: Weight  # [experts, outputs, inputs]
    split: Split | None = None  # if that is one process's part of each matrix
    is_fused = False  # whether checkpoints hold the stack as one tensor, under this module's name

    def __init__(self, experts: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.shape, self.kernel = (experts, outputs, inputs), TORCH
        self.weight = nn.Parameter(torch.empty(experts, outputs, inputs), requires_grad=False)

    def forward(self, x: Tensor, ends: Tensor) -> Tensor:
        """x [rows, inputs], sorted by expert, and where each expert's rows end -> [rows, outputs]"""
        if not torch.is_grad_enabled():
            return multiply_frozen(x, self.weight, ends, True, self.kernel)
        if isinstance(weight := self.weight, Tensor) and weight.requires_grad:
            dtype = product_dtype(x)
            return self.kernel.product(x.to(dtype).contiguous(), weight.to(dtype).mT, ends).to(x.dtype)
        return _FrozenGroupedProduct.apply(x, ends, self)


def expert_name(stacked: str, expert: int) -> str:
    """The checkpoint's name for one expert of a `GroupedLinear`: experts.up_proj -> experts.7.up_proj"""
    parent, _, leaf = stacked.rpartition(".")
    return f"{parent}.{expert}.{leaf}".lstrip(".")


class Experts(nn.Module):
    """Gated MLPs, stacked. Its state dict has a matrix per expert, as checkpoints do."""

    def __init__(self, count: int, per_token: int, width: int, inner: int) -> None:
        super().__init__()
        self.count, self.per_token = count, per_token
        self.gate_proj = GroupedLinear(count, width, inner)
        self.up_proj = GroupedLinear(count, width, inner)
        self.down_proj = GroupedLinear(count, inner, width)
        self.register_state_dict_post_hook(_unstack)
        self.register_load_state_dict_pre_hook(_stack)

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """x [tokens, width]; each token's experts and their weights [tokens, k] -> the sum [tokens, width]"""
        first: Any = next(self.children())
        if split := first.split:
            x, weights = split.enter(x), split.enter(weights)
        experts, order = chosen.flatten().sort(stable=True)  # [tokens * k]
        # Not bincount, which would wait for the device to learn its output's size.
        ends = torch.searchsorted(experts, torch.arange(self.count, device=x.device), right=True, out_int32=True)
        inverse = torch.empty_like(order).scatter_(0, order, torch.arange(order.shape[0], device=x.device))
        routes = order // self.per_token, inverse.view(-1, self.per_token)
        route = _Route.apply if torch.is_grad_enabled() else _route
        rows = route(x, *routes, False)  # [tokens * k, width]
        # Weighting before the down projection is the same sum, and leaves nothing as wide as the model to store.
        inner = self._gated(rows, ends, weights.flatten()[order, None])
        total = route(self.down_proj(inner, ends), *routes, True)
        return split.summed(total) if split else total

    def _gated(self, rows: Tensor, ends: Tensor, weights: Tensor) -> Tensor:
        gate, up = self.gate_proj(rows, ends), self.up_proj(rows, ends)
        if not torch.is_grad_enabled():
            return elementwise.current.get().swiglu(gate, up).mul_(weights)
        return _WeightedGate.apply(gate, up, weights)


class FusedExperts(Experts):
    """The same with any activation, for checkpoints that hold `gate_up_proj`, gate first, and `down_proj` as stacks."""

    def __init__(
        self, count: int, per_token: int, width: int, inner: int, activation: Callable[[Tensor], Tensor]
    ) -> None:
        nn.Module.__init__(self)
        self.count, self.per_token, self.activation = count, per_token, activation
        self.gate_up_proj = GroupedLinear(count, width, 2 * inner)
        self.down_proj = GroupedLinear(count, inner, width)
        self.gate_up_proj.is_fused = self.down_proj.is_fused = True
        self.register_state_dict_post_hook(functools.partial(_rename, ".weight", ""))
        self.register_load_state_dict_pre_hook(functools.partial(_rename, "", ".weight"))

    def _gated(self, rows: Tensor, ends: Tensor, weights: Tensor) -> Tensor:
        def gated(gate: Tensor, up: Tensor, weights: Tensor) -> Tensor:
            return (self.activation(gate) * up * weights).to(gate.dtype)

        halves = self.gate_up_proj(rows, ends).chunk(2, dim=1)
        return checkpoint(gated, *halves, weights, use_reentrant=False, preserve_rng_state=False)  # half the memory


def _route(x: Tensor, token_of_row: Tensor, rows_of_token: Tensor, back: bool) -> Tensor:
    return F.embedding_bag(rows_of_token, x, mode="sum") if back else x.index_select(0, token_of_row)


class _Route(torch.autograd.Function):
    """Copies tokens to their experts' rows or, `back`, sums those rows for each token. Each is the other's gradient.

    Both are gathers: a scattered sum would be slower, and on a GPU not repeatable.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, token_of_row: Tensor, rows_of_token: Tensor, back: bool) -> Tensor:
        ctx.save_for_backward(token_of_row, rows_of_token)
        ctx.back = back
        return _route(x, token_of_row, rows_of_token, back)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _Route.apply(grad.contiguous(), *ctx.saved_tensors, not ctx.back), None, None, None


def _rename(old: str, new: str, module: Experts, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    for name, _child in module.named_children():
        if prefix + name + old in state:
            state[prefix + name + new] = state.pop(prefix + name + old)


def _unstack(module: Experts, state: dict[str, Tensor], prefix: str, _: object) -> None:
    for name, _child in module.named_children():
        for expert, matrix in enumerate(state.pop(f"{prefix}{name}.weight", ())):
            state[f"{expert_name(prefix + name, expert)}.weight"] = matrix


def _stack(module: Experts, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    for name, _child in module.named_children():
        keys = [f"{expert_name(prefix + name, expert)}.weight" for expert in range(module.count)]
        if all(key in state for key in keys):
            state[f"{prefix}{name}.weight"] = torch.stack([state.pop(key) for key in keys])
