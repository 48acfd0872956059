"""Instruction tuning: masked diffusion, or next-token prediction for backbones that are not diffusion models."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lora_kit.common import LoraKitError
from lora_kit.common.devices import to_device
from lora_kit.data.examples import Example
from lora_kit.model import Model
from lora_kit.model.scoring import Scored, masked, with_shared_prefix
from lora_kit.objectives.base import Mean, Objective, Step
from lora_kit.parts import parts_of
from lora_kit.settings import NoiseSettings

_CONTEXT_DECAY = 0.3
_CONTEXT_REACH = 128  # a token further away would add less than 1e-20
_PADDED_SHARE = 0.25  # of the answers, with `long_canvas`


@dataclass(frozen=True, kw_only=True)
class _Complement(Step):
    """A step in which `draw` masks what it leaves unmasked in the step of the same seed."""

    drawn: list[int] = field(default_factory=list)


def context_weights(mask: NDArray[np.bool_]) -> NDArray[np.float64]:
    """For each masked token, the sum over unmasked tokens at each distance d of 0.5 p (1 - p)^(d - 1)."""
    side = 0.5 * _CONTEXT_DECAY * (1 - _CONTEXT_DECAY) ** np.arange(_CONTEXT_REACH)
    return np.convolve(~mask, np.concatenate([side[::-1], [0], side]))[_CONTEXT_REACH:-_CONTEXT_REACH][mask]


def token_losses(model: Model, items: Sequence[Scored]) -> tuple[Tensor, Tensor]:
    """One pass: every row's cross-entropy and its weight, each [rows] in float32."""
    targets = np.concatenate([np.empty(0, dtype=np.int64), *(item.targets for item in items)])
    parts, segments = parts_of(model), [item.segment for item in items if len(item)]
    if split := parts.network.sync_head(can_stay_split=True):
        losses = split.cross_entropy(parts.network.run(segments, parts.tokens), targets)
    else:
        losses = model.cross_entropy(model.states(segments), targets)
    weights = np.concatenate([np.empty(0), *(item.weights for item in items)])
    return losses, to_device(weights.astype(np.float32), losses.device)


def next_tokens(model: Model, example: Example) -> Scored:
    """Each answer token, given the tokens before it."""
    wanted = np.flatnonzero(example.answer)
    if model.pattern == "encoder-decoder":
        start = model.source.config["decoder_start_token_id"]
        segment = model.segment([start, *example.ids[wanted[:-1]]], source=example.ids[: wanted[0]])
    else:
        segment = model.segment(example.ids[: wanted[-1]], wanted - 1)
    return Scored(segment, example.ids[wanted], np.ones(len(wanted)))


def likelihood_draw(model: Model, example: Example, rng: np.random.Generator) -> Scored:
    """A draw of the answer's negative log-likelihood, or of the bound on it, by the backbone's own objective."""
    return model.objective.likelihood(model, example, rng)


def _bound_draw(model: Model, example: Example, level: float, rng: np.random.Generator) -> Scored:
    """Of L answer tokens, mask exactly k = 1 + floor(L * level), and weigh each by L / k (arXiv 2505.19223).

    With `level` uniform in [0, 1), the weighted losses sum to an unbiased estimate of the negative ELBO.
    """
    answer = np.flatnonzero(example.answer)
    count = min(1 + int(level * len(answer)), len(answer))
    mask = np.zeros(len(example), dtype=np.bool_)
    # Drawn so that equal generators mask two answers alike, even if their lengths differ.
    mask[answer[np.argsort(rng.random(len(answer)))[:count]]] = True
    return masked(model, example, mask, len(answer) / count)


class Supervised(Objective):
    """Loss = the sum of weighted cross-entropies / the answer tokens in the whole step (unweighted: the masked ones).

    Held-out loss is the negative log-likelihood per answer token or, for diffusion, the bound on it from `draws` draws.
    To change which tokens are masked, override `draw`; their weights, `noised`; the kind of noise, `training_input`.
    """

    example_type = Example
    command = "train"

    def __init__(self, noise: NoiseSettings | None = None, draws: int = 1) -> None:
        self._noise, self._draws = noise or NoiseSettings(), draws
        if not isinstance(self._noise, NoiseSettings):
            raise LoraKitError(f"The options of {type(self).__name__} must be NoiseSettings, or a subclass of it.")
        self._options = noise.model_dump() if noise else {}
        self._copies = self._noise.noise_draws * (1 + self._noise.complementary)
        low, high = (0.3, 0.8) if self._noise.weighting == "none" else (0.001, 1.0)
        self._low, self._high = self._noise.min_noise or low, self._noise.max_noise or high
        if self._low > self._high:
            raise LoraKitError(
                f"The lowest noise, {self._low}, is above the highest, {self._high}. "
                "Set both --min-noise and --max-noise."
            )

    def options(self) -> dict[str, Any]:
        return self._options

    def describe(self, model: Model) -> str:
        if type(self) is not Supervised:  # which may have any noise
            return super().describe(model)
        if not model.backbone.is_diffusion:
            return "next-token prediction"
        return "masked diffusion" if model.pattern == "full" else f"block diffusion in blocks of {model.block_size}"

    def describe_metrics(self, model: Model) -> str:
        if type(self) is not Supervised:
            return ""
        if not model.backbone.is_diffusion:
            return "loss is the negative log-likelihood of an answer token, in nats."
        if self._noise.weighting == "none":
            varying = "loss is the cross entropy of a masked token, in nats, and varies"
        else:
            weight = "context" if self._noise.weighting == "context" else "1 / the noise level"
            varying = f"cross entropy is that of a masked token, in nats, and loss weighs it by {weight}. Both vary"
        fixed = "eval loss has fixed noise, and bounds an answer token's negative log-likelihood."
        return f"{varying} with each step's noise. {fixed}"

    def check(self, model: Model) -> dict[str, Any]:
        self._check_noise(model)
        return {}

    def _check_noise(self, model: Model) -> None:
        canvas = self._noise.long_canvas
        if (canvas or self._copies > 1) and not model.backbone.is_diffusion:
            raise LoraKitError(
                f"--noise-draws, --complementary and --long-canvas need noise, and {model.backbone.name} has none. "
                "Leave them out."
            )
        if canvas and model.pattern != "full":
            raise LoraKitError("--long-canvas is for full attention: no block sees the masks after it. Leave it out.")
        if canvas and model.max_length and canvas > model.max_length:
            raise LoraKitError(f"--long-canvas is over the {model.max_length:,} tokens that the model takes. Lower it.")

    def lengths(self, example: Example) -> Sequence[int]:
        padding = max(0, (self._noise.long_canvas or 0) - int(example.answer.sum()))
        return [len(example) + padding] * self._copies

    def run(self, model: Model, step: Step) -> Mapping[str, Mean]:
        is_noised = step.training and model.backbone.is_diffusion
        examples = self._on_canvases(model, step) if is_noised else step.examples
        items, counts = self._noisy_copies(model, step, examples) if is_noised else self._likelihoods(model, step)
        loss, plain = Mean(), Mean()
        for group in step.passes([len(item) for item in items]):
            losses, weights = token_losses(model, [items[index] for index in group])
            total = losses @ weights
            step.backward(total / max(1, sum(counts)))
            loss = loss.plus(total, sum(counts[index] for index in group))
            plain = plain.plus(losses.sum(), len(losses))
        tokens = sum(map(len, examples)) * self._copies
        return {"loss": loss, "cross_entropy": plain} | ({"tokens": Mean(tokens, 1)} if self._noise.long_canvas else {})

    def _likelihoods(self, model: Model, step: Step) -> tuple[list[Scored], list[int]]:
        """What to score, and what each item adds to the loss's divisor."""
        draws = max(self._draws, step.draws) if model.backbone.is_diffusion else 1
        seeded = [(example, step.rng(index)) for index, example in enumerate(step.examples)] * draws
        return [self.likelihood(model, *pair) for pair in seeded], [int(each.answer.sum()) for each, _ in seeded]

    def _on_canvases(self, model: Model, step: Step) -> Sequence[Example]:
        """The step's examples, some with end tokens to the end of a long canvas."""
        if not (canvas := self._noise.long_canvas):
            return step.examples
        self._check_noise(model)  # a subclass's `check` may not have
        examples = list(step.examples)
        for index, example in enumerate(examples):
            rng = np.random.default_rng([step.seed, 5, step.first_place + index])
            room = min(canvas - int(example.answer.sum()), (model.max_length or 2**62) - len(example))
            if rng.random() < _PADDED_SHARE and room > 0 and example.ids[-1] in model.stop_ids:  # not if it was cut
                examples[index] = example.extended([model.chat.end_id] * int(rng.integers(1, room + 1)), True)
        return examples

    def _noisy_copies(self, model: Model, step: Step, examples: Sequence[Example]) -> tuple[list[Scored], list[int]]:
        """As `_likelihoods`. Padding is not counted as answer tokens, or it would weaken the answers' own loss."""
        seeds = np.random.default_rng([step.seed, 4]).integers(2**63, size=self._noise.noise_draws - 1).tolist()
        steps = [replace(step, examples=examples, seed=seed) for seed in (step.seed, *seeds)]
        if self._noise.complementary:
            steps += [_Complement(**vars(each)) for each in steps]
        items, counts = [], []
        for index, example in enumerate(step.examples):
            copies = [self.training_input(model, each, index) for each in steps]
            joined = with_shared_prefix(copies, step.token_budget) if len(copies) > 1 else []
            items += (own := joined or copies)
            if self._noise.weighting == "none":
                counts += [len(item.targets) for item in own]
            else:
                counts += [int(example.answer.sum()) * len(copies), *[0] * (len(own) - 1)]
        if isinstance(steps[-1], _Complement) and not steps[-1].drawn:
            raise LoraKitError(f"--complementary does not apply: {type(self).__name__} draws its own noise.")
        return items, counts

    def training_input(self, model: Model, step: Step, index: int) -> Scored:
        """A training example with its noise. For another kind of noise, override this and `likelihood`."""
        return self.noised(model, step.examples[index], *self.draw(step, index))

    def likelihood(self, model: Model, example: Example, rng: np.random.Generator) -> Scored:
        """Of L answer tokens, mask exactly k, with k uniform in 1 to L, and weigh each by L / k (arXiv 2505.19223)."""
        if not model.backbone.is_diffusion:
            return next_tokens(model, example)
        return _bound_draw(model, example, rng.random(), rng)

    def has_likelihood(self, model: Model) -> bool:
        is_own = type(self).likelihood is not Supervised.likelihood
        return is_own or model.backbone.uses_mask or not model.backbone.is_diffusion

    def likelihood_draws(self, model: Model, example: Example, count: int, rng: np.random.Generator) -> list[Scored]:
        """Every mask if there are no more than `count`, and else masks whose sizes are evenly spread."""
        if not model.backbone.is_diffusion or type(self).likelihood is not Supervised.likelihood:
            return super().likelihood_draws(model, example, count, rng)
        answer, places = np.flatnonzero(example.answer), np.arange(len(example))
        if 2 ** len(answer) - 1 <= count:
            # A mask of k tokens has the probability 1 / (L C(L, k)), and the weight L / k.
            return [
                masked(model, example, np.isin(places, chosen), 1 / (k * math.comb(len(answer), k)))
                for k in range(1, len(answer) + 1)
                for chosen in itertools.combinations(answer, k)
            ]
        levels = (np.arange(count) + rng.random()) / count
        draws = [_bound_draw(model, example, *pair) for pair in zip(levels, rng.spawn(count), strict=True)]
        return [replace(draw, weights=draw.weights / count) for draw in draws]

    def noise_quantile(self, step: Step, index: int) -> Any:
        """Where an example's noise level lies from the highest, 0, to the lowest, 1: one number, or one for each token.

        The step's are evenly spaced, from one random offset.
        """
        offset = np.random.default_rng([step.seed, 2, step.first_place]).random()
        return (offset + index / len(step.examples)) % 1

    def draw(self, step: Step, index: int) -> tuple[NDArray[np.bool_], Any]:
        """An example's mask and noise level."""
        level = self._high - (self._high - self._low) * self.noise_quantile(step, index)
        answer = step.examples[index].answer
        uniform = step.rng(index).random(len(answer))
        if isinstance(step, _Complement):  # mirrored within the range, so each copy alone has the usual distribution
            level, uniform = self._low + self._high - level, 1 - uniform
            step.drawn.append(index)
        return answer & (uniform < level), level

    def noised(self, model: Model, example: Example, mask: NDArray[np.bool_], level: Any) -> Scored:
        if self._noise.weighting == "context":
            return masked(model, example, mask, context_weights(mask))
        weights = np.broadcast_to(1 / level if self._noise.weighting == "inverse" else 1.0, mask.shape)
        return masked(model, example, mask, weights[mask])
