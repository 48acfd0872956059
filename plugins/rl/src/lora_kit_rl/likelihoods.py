"""Log-probabilities of scored tokens, with all that a prompt's answers have in common computed once."""

import collections
import dataclasses
from collections.abc import Callable, Hashable, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from lora_kit import Model
from lora_kit.commands import DecodeSettings
from lora_kit.layers import to_device
from lora_kit.objectives import Scored, token_losses, with_shared_prefix

_LOGITS_AT_ONCE = 1 << 25


class SharedPass:
    """One pass over items, each with its prompt's number. Equal inputs, and clean blocks, are run once for a prompt."""

    def __init__(self, items: Sequence[tuple[int, Scored]], token_budget: int) -> None:
        alike: dict[Hashable, list[int]] = collections.defaultdict(list)
        for index, (prompt, item) in enumerate(items):
            if len(item):
                alike[prompt, item.segment.input_key].append(index)
        numbers: dict[int, NDArray[np.int64]] = {}  # of each item's rows, among the distinct ones
        by_prompt, count = collections.defaultdict(list), 0
        for members in alike.values():
            own = [items[index][1] for index in members]
            pairs = np.concatenate([np.stack([item.segment.rows, item.targets], 1) for item in own])  # [rows, 2]
            distinct, inverse = np.unique(pairs, axis=0, return_inverse=True)
            ends = np.cumsum([len(item.targets) for item in own])
            numbers |= zip(members, np.split(count + inverse.ravel(), ends[:-1]), strict=True)
            # A row's number takes the place of its weight, and so follows it through the joining.
            segment = dataclasses.replace(own[0].segment, rows=distinct[:, 0])
            by_prompt[items[members[0]][0]].append(
                Scored(segment, distinct[:, 1], count + np.arange(len(distinct), dtype=float))
            )
            count += len(distinct)
        self.sequences = [each for own in by_prompt.values() for each in with_shared_prefix(own, token_budget)]
        place = np.argsort(joined([each.weights for each in self.sequences]))
        self._places = place[joined([numbers[index] for index in sorted(numbers)])]

    def log_probabilities(self, model: Model, sampling: DecodeSettings | None = None) -> Tensor:
        """[all the items' rows], under the model's own distribution or the one that `sampling` draws from."""
        if sampling is None:
            values = -token_losses(model, self.sequences)[0]
        else:
            bias = torch.where(model.allowed_tokens, 0.0, -torch.inf)  # [vocabulary]
            bias[list(model.stop_ids)] = -sampling.end_penalty

            def drawn(logits: Tensor, targets: Tensor) -> Tensor:
                scaled = (logits + to_device_of(logits, bias)) / sampling.temperature
                return scaled.log_softmax(-1).gather(1, targets[:, None])[:, 0]

            values = from_logits(model, self.sequences, drawn)
        return values.index_select(0, to_device_of(values, self._places))


def from_logits(model: Model, items: Sequence[Scored], reduce: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """One pass. `reduce` takes float32 logits [some rows, vocabulary] and their targets. Few logits are ever held."""
    states = model.states([item.segment for item in items if len(item)])  # [rows, width]
    targets, size = torch.from_numpy(joined([item.targets for item in items])), _LOGITS_AT_ONCE // model.vocabulary_size

    def reduced(some: Tensor, wanted: Tensor) -> Tensor:
        logits = model.head(some).float()
        return reduce(logits, to_device_of(logits, wanted))

    chunks = zip(states.split(size), targets.split(size), strict=True)
    return torch.cat([checkpoint(reduced, *chunk, use_reentrant=False) for chunk in chunks])


def joined(parts: Sequence[NDArray]) -> NDArray:
    """End to end. A pass under fsdp can have none."""
    return np.concatenate([np.empty(0, dtype=np.int64), *parts])


def to_device_of(tensor: Tensor, values: ArrayLike | Tensor) -> Tensor:
    """The values on that tensor's device, without waiting for it. Floats become float32."""
    made = torch.as_tensor(values)
    return to_device(made.float() if made.is_floating_point() else made, tensor.device)
