"""Cross-entropy through the vocabulary head, a chunk of rows at a time."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from lora_kit.layers import elementwise
from lora_kit.layers.buckets import bucket_size

Head = Callable[[Tensor], Tensor]


def chunk_rows(vocabulary: int, device: torch.device) -> int:
    """How many rows of logits to hold at once: enough that the head's product runs at full speed."""
    return bucket_size(max(128, (1 << (23 if device.type == "cpu" else 27)) // vocabulary))


class _FrozenHeadLoss(torch.autograd.Function):
    """A row's loss depends on that row alone, so its gradient is taken at once and only scaled in the backward pass."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, targets: Tensor, head: Head, rows: int) -> Tensor:
        losses, gradients = [], []
        for chunk, wanted in zip(hidden.split(rows), targets.split(rows), strict=True):
            with torch.enable_grad():
                state = chunk.detach().requires_grad_()
                logits = head(state)  # [rows, vocabulary]
            own, grad_logits = elementwise.current.get().loss_and_gradient(logits.detach(), wanted)
            losses.append(own)
            gradients.append(torch.autograd.grad(logits, state, grad_logits)[0])
        ctx.save_for_backward(torch.cat(gradients))
        return torch.cat(losses)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        (gradients,) = ctx.saved_tensors
        return (gradients * grad[:, None]).to(gradients.dtype), None, None, None


def chunked_cross_entropy(
    hidden: Tensor, targets: Tensor, head: Head, *, rows: int, head_is_frozen: bool, **checkpoint_options: Any
) -> Tensor:
    """hidden [scored, width], targets [scored] -> float32 losses [scored]. Never holds more than `rows` of logits."""

    def losses(chunk: Tensor, wanted: Tensor) -> Tensor:
        return F.cross_entropy(head(chunk).float(), wanted, reduction="none")

    chunks = zip(hidden.split(rows), targets.split(rows), strict=True)
    if not torch.is_grad_enabled() or (head_is_frozen and not hidden.requires_grad):
        return torch.cat([losses(*chunk) for chunk in chunks])
    if head_is_frozen:
        return _FrozenHeadLoss.apply(hidden, targets, head, rows)
    return torch.cat([checkpoint(losses, *chunk, **{"use_reentrant": False, **checkpoint_options}) for chunk in chunks])
