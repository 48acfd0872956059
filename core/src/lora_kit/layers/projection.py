"""Frozen projections, their LoRA updates and the step before them, as one autograd function.

Against separate layers it keeps no float32 copies, shares work among projections of one input, and recomputes the
cheap step before them (a norm or a gated activation) in place of storing its result.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lora_kit.common.devices import product_dtype
from lora_kit.layers import elementwise
from lora_kit.layers.dropout import dropout_mask, dropout_seed
from lora_kit.layers.norm import RMSNorm
from lora_kit.layers.products import Weight, multiply, multiply_back
from lora_kit.layers.split import Split


class Projection(NamedTuple):
    """y = x W' + bias + scale (x A') B', where only A and B may need gradients."""

    weight: Weight  # [outputs, inputs]
    bias: Tensor | None
    factors: tuple[Tensor, ...] = ()  # A [rank, inputs] and B [outputs, rank], or none
    scale: float = 1.0
    split: Split | None = None  # if the weight and the factors are one process's parts
    add_updates: Callable[[Tensor, Tensor], None] | None = None  # given x and y, adds to y in place; without gradients
    dropout: float = 0.0  # of x, before A


class LeanPath(Protocol):
    """While it is `lean.get()`, it serves the projections that it can, without gradients."""

    is_mixed: bool
    is_observed: bool

    def project(self, x: Tensor, modules: tuple[nn.Module, ...], norm: RMSNorm | None) -> Sequence[Tensor] | None: ...
    def forward(self, module: nn.Module, x: Tensor) -> Tensor | None: ...
    def note_bypass(self) -> None: ...


lean: ContextVar[LeanPath | None] = ContextVar("lean", default=None)


class _Prologue(NamedTuple):
    value: Callable[..., Tensor]
    gradient: Callable[..., Sequence[Tensor]]
    gradient_gives_value: bool = False  # after its inputs' gradients


_NOTHING = _Prologue(lambda x: x, lambda grad, x: [grad])


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, prologue: _Prologue, projections: list[Projection], *tensors: Tensor) -> tuple[Tensor, ...]:
        """`tensors` are the prologue's inputs [tokens, ...], then every projection's factors for autograd to see."""
        inputs = tensors[: len(tensors) - sum(len(p.factors) for p in projections)]
        x = prologue.value(*inputs).to(product_dtype(inputs[0]))
        adapted = [p for p in projections if p.factors]
        seeds = [dropout_seed() for _ in adapted] if any(p.dropout for p in adapted) else []
        lows: Sequence[Tensor] = ()  # each [tokens, rank]
        if seeds:  # as in PEFT, each drops other inputs
            pairs = zip(adapted, seeds, strict=True)
            lows = [dropout_mask(x, p.dropout, seed).mul_(x) @ _stack_a([p], x.dtype).T for p, seed in pairs]
        elif adapted:
            lows = (x @ _stack_a(adapted, x.dtype).T).split([len(p.factors[0]) for p in adapted], dim=1)
        outputs, each_low = [], iter(lows)
        for p in projections:
            y = multiply(x, p.weight, p.bias)
            if p.factors:
                y.addmm_(next(each_low), p.factors[1].to(x.dtype).T, alpha=p.scale / (1 - p.dropout))
            if p.add_updates:
                p.add_updates(x, y)
            outputs.append(y.to(inputs[0].dtype))
        needs_inputs = adapted or prologue is not _NOTHING
        ctx.save_for_backward(*lows, *(inputs if needs_inputs else [None]))
        ctx.prologue, ctx.projections, ctx.seeds = prologue, projections, seeds
        return tuple(outputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        adapted, saved, dtype = [p for p in ctx.projections if p.factors], ctx.saved_tensors, product_dtype(grads[0])
        lows, inputs = iter(saved[: len(adapted)]), saved[len(adapted) :]
        wants_inputs = any(ctx.needs_input_grad[2 : 2 + len(inputs)])
        grad_x, grad_lows, grad_bs = None, [], []
        for p, stored_grad in zip(ctx.projections, grads, strict=True):
            grad = stored_grad.to(dtype)
            if wants_inputs:
                grad_x = multiply_back(grad, p.weight, grad_x)
            if p.factors:
                grad_lows.append((grad @ p.factors[1].to(dtype)).mul_(p.scale / (1 - p.dropout)))
                grad_bs.append((next(lows).T @ grad).T.mul_(p.scale / (1 - p.dropout)))
        grad_low = torch.cat(grad_lows, dim=1) if adapted else None  # [tokens, all ranks]
        masks = [_mask_again(p, grad, seed) for p, seed in zip(adapted, ctx.seeds, strict=False)]
        grad_inputs: Sequence[Tensor | None] = [None] * len(inputs)
        x = None
        if grad_x is not None:
            if grad_low is not None and not masks:
                grad_x.addmm_(grad_low, _stack_a(adapted, dtype))
            for p, own, mask in zip(adapted, grad_lows, masks, strict=False):
                grad_x.addcmul_(own @ _stack_a([p], dtype), mask)
            grad_inputs = ctx.prologue.gradient(grad_x.to(grads[0].dtype), *inputs)
            if ctx.prologue.gradient_gives_value:
                *grad_inputs, x = grad_inputs
        if grad_low is None:
            return None, None, *grad_inputs
        x = (ctx.prologue.value(*inputs) if x is None else x).to(dtype)
        if masks:
            grad_as = [own.T @ mask.mul_(x) for own, mask in zip(grad_lows, masks, strict=True)]
        else:
            grad_as = (grad_low.T @ x).split([len(p.factors[0]) for p in adapted])
        return None, None, *grad_inputs, *(grad for pair in zip(grad_as, grad_bs, strict=True) for grad in pair)


def _mask_again(p: Projection, grad: Tensor, seed: int) -> Tensor:
    """The dropout mask of the forward pass, [tokens, inputs]."""
    return dropout_mask(grad.new_empty(()).expand(len(grad), p.weight.shape[1]), p.dropout, seed)


def _stack_a(adapted: list[Projection], dtype: torch.dtype) -> Tensor:
    first, *others = (p.factors[0] for p in adapted)
    return (torch.cat([first, *others]) if others else first).to(dtype)  # [all ranks, inputs]


def _run(prologue: _Prologue, projections: list[Projection], *inputs: Tensor) -> tuple[Tensor, ...]:
    flat = [x.reshape(-1, x.shape[-1]) for x in inputs]
    if split := projections[0].split:
        flat = [split.enter(x) for x in flat]
    with torch.autocast(inputs[0].device.type if inputs[0].is_cuda else "cpu", enabled=False):
        outputs = _Project.apply(prologue, projections, *flat, *(f for p in projections for f in p.factors))
    if split:
        outputs = tuple(map(split.leave, outputs))
    return outputs if inputs[0].dim() == 2 else tuple(y.view(*inputs[0].shape[:-1], y.shape[-1]) for y in outputs)


def apply_projection(projection: Projection, x: Tensor) -> Tensor:
    return _run(_NOTHING, [projection], x)[0]


def has_hooks(module: nn.Module, beyond: int = 0) -> bool:
    """Whether the module has hooks, and so must really be called."""
    return len(module._forward_hooks) + len(module._forward_pre_hooks) + len(module._backward_hooks) > beyond  # noqa: SLF001


def has_global_hooks() -> bool:
    hooks = nn.modules.module
    return bool(hooks._global_forward_hooks or hooks._global_forward_pre_hooks)  # noqa: SLF001


def _as_projections(modules: Sequence[nn.Module]) -> list[Projection] | None:
    """None if any of the modules does more than a `Projection` can say, and so must be called."""
    found = []
    for module in modules:
        describe = getattr(module, "projection", None)
        if has_hooks(module) or describe is None or (projection := describe()) is None:
            return None
        found.append(projection)
    return found if len({p.split and p.split.kind for p in found}) == 1 else None


def project(x: Tensor, *modules: nn.Module, norm: RMSNorm | None = None) -> tuple[Tensor, ...]:
    """`module(norm(x))` for each module: x [tokens, inputs] -> one [tokens, outputs] each."""
    if (path := lean.get()) and (outputs := path.project(x, modules, norm)):
        return tuple(outputs)
    projections = _as_projections(modules)
    if norm is not None and (projections is None or has_hooks(norm) or norm.weight.requires_grad):
        x, norm = norm(x), None
    if projections is None:
        return tuple(module(x) for module in modules)
    if norm is None:
        return _run(_NOTHING, projections, x)
    weight, eps, kernels = norm.weight, norm.eps, elementwise.current.get()
    normalise = _Prologue(
        lambda x: kernels.rms_norm(x, weight, eps),
        lambda grad, x: [kernels.rms_norm_gradient(grad, x, weight, eps)],
    )
    return _run(normalise, projections, x)


def gated_mlp(x: Tensor, gate: nn.Module, up: nn.Module, down: nn.Module, norm: RMSNorm | None = None) -> Tensor:
    """down(silu(gate(h)) * up(h)) with h = norm(x): [tokens, width] -> [tokens, width]."""
    gates, ups = project(x, gate, up, norm=norm)
    kernels = elementwise.current.get()
    if lean.get():
        return project(kernels.swiglu(gates, ups), down)[0]
    projections = _as_projections([down])
    gating = _Prologue(kernels.swiglu, kernels.swiglu_gradient, gradient_gives_value=True)
    return down(F.silu(gates) * ups) if projections is None else _run(gating, projections, gates, ups)[0]
