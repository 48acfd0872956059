"""Runs a batch of segments through a model's module, up to its head."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from lora_kit.adapters.mixing import mixture
from lora_kit.common import LoraKitError
from lora_kit.common.devices import to_device
from lora_kit.layers import KeyValueCache, Segment, elementwise, pack
from lora_kit.layers.padding import padded_inputs
from lora_kit.layers.usual_sizes import in_usual_sizes
from lora_kit.processes import gather

if TYPE_CHECKING:
    from lora_kit.model.model import Model


def run(model: Model, segments: Sequence[Segment], cache: KeyValueCache | None = None) -> Tensor:
    """The state that enters the head at every segment's rows, [rows, width]."""
    if not cache and not any(len(segment.rows) for segment in segments):
        # Still a real pass, with a graph: processes that share a model must all run equally many.
        source = np.array([model.chat.end_id]) if model.chat.has_encoder else None
        return run(model, [model.segment([model.chat.end_id], source=source)])[:0]
    if cache and model._loaded.packed_attention:
        batch = pack(segments, cache).to(model.device)
        with model._loaded.packed_attention(batch):
            states = model._run_to_head(input_ids=batch.ids[None], position_ids=batch.positions[None], use_cache=False)
        return states[0, batch.to(states.device).rows]
    count = sum(len(segment.rows) for segment in segments)
    if model._mask_format == "packed" and model._wants_usual_sizes and not cache and not mixture.get():
        segments = in_usual_sizes(segments, model.chat.end_id)
    with elementwise.using(model._kernels):
        states = model._run_to_head(**model.inputs(segments, cache))  # [rows, width], or [batch, length, width]
    if model._mask_format == "packed":
        return states[:count]
    rows = np.concatenate([segment.rows + index * states.shape[1] for index, segment in enumerate(segments)])
    return states.flatten(0, 1)[to_device(rows, states.device)]


def inputs(model: Model, segments: Sequence[Segment], cache: KeyValueCache | None = None) -> dict[str, Any]:
    if model._mask_format == "packed":
        return {"batch": pack(segments, cache).to(model.device)}
    if cache:
        raise LoraKitError(f"{model.backbone.name}'s module takes no cache. If it `supports_cache`, use `states`.")
    inputs = padded_inputs(segments, model._mask_format, model.backbone, model.tokenizer.pad_token_id, model.dtype)
    return {name: to_device(tensor, model.device) for name, tensor in inputs.items()}


def losses(model: Model, segments: Sequence[Segment], targets: np.ndarray) -> Tensor:
    """One pass and its `cross_entropy`."""
    agree_on_head(model, can_stay_split=True)
    if model._split_head is None:
        return model.cross_entropy(model.states(segments), targets)
    return model._split_head.cross_entropy(run(model, segments), to_device(targets, model._head_device))


def agree_on_head(model: Model, can_stay_split: bool) -> None:
    if model._split_head and not all(gather(can_stay_split)):
        model._split_head.join()
        model._split_head = None


def recompute_options(model: Model) -> dict[str, Any]:
    """For `torch.utils.checkpoint`: recompute with the adapter and the kernels that the forward pass used."""

    @contextlib.contextmanager
    def as_before(name: str | None, dropout: bool) -> Iterator[None]:
        with model._adapters.using(name, dropout), elementwise.using(model._kernels):
            yield

    def contexts() -> tuple[Any, Any]:
        return contextlib.nullcontext(), as_before(model.active_adapter, model._adapters.dropout_on)

    return {"use_reentrant": False, "context_fn": contexts}
