"""One process's part of a weight under tensor parallelism (Shoeybi et al., arXiv 1909.08053).

Layers compute on plain local tensors, so the fused path serves them. DTensor moves the activations between them.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor, nn

from lora_kit.common import ranks
from lora_kit.processes import collectives

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


@dataclass(frozen=True)
class Split:
    """`columns` leaves each process some outputs, and `rows` takes them as inputs. `vocabulary` joins its outputs."""

    mesh: DeviceMesh
    kind: Literal["columns", "rows", "vocabulary"]
    sizes: tuple[int, ...]  # of the matrices fused along the split dimension

    def own(self, tensor: Tensor, dim: int) -> Tensor:
        """A copy of this process's part."""
        count, place = self.mesh.size(), self.mesh.get_local_rank()
        return torch.cat([part.chunk(count, dim)[place] for part in tensor.split(list(self.sizes), dim)], dim)

    def weight(self, weight: Tensor) -> Tensor:
        """[..., outputs, inputs] -> this process's part"""
        return self.own(weight, -1 if self.kind == "rows" else -2)

    def factors(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        """The parts of whole LoRA factors, A [..., rank, inputs] and B [..., outputs, rank], that go with `weight`."""
        a, b = (_PartialGradient.apply(factor, self.mesh.size()) for factor in (a, b))
        return (self.weight(a), b) if self.kind == "rows" else (a, self.weight(b))

    def enter(self, x: Tensor) -> Tensor:
        """For the layer's input. If every process has all of it, each will find only a term of its gradient."""
        from torch.distributed.tensor import DTensor, Partial, Replicate

        if self.kind == "rows" or not x.requires_grad:
            return x
        return DTensor.from_local(x, self.mesh, [Replicate()]).to_local(grad_placements=[Partial()])

    def leave(self, y: Tensor) -> Tensor:
        """For the layer's output, [..., outputs]."""
        from torch.distributed.tensor import DTensor, Shard

        if self.kind != "vocabulary":
            return self.summed(y) if self.kind == "rows" else y
        whole = torch.empty(*y.shape[:-1], sum(self.sizes), device="meta")
        parts = DTensor.from_local(y, self.mesh, [Shard(y.dim() - 1)], shape=whole.shape, stride=whole.stride())
        return parts.full_tensor()

    def summed(self, term: Tensor) -> Tensor:
        from torch.distributed.tensor import DTensor, Partial

        return DTensor.from_local(term, self.mesh, [Partial()]).full_tensor()


class _PartialGradient(torch.autograd.Function):
    """A replica's processes average their gradients. That sums those which are terms, once they are scaled here."""

    @staticmethod
    def forward(ctx: Any, factor: Tensor, count: int) -> Tensor:
        ctx.count = count
        return factor.view_as(factor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad * ctx.count, None


def look_up_together(embedding: nn.Embedding, split: Split) -> None:
    """For an embedding that holds its own part of `split`, in processes that all have the same ids."""
    own = split.own(torch.arange(sum(split.sizes)), 0)
    first, last, look_up = int(own[0]), int(own[-1]), embedding.forward  # a subclass's may scale

    def forward(ids: Tensor) -> Tensor:
        near = ids.clamp(first, last)
        return split.summed(look_up(near - first) * (near == ids)[..., None])

    embedding.padding_idx, embedding.forward = None, forward  # type: ignore[method-assign,assignment]


def look_up_in_turn(embedding: nn.Embedding, split: Split) -> None:
    """The same, in processes that each have their own ids."""
    look_up_together(embedding, split)
    look_up = embedding.forward

    def forward(ids: Tensor) -> Tensor:
        for rank, theirs in enumerate(collectives.gather(ids.cpu().numpy())):
            states = look_up(torch.from_numpy(theirs).to(ids.device))  # [..., width]
            if rank == ranks.rank():
                own = states
        return own

    embedding.forward = forward  # type: ignore[method-assign,assignment]
