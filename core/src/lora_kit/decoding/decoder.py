"""The contract between the engine, a decoder and a constraint."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from types import MethodType
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lora_kit.common import LoraKitError
from lora_kit.decoding.sampler import Draw, TokenSampler
from lora_kit.layers import Segment
from lora_kit.parts import DecodingModel
from lora_kit.settings import DecodeSettings

_LONGEST_BLOCK = 1024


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
    """Tokens that it must not choose, beyond those that the model never does: its `Loaded.barred`, and in a gap the
    control tokens.
    """
    held: Sequence[object] = ()
    """What keeps the prompt's attachments known."""
    continues: bool = False
    """Whether its text goes on from the prompt's, and so keeps any leading space. Otherwise it is a turn of a chat."""
    constraint: "Constraint | None" = None
    """What the answer is held to. The decoder's `sampler` applies it."""


class Gaps(NamedTuple):
    """Rows of a pass that choose tokens of one answer together."""

    answer: Sequence[int]
    """Its tokens up to the last of the `places`, or further, with -1 where there is none yet."""
    places: Sequence[int]
    """Which of those each row chooses, in rising order. Every -1 has a row, and any other row keeps its token."""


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
    cache_kind: Hashable = None
    """Whatever else its keys depend on, besides its class, the adapter and the tokens. Only equal kinds share keys."""
    moves_tokens = False
    """Whether a token can end at another place than the one that it was chosen for. It then has no logprobs."""
    concurrency = 1
    """How many requests are in progress, this one included. The engine sets it before each call of `segments`."""
    answer: list[int] | None = None
    """Set it to end the request. The engine cuts it after its first end token."""
    probabilities: dict[str, float] | None = None
    """Of each answer that it could have given, if it weighs them all."""

    def __init__(self, model: DecodingModel, request: Request) -> None:
        self.model, self.request = model, request
        may_end, restrict = request.canvas is None, self._restrict if request.constraint else None
        self.sampler = TokenSampler(model, request.settings, request.rng, may_end, request.barred, restrict)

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

    def gaps(self) -> Sequence[Gaps]:
        """What the rows that it gives its `sampler` in this pass choose. Without this, it is refused a constraint."""
        raise NotImplementedError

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

    def end_of_blocks(self, size: int) -> int:
        """The position at which whole blocks of this size, from the prompt's end on, have room for the answer."""
        if size > max(self.request.length, self.model.block_size, _LONGEST_BLOCK):
            problem = f"--block-length is over {_LONGEST_BLOCK:,}, and longer than the answer can be. Lower it."
            raise LoraKitError(problem, option="block_length")
        stop = len(self.request.prompt) + math.ceil(self.request.length / size) * size
        return min(stop, self.model.max_length or stop)

    def _restrict(self, logits: NDArray[np.float32], draws: Sequence[Draw]) -> list[int]:
        constraint, gaps, tokens = self.request.constraint, self.gaps(), list[int]()
        if not constraint or sum(len(each.places) for each in gaps) != len(logits):
            raise LoraKitError(f"The `gaps` of {type(self).__name__} do not match its rows. Fix its plugin.")
        for each in gaps:
            own = slice(len(tokens), len(tokens) + len(each.places))
            tokens += constraint.restrict(logits[own], each, draws[own])
        return tokens


class Constraint(ABC):
    """Holds one request's answer to a form, whichever decoder writes it. Offer it through the `constraints` hook."""

    completes = False
    """Whether an answer that it accepts is complete even with no end token, and so was not cut off."""

    def __init__(self, model: DecodingModel, request: Request) -> None:
        self.model, self.request = model, request

    @classmethod  # noqa: B027
    def check_supported(cls, model: DecodingModel, settings: Any) -> None:
        """Refuse a model or settings that it cannot serve. It may be called before the weights are loaded."""

    def decoder(self, kind: type[Decoder]) -> Decoder:
        """The one that the engine runs. `kind` is the class that the request's options chose."""
        return kind(self.model, replace(self.request, constraint=self))

    @abstractmethod
    def restrict(self, logits: NDArray[np.float32], gaps: Gaps, draws: Sequence[Draw]) -> list[int]:
        """A token for each row of logits [rows, vocabulary], such that any of them can be kept together.

        A row's `draw` picks from scores [vocabulary] by the request's temperature, top-k and top-p. Confidence is
        measured on the logits as this leaves them. A draft's `gaps` may hold tokens that it never chose.
        """

    def forced(self, answer: Sequence[int]) -> dict[int, int]:
        """By place, the tokens that need no pass, for any of the -1 in these first tokens of the answer."""
        return {}

    @abstractmethod
    def finish(self, ids: Sequence[int]) -> bool:
        """Whether the answer that the decoder ended with has the form. If not, the request ends with an error."""
