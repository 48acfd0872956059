"""In the encoder's causal text, the tokens of one image all see one another."""

import dataclasses

import numpy as np
from torch import Tensor

from lora_kit.layers import Batch, PackedAttention, Span, to_device


class ImageAttention(PackedAttention):
    """Attends as the batch says, and then again for the tokens of images."""

    def __init__(self, window: int | None) -> None:
        super().__init__(window=window, scale=1.0)
        self.unwindowed = PackedAttention(scale=1.0)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, batch: Batch) -> Tensor:
        mixed = super().forward(query, key, value, batch)  # [tokens, heads * size]
        if not batch.attached:
            return mixed
        if (name := (ImageAttention, self.window)) not in batch.memo:
            own = dataclasses.replace(batch, spans=_image_spans(batch, self.window), cache=None, memo={})
            batch.memo[name] = to_device(batch.attached.rows, query.device), own
        rows, own = batch.memo[name]
        if batch.cache:
            key, value = batch.cache.update(self, batch.slots, key, value)
        return mixed.index_copy(0, rows, self.unwindowed(query[rows], key, value, own))


def _image_spans(batch: Batch, window: int | None) -> tuple[Span, ...]:
    """Their queries count the attached rows. The window hides only what comes before an image."""
    assert batch.attached
    rows, done, spans = batch.attached.rows, 0, []
    for image in np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1):
        text = next(span for span in batch.spans if int(image[0]) in span.queries)
        (keys,) = text.keys  # which end with its queries' own
        own = image + keys.stop - text.queries.stop
        firsts = (own - (window or keys.stop) + 1).clip(keys.start, own[0])  # [image]: the first key that each sees
        for first, count in zip(*(each.tolist() for each in np.unique(firsts, return_counts=True)), strict=True):
            spans.append(Span(range(done, done := done + count), (range(first, int(own[-1]) + 1),)))
    return tuple(spans)
