"""Chooses tokens from logits, and says how sure each choice is. Nothing here waits for the device, or sorts."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lora_kit.common.devices import to_device
from lora_kit.parts import DecodingModel
from lora_kit.settings import DecodeSettings

_ROWS = 256  # of float32 logits at a time
_CPU_VALUES = 1 << 18  # for each thread: few enough to stay in its cache, which is four times as fast

Draw = Callable[[NDArray[np.float32]], int]
Restrict = Callable[[NDArray[np.float32], Sequence[Draw]], list[int]]


class Choice(NamedTuple):
    """Each is [rows]: tensors from `Decoder.choose`, and NumPy arrays by the time that `Decoder.update` gets them."""

    tokens: Any
    probability: Any
    """Of those tokens, before temperature, top-k and top-p."""
    confidence: Any
    """By the measure that --confidence names."""
    entropy: Any
    """In nats. Zeros, unless --confidence or --entropy-threshold needs it."""


class TokenSampler:
    """Applies one request's temperature, top-k, top-p and end penalty. It picks only the model's `allowed_tokens`.

    A decoder's second sampler must be given the `restrict` of its first, which applies the request's constraint.
    """

    def __init__(
        self,
        model: DecodingModel,
        settings: DecodeSettings,
        rng: np.random.Generator,
        may_end: bool = True,
        barred: frozenset[int] = frozenset(),
        restrict: Restrict | None = None,
    ) -> None:
        self.restrict = restrict
        needs_entropy = settings.confidence == "entropy" or settings.entropy_threshold is not None
        options = settings.temperature, settings.top_k, settings.top_p, settings.confidence
        end_bias = -settings.end_penalty if may_end else -np.inf
        self._sampling = Sampling(model, end_bias, frozenset(barred), needs_entropy, *options)
        self._rng, self._numbers, self._expected = rng, list[int](), list[int]()

    def __call__(self, logits: Tensor) -> Choice:
        """logits [rows, vocabulary]"""
        if self.restrict:
            return self._sampling.choose_within(logits, self._draw, self.restrict)
        return self._sampling.choose(logits, [self._draw], [len(logits)])[0]

    def expect(self, places: Sequence[int]) -> None:
        """Say in `segments`, for every pass, which token of the answer each row chooses, counted from 0.

        Each place has one random number, so the answer is the one that a token a pass would give.
        """
        if self._sampling.temperature:
            self._numbers += self._rng.integers(2**31, size=max(0, max(places) + 1 - len(self._numbers))).tolist()
            self._expected = [self._numbers[place] for place in places]

    def shared(self) -> Any:
        """For `Decoder.shared_sampling`: all that it does. None under a constraint, or for a subclass."""
        return (self._sampling, self._draw) if type(self) is TokenSampler and not self.restrict else None

    def _draw(self, rows: int) -> Any:
        return self._expected or self._rng.integers(2**31, size=rows)


class Sampling(NamedTuple):
    model: DecodingModel
    end_bias: float
    barred: frozenset[int]
    needs_entropy: bool
    temperature: float
    top_k: int | None
    top_p: float | None
    confidence: str

    def choose(self, logits: Tensor, draws: Sequence[Callable[[int], Any]], rows: list[int]) -> list[Choice]:
        """For several requests, from the logits of all their rows. Each draws its own random numbers."""
        uniform, bias, size = logits[:, 0], self._bias(logits.device), _rows_at_once(logits)
        if self.temperature:
            numbers = np.concatenate([draw(count) for draw, count in zip(draws, rows, strict=True)])
            uniform = to_device(numbers, logits.device)  # in 2^-31
        parts = [self._choose(own + bias, at) for own, at in zip(logits.split(size), uniform.split(size), strict=True)]
        columns = (torch.cat(column).split(rows) for column in zip(*parts, strict=True))
        return [Choice(*own) for own in zip(*columns, strict=True)]

    def choose_within(self, logits: Tensor, numbers: Callable[[int], Any], restrict: Restrict) -> Choice:
        """On the host, where a constraint works. This alone waits for the device."""
        values = (logits + self._bias(logits.device)).cpu()
        uniform = torch.as_tensor(numbers(len(values))) if self.temperature else values[:, 0]

        def draw(row: int, scores: NDArray[np.float32]) -> int:
            own = torch.from_numpy(scores)[None]
            return int(self._sample(own, uniform[row, None]) if self.temperature else scores.argmax())

        draws = [functools.partial(draw, row) for row in range(len(values))]
        # Logits that are not finite go on unrestricted, for the engine to report.
        tokens = restrict(values.numpy(), draws) if values.amax().isfinite() else [0] * len(values)
        size = _rows_at_once(values)
        pairs = zip(values.split(size), torch.tensor(tokens).split(size), strict=True)
        parts = [self._measure(own.softmax(-1), chosen) for own, chosen in pairs]
        return Choice(*(to_device(torch.cat(column), logits.device) for column in zip(*parts, strict=True)))

    def _bias(self, device: torch.device) -> Tensor:
        allowed = self.model.allowed_tokens.cpu().numpy().tobytes()
        return _bias(allowed, frozenset(self.model.stop_ids), self.end_bias, self.barred, device)

    def _choose(self, logits: Tensor, uniform: Tensor) -> Choice:
        probabilities = logits.softmax(-1)
        tokens = self._sample(logits, uniform) if self.temperature else _argmax(probabilities)
        return self._measure(probabilities, tokens)

    def _measure(self, probabilities: Tensor, tokens: Tensor) -> Choice:
        confidence = probability = probabilities.gather(1, tokens[:, None])[:, 0]
        entropy = torch.special.entr(probabilities).sum(-1) if self.needs_entropy else torch.zeros_like(probability)
        if self.confidence == "margin":
            confidence = -probabilities.topk(2).values.diff()[:, 0]
        return Choice(tokens, probability, -entropy if self.confidence == "entropy" else confidence, entropy)

    def _sample(self, logits: Tensor, uniform: Tensor) -> Tensor:
        """By the inverse of the cumulative distribution, at `uniform` [rows]."""
        tokens = None
        if self.top_k and self.top_k < logits.shape[1]:
            logits, tokens = logits.topk(self.top_k)
        probabilities = ((logits - logits.amax(-1, keepdim=True)) / max(self.temperature, 1e-30)).softmax(-1)
        # As integers, sums are exact and a token of probability 0 can never be hit.
        mass = (probabilities.nan_to_num(0) * 2.0**52).long()
        if self.top_p and self.top_p < 1:
            mass *= _in_nucleus(probabilities, mass, self.top_p)
        cumulative = mass.cumsum(-1)
        wanted = (cumulative[:, -1:] >> 31) * uniform[:, None]
        picked = torch.searchsorted(cumulative, wanted, right=True).clamp(max=mass.shape[1] - 1)
        return (picked if tokens is None else tokens.gather(1, picked))[:, 0]


@functools.lru_cache(maxsize=8)
def _bias(
    allowed: bytes, ends: frozenset[int], end_bias: float, barred: frozenset[int], device: torch.device
) -> Tensor:
    """[vocabulary], to add to the logits."""
    bias = np.where(np.frombuffer(allowed, np.bool_), 0, -np.inf).astype(np.float32)
    bias[list(ends)] = end_bias
    bias[[token for token in barred if token < len(bias)]] = -np.inf
    return to_device(bias, device)


def _rows_at_once(logits: Tensor) -> int:
    return max(1, _CPU_VALUES // logits.shape[1]) * torch.get_num_threads() if logits.is_cpu else _ROWS


def _argmax(values: Tensor) -> Tensor:
    """[rows, vocabulary] -> [rows]. On a CPU, NumPy's is several times faster than PyTorch's."""
    return torch.from_numpy(values.numpy().argmax(-1)) if values.is_cpu else values.argmax(-1)


def _in_nucleus(probabilities: Tensor, mass: Tensor, top_p: float) -> Tensor:
    """[rows, vocabulary]: true where the more probable tokens make up less than `top_p`.

    Floats of 0 to 1 are ordered as their 30 low bits are, so three histograms of 10 bits find the last such token.
    """
    bits = probabilities.nan_to_num(0).view(torch.int32).long()
    wanted = (mass.sum(-1, keepdim=True).float() * top_p).long().clamp(min=1)  # and not yet above the cut
    cut = torch.zeros_like(wanted)
    for shift in (20, 10, 0):
        digits = (bits >> shift) - (cut << 10)
        in_question = mass * ((digits >= 0) & (digits < 1024))
        histogram = mass.new_zeros(len(mass), 1024).scatter_add_(1, digits.clamp(0, 1023), in_question)
        above = histogram.sum(-1, keepdim=True) - histogram.cumsum(-1)  # [rows, 1024]: the mass of higher digits
        digit = (above >= wanted).sum(-1, keepdim=True).clamp(max=1023)
        cut, wanted = (cut << 10) + digit, wanted - above.gather(1, digit)
    return bits >= cut
