import itertools
import math

import numpy as np
import pytest
import torch

import lora_kit
from lora_kit import LoraKitError
from lora_kit.objectives import Supervised, likelihood_draw, masked, token_losses
from lora_kit.objectives.supervised import context_weights
from lora_kit.settings import NoiseSettings
from support import FAMILIES, close, example, gradients, load, load_adapted, training_step

EXAMPLES = [example(5 + 9 * n, 30 - 4 * n, n) for n in range(5)]


def step(model, examples=EXAMPLES, budget=4096, first_place=0):
    return training_step(model, examples, budget, seed=1, first_place=first_place)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("weighting", ["inverse", "none", "context"])
def test_weightings_whatever_the_passes(family, weighting):
    model, objective = load_adapted(family), Supervised(NoiseSettings(weighting=weighting))
    total = masked_count = 0
    for index, one in enumerate(EXAMPLES):
        mask, level = objective.draw(step(model), index)
        assert not mask[~one.answer].any() and (0.3 <= level <= 0.8 if weighting == "none" else 0.001 < level <= 1)
        weights = {"inverse": 1 / level, "none": 1, "context": torch.tensor(context_weights(mask)).float()}[weighting]
        total += (token_losses(model, [masked(model, one, mask, 1)])[0] * weights).sum()
        masked_count += mask.sum()
    wanted = total / (masked_count if weighting == "none" else sum(one.answer.sum() for one in EXAMPLES))
    wanted.backward()
    wanted_gradients = gradients(model)
    for budget in (1, 100, 4096):
        loss = objective.run(model, step(model, budget=budget))["loss"]
        close(loss.total / loss.count, wanted.detach())
        close(gradients(model), wanted_gradients)


def test_context_weights():
    mask = np.random.default_rng(0).random(300) < 0.6
    wanted = [sum(0.15 * 0.7 ** (abs(i - j) - 1) for j in np.flatnonzero(~mask)) for i in np.flatnonzero(mask)]
    np.testing.assert_allclose(context_weights(mask), wanted)


def test_noise_levels_are_spread_evenly_and_differ_between_steps():
    levels = [sorted(Supervised().draw(step(None, first_place=at), n)[1] for n in range(5)) for at in (0, 5)]
    np.testing.assert_allclose(np.diff(levels), 0.999 / 5)
    assert levels[0] != levels[1]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_step_with_no_masked_token_has_no_loss_and_no_gradient(family):
    model = load_adapted(family)
    loss = Supervised(NoiseSettings(min_noise=1e-9, max_noise=1e-9)).run(model, step(model))["loss"]
    assert loss.total == 0 and not any(grad.any() for grad in gradients(model).values())


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_the_bounds_mean_matches_full_enumeration(family):
    model, one = load(family), example(30, 4)  # for LLaDA2 the answer crosses a block's edge

    def total(items):
        losses, weights = token_losses(model, items)
        return float(losses @ weights)

    subsets = [subset for k in range(1, 5) for subset in itertools.combinations(range(30, 34), k)]
    exact = total([masked(model, one, np.isin(range(34), s), 1 / len(s) / math.comb(4, len(s))) for s in subsets])
    rng = np.random.default_rng(0)
    assert total([likelihood_draw(model, one, rng) for _ in range(1000)]) / 1000 == pytest.approx(exact, rel=0.02)


def test_a_causal_model_has_nothing_to_mask_with(toys):
    with pytest.raises(LoraKitError, match="causal-lm has no mask token"):
        masked(load(toys("llama")), EXAMPLES[0], EXAMPLES[0].answer, 1.0)


def test_noise_options_go_to_an_objective_that_is_given(tmp_path):
    with pytest.raises(LoraKitError, match=r"--weighting does not apply: .*Supervised\(NoiseSettings"):
        lora_kit.train(load(), EXAMPLES, tmp_path, objective=Supervised(), weighting="none")
    run = lora_kit.train(load(), EXAMPLES, tmp_path, objective=Supervised(NoiseSettings(weighting="none")), steps=1)
    assert run.metrics[0]["loss"] == pytest.approx(run.metrics[0]["cross_entropy"])
