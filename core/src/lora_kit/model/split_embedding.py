"""An embedding of which each process keeps some rows. Moving a pass's states costs less than gathering the table."""

import torch
from torch import Tensor, nn

from lora_kit.common import ranks
from lora_kit.layers.split import Split
from lora_kit.processes import collectives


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
