"""The contract between the engine and a decoder."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from types import MethodType
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lora_kit.common import LoraKitError
from lora_kit.decoding.sampler import TokenSampler
from lora_kit.layers import Segment
from lora_kit.parts import DecodingModel, ModelParts
from lora_kit.settings import DecodeSettings

LONGEST_ANSWER = 1 << 20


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
    canvas: NDArray[np.int64] | None = None
    """For infilling, all that follows the prompt, with the mask token in the gaps."""
    decoder_start: int | None = None
    """For an encoder-decoder, the token that the decoder's input begins with."""
    barred: frozenset[int] = frozenset()
    """Tokens that it must not choose, beyond those that the model never does: in a gap, the control tokens."""


def make_request(
    parts: ModelParts, prompt: Any, settings: DecodeSettings, stream: Sequence[int], canvas: Any
) -> Request:
    tokens, has_encoder = parts.tokens, parts.tokens.chat.has_encoder
    ids = tokens.prompt_ids(prompt) if canvas is None or len(prompt) else np.empty(0, dtype=np.int64)
    start = parts.source.config["decoder_start_token_id"] if has_encoder else None
    room = (tokens.max_length or 1 << 62) - (0 if has_encoder else len(ids))
    if room < 1:
        problem = f"A prompt of {len(ids):,} tokens leaves this model no room to answer. Shorten it."
        raise LoraKitError(problem, code="context_length_exceeded")
    if canvas is not None:
        canvas = tokens.checked(np.concatenate([ids, canvas]))[len(ids) :]
        if tokens.mask_id not in canvas:
            raise LoraKitError("There is no gap to fill. Give a masked-diffusion backbone a text that has one.")
    length = min(settings.max_new_tokens, room) if canvas is None else len(canvas)
    if length > LONGEST_ANSWER:
        problem = f"--max-new-tokens is over the limit of {LONGEST_ANSWER:,}. Lower it."
        raise LoraKitError(problem, option="max_new_tokens")
    rng = np.random.default_rng([settings.seed, *stream])
    barred = frozenset(() if canvas is None else tokens.chat.vocabulary.control_ids)
    return Request(
        prompt=ids, length=length, settings=settings, rng=rng, canvas=canvas, decoder_start=start, barred=barred
    )


class Decoder(ABC):
    """Holds one request's state. Until it has an `answer`, the engine runs its `segments`, in a pass with those of
    other requests, and hands the result to `choose` and then to `update`.
    """

    supported_options: ClassVar[tuple[str, ...]] = ()
    """Which options of masked diffusion it obeys, such as `steps`: those that `CanvasDecoder` lists. The others are
    refused. Any option outside that list is applied by the engine or by the `sampler`.
    """
    fills_gaps: ClassVar[bool] = False
    """Whether it takes a request with a `canvas`."""
    cache_length = 0
    """If the model `supports_cache`: how many positions' keys and values to keep between passes. Above 0, the keys in
    a segment's spans are positions, and each token that is run overwrites its position's. A segment's
    `slots` take the place of its positions in both.
    """
    cached_ids: NDArray[np.int64] = np.empty(0, dtype=np.int64)
    """The first tokens, as far as their cached keys are final and depend on no later token. Other requests copy those
    keys. The engine sets it at the start, within `reusable`, and `update` keeps it current.
    """
    concurrency = 1
    """How many requests are in progress, this one included. The engine sets it before each call of `segments`."""
    answer: list[int] | None = None
    """Set it to end the request. The engine cuts it after its first end token."""

    def __init__(self, model: DecodingModel, request: Request) -> None:
        self.model, self.request = model, request
        self.sampler = TokenSampler(model, request.settings, request.rng, request.canvas is None, request.barred)

    @classmethod  # noqa: B027
    def check_supported(cls, model: DecodingModel, settings: Any) -> None:
        """Refuse a model or settings that it cannot serve. It may be called before the weights are loaded."""

    @abstractmethod
    def segments(self) -> Sequence[Segment]:
        """What to run in the next pass, with at least one row. Called once for each pass."""

    def choose(self, logits: Tensor) -> tuple[Tensor, ...]:
        """Reduce the logits of those rows, [rows, vocabulary], without waiting for the device. Default: a `Choice`.

        This is also the place to keep whatever should stay on the device for the next pass.
        """
        return self.sampler(logits)

    def shared_sampling(self) -> Any:
        """For the engine to sample for several requests in one call. With your own `choose` it is None, and you
        may return `self.sampler.shared()` for a pass in which that would only call the sampler.
        """
        return self.sampler.shared() if self.choose == MethodType(Decoder.choose, self) else None

    @abstractmethod
    def update(self, choice: Any) -> None:
        """Take the tuple that `choose` returned, with NumPy arrays for its tensors."""

    def progress(self) -> tuple[list[int], int]:
        """For streaming: the answer's tokens as they stand, masks included, and how many of the first are final."""
        return [], 0

    def reusable(self, known: int) -> int:
        """Of this many first tokens of the prompt, how many it can take another request's keys for."""
        return 0
