"""Under fsdp, the training loss from a head of which each process keeps some rows. States travel, and never the head.

Any other use of the head need not come equally often in every process, so the first such use makes it whole again.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lora_kit.common.devices import product_dtype, to_device
from lora_kit.layers.products import multiply, multiply_back
from lora_kit.processes import collectives


class SplitHead:
    def __init__(self, layer: Any, mesh: Any, rows: int) -> None:
        self._layer, self._vocabulary = layer, len(layer.weight)
        self._group, self._place, self._count = mesh.get_group(), mesh.get_local_rank(), mesh.size()
        self._rows = rows * self._count  # each process has that share of a row's logits
        self._starts = [self._vocabulary * place // self._count for place in range(self._count + 1)]
        self._put(self._layer.weight.tensor_split(self._starts[1:-1])[self._place].clone())

    def join(self) -> None:
        """Make the head whole. Every process must call it."""
        own = self._layer.weight
        whole = own.new_empty(self._vocabulary, own.shape[1])
        for place, part in enumerate(whole.tensor_split(self._starts[1:-1])):
            dist.broadcast(part.copy_(own) if place == self._place else part, group=self._group, group_src=place)
        self._put(whole)

    def cross_entropy(self, states: Tensor, targets: Any) -> Tensor:
        """This process's states [rows, width] and targets [rows] -> float32 losses [rows]. All must call it."""
        wanted, wants_gradient = to_device(targets, states.device), torch.is_grad_enabled()
        return _Loss.apply(states, lambda own: self._in_turn(own, wanted, wants_gradient))

    def _put(self, weight: Tensor) -> None:
        self._layer.weight.data = weight  # which frees the old values, whoever holds the parameter

    def _in_turn(self, states: Tensor, targets: Tensor, wants_gradient: bool) -> tuple[Tensor, Tensor]:
        """Every process works on each one's rows. Returns this one's losses, and each loss's gradient."""
        losses, gradients = states.new_empty(len(states), dtype=torch.float32), torch.empty_like(states)
        plans = collectives.gather((len(states), wants_gradient))
        for place, (count, with_gradient) in enumerate(plans):
            for start in range(0, count, self._rows):
                rows, is_own = slice(start, min(start + self._rows, count)), place == self._place
                x, wanted = (
                    t[rows].contiguous() if is_own else t.new_empty(rows.stop - start, *t.shape[1:])
                    for t in (states, targets)
                )
                for tensor in (x, wanted):
                    dist.broadcast(tensor, group=self._group, group_src=place)
                loss, gradient = self._chunk(x, wanted, with_gradient)
                if is_own:
                    losses[rows], gradients[rows] = loss, gradient
        return losses, gradients

    def _chunk(self, x: Tensor, targets: Tensor, with_gradient: bool) -> tuple[Tensor, Tensor]:
        weight, dtype = self._layer.weight, product_dtype(x)
        logits = multiply(x.to(dtype), weight).to(x.dtype).float()  # [rows, this process's tokens]
        is_target = torch.arange(len(weight), device=x.device) == (targets - self._starts[self._place])[:, None]
        parts = logits.new_zeros(2, self._count, len(x))  # every process's log-sum-exp, and the target's logit
        parts[0, self._place], parts[1, self._place] = logits.logsumexp(1), logits.where(is_target, 0).sum(1)
        dist.all_reduce(parts, group=self._group)
        total, gradient = parts[0].logsumexp(0), x.new_zeros(x.shape, dtype=torch.float32)
        if with_gradient:
            gradient += multiply_back(logits.sub_(total[:, None]).exp_().sub_(is_target.float()).to(dtype), weight)
            dist.all_reduce(gradient, group=self._group)
        return total - parts[1].sum(0), gradient


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, compute: Any) -> Tensor:
        losses, gradients = compute(states)
        ctx.save_for_backward(gradients)
        return losses

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (gradients,) = ctx.saved_tensors
        return (gradients * grad[:, None]).to(gradients.dtype), None
