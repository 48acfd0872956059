"""The contract between the engine and a decoder."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lora_kit.decoding.protocol import DecodingModel
from lora_kit.decoding.sampler import TokenSampler
from lora_kit.layers import Segment
from lora_kit.settings import DecodeSettings


@dataclass(frozen=True, kw_only=True)
class Request:
    """One answer to generate."""

    prompt: NDArray[np.int64]
    length: int
    """The most tokens in the answer: `max_new_tokens`, or fewer if the model's limit leaves less room."""
    settings: DecodeSettings
    """Of the class that the decoder's `Method` names as its options, if it names one."""
    rng: np.random.Generator
    """Take every random number from here, so that the answer does not depend on other requests."""
    decoder_start: int | None = None
    """For an encoder-decoder, the token that the decoder's input begins with."""


class Decoder(ABC):
    """Holds one request's state. Until it has an `answer`, the engine runs its `segments`, in a pass with those of
    other requests, and hands the result to `choose` and then to `update`.
    """

    supported_options: ClassVar[tuple[str, ...]] = ()
    """Which of the options `steps`, `block_length`, `confidence` and `threshold` it obeys. The others are refused."""
    cache_length = 0
    """If the model `supports_cache`: how many positions' keys and values to keep between passes. Above 0, the keys in
    a segment's spans are positions, and each token that is run overwrites its position's.
    """
    answer: list[int] | None = None
    """Set it to end the request. The engine cuts it after its first end token."""

    def __init__(self, model: DecodingModel, request: Request) -> None:
        self.model, self.request = model, request
        self.sampler = TokenSampler(model, request.settings, request.rng)

    @abstractmethod
    def segments(self) -> Sequence[Segment]:
        """What to run in the next pass, with at least one row."""

    def choose(self, logits: Tensor) -> tuple[Tensor, ...]:
        """Reduce the logits of those rows, [rows, vocabulary], on the device. Default: the sampler's `Choice`."""
        return self.sampler(logits)

    @abstractmethod
    def update(self, *chosen: Any, **_: Any) -> None:
        """Take what `choose` returned, as NumPy arrays. By default: tokens, probability and confidence."""
