"""The little that decoding needs of a model."""

from collections.abc import Sequence
from typing import Protocol

from numpy.typing import ArrayLike
from torch import Tensor

from lora_kit.layers import KeyValueCache, Segment
from lora_kit.plugin import Backbone, Pattern


class DecodingModel(Protocol):
    """`lora_kit.Model` is one, and documents these members."""

    backbone: Backbone
    pattern: Pattern
    block_size: int
    mask_id: int | None
    max_length: int | None
    supports_cache: bool
    stop_ids: frozenset[int]
    allowed_tokens: Tensor

    def segment(self, ids: ArrayLike, rows: ArrayLike | None = None, *, source: ArrayLike | None = None) -> Segment: ...
    def states(self, segments: Sequence[Segment], cache: KeyValueCache | None = None) -> Tensor: ...
    def head(self, states: Tensor) -> Tensor: ...
    def soft_embeddings(self, probabilities: Tensor) -> Tensor: ...
