"""Each loss against a plain implementation of its formula, on whole logits."""

import itertools
import math

import numpy as np
import pytest
import torch

import lora_kit
from lora_kit import Prompt
from lora_kit.network.network import Network
from lora_kit.objectives import masked
from lora_kit.scores import Rewards
from lora_kit_rl.certainty import CertaintyForcing
from lora_kit_rl.estimators import ESPO, DiffuGRPO, GroupNoise, advantages
from lora_kit_rl.likelihoods import SharedPass
from lora_kit_rl.policy import GRPO, Experience
from lora_kit_rl.prompts import answered, on_canvas
from lora_kit_rl.rollouts import Rollout, roll_out
from lora_kit_rl.settings import GRPOSettings, RolloutSettings
from support import close, gradients, load, randomize, training_step

PROMPTS = [Prompt("", [], None, ids, None) for ids in ([5, 17, 200, 31, 8, 99, 4, 60, 61], [40, 41, 42], [7, 8])]
REWARDS = np.array([[1, 0, 0.25], [2, 2, 2], [0, 3, 0]])
L = 4


def adapted(source="dream", **options):
    model = load(source, **options)
    model.add_adapter(rank=2)
    return randomize(model)


def objective_for(model, decoding=None, **settings):
    generation = RolloutSettings(**{"max_new_tokens": L, "temperature": 1.0} | (decoding or {}))
    objective = GRPO(Rewards("exact", None), GRPOSettings(**{"group_size": 3} | settings), generation)
    objective.check(model)
    objective.prepare(model)
    for name in set(model.notes) - {None, model.active_adapter}:
        randomize(model, name, seed=len(name))
    return objective


def log_probabilities(model, ids):
    """[length, vocabulary]: of the token at each position."""
    (logits,) = model.logits([ids])
    return logits.log_softmax(-1).roll(model.backbone.shift if model.backbone.is_diffusion else 1, 0)


def under_each(model, function):
    """The policy's value, the old one's and the reference's."""
    found = [function()]
    for name in ("grpo-old", "grpo-reference"):
        with torch.no_grad(), model.using_adapter(name):
            found.append(function())
    return found


def clipped(ratio, advantage, epsilon):
    return torch.minimum(ratio * advantage, ratio.clamp(1 - epsilon, 1 + epsilon) * advantage)


@pytest.mark.parametrize("budget", [1, 4096])
@pytest.mark.parametrize("name", ["espo", "diffu-grpo", "replay", "causal"])
def test_the_gradient_is_the_formulas(name, budget, toys):
    model = adapted(toys("llama") if name == "causal" else "dream")
    model.allowed_tokens[:] = True
    model.allowed_tokens[model.mask_id or 0] = name != "replay"
    chosen = {} if name == "causal" else {"estimator": name, "stage_passes": 2 if name == "replay" else 1}
    objective = objective_for(model, updates=2, beta=0.3, epsilon=0.1, **chosen)
    end, mask_id, step = model.chat.end_id, model.mask_id, training_step(model, PROMPTS, budget)
    answers = [[9, 10, 11, 12], [9, 10, end], [9, 10, 11, 12]] * 3
    rollouts = [Rollout("", ids, 4, False, [*ids, mask_id][:L], [2, 0, 1, 3]) for ids in answers]
    experience = Experience(rollouts, advantages(objective.estimator, REWARDS).tolist(), {})
    metrics = objective.update(model, step, experience, is_fresh=False)
    ours, parts, loss = gradients(model), iter(objective._parts(model, step, experience)), 0
    for group, sample in itertools.product((0, 2), range(3)):  # the second group has no signal
        prompt, ids, rewards = PROMPTS[group].ids, answers[sample], REWARDS[group]
        advantage = rewards[sample] - (rewards if name == "diffu-grpo" else np.delete(rewards, sample)).mean()
        start, canvas = len(prompt), np.array(prompt + ids + [end] * (L - len(ids)))
        inputs = [item.segment.ids for item in next(parts).items]  # for their random masks

        def scored(noisy, at, canvas=canvas):
            logs = log_probabilities(model, noisy)
            if name == "replay":
                logs = logs.masked_fill(~model.allowed_tokens, -torch.inf).log_softmax(-1)
            return logs[at, canvas[at]]

        def values(start=start, ids=ids, canvas=canvas, inputs=inputs):
            at = np.arange(start, start + len(ids))
            if name == "espo":
                masks = [np.flatnonzero(noisy == mask_id) for noisy in inputs]
                assert sorted([*masks[0], *masks[1]]) == list(range(start, start + L)) and len(masks) == 4
                return (
                    sum((L + 1) / len(m) * scored(x, m).sum() for x, m in zip(inputs, masks, strict=True) if len(m)) / 4
                )
            if name == "diffu-grpo":
                assert (inputs[0][start:] == mask_id).all()
                return scored(inputs[0], at)
            if name == "causal":
                return scored(canvas, at)
            second = canvas.copy()
            second[[start, start + 3]] = mask_id
            return torch.cat([scored([*canvas[:start], *[mask_id] * L], at[1:3]), scored(second, at[::3])])

        now, old, reference = under_each(model, values)
        if name == "espo":
            own = -clipped(((now - old) / L).exp(), advantage, 0.1) + 0.3 * (now - reference) ** 2 / (2 * L)
        else:
            own = -clipped((now - old).exp(), advantage, 0.1) + 0.3 * ((reference - now).exp() - (reference - now) - 1)
        loss = loss + own.sum() / {"espo": 9, "replay": 9 * L}.get(name, sum(map(len, answers)))
    loss.backward()
    close(ours, gradients(model), 1e-5)
    assert max(float(each.abs().max()) for each in ours.values()) > 1e-3
    assert float(metrics["loss"].total) / metrics["loss"].count == pytest.approx(loss.item(), abs=1e-5)
    assert 0 < metrics["clip_ratio"].total < metrics["clip_ratio"].count


@pytest.mark.parametrize(("family", "options"), [("dream", {}), ("llada2", {"block_size": 2})])
def test_replay_is_the_policy_gradient_by_full_enumeration(family, options):
    """Over every pair of answers of two tokens out of three, one of which ends the answer."""
    model, prompt = adapted(family, **options), Prompt("", [], None, [5, 17], None)
    tokens, mask_id = [9, 10, model.chat.end_id], model.mask_id
    model.allowed_tokens[:] = False
    model.allowed_tokens[tokens], model.stop_ids = True, frozenset(tokens[-1:])
    objective = objective_for(model, {"max_new_tokens": 2, "temperature": 5}, estimator="replay", group_size=2)
    step = training_step(model, [prompt])
    seen = {tuple(each.ids): each for each in roll_out(model, step, objective.decoding_settings, 100, True)}
    assert len(seen) == 7

    def probability(ids):
        canvases = ([*prompt.ids, *ids[:at], *[mask_id] * (2 - at)] for at in range(len(ids)))
        steps = ((log_probabilities(model, each)[2 + at, tokens] / 5).softmax(0) for at, each in enumerate(canvases))
        return math.prod(each[tokens.index(token)] for each, token in zip(steps, ids, strict=True))

    reward = dict(zip(sorted(seen), np.random.default_rng(0).random(7), strict=True))
    chance = {ids: probability(ids) for ids in seen}
    close(sum(chance.values()), torch.tensor(1.0))
    (-sum(chance[ids] * reward[ids] for ids in seen) / 2).backward()
    wanted = gradients(model)
    pairs = list(itertools.product(seen, repeat=2))
    found = advantages(objective.estimator, np.array([[reward[ids] for ids in pair] for pair in pairs]))
    found *= len(pairs) * np.array([[(chance[a] * chance[b]).item()] for a, b in pairs])
    experience = Experience([seen[ids] for pair in pairs for ids in pair], found.tolist(), {})
    objective.update(model, training_step(model, [prompt] * len(pairs)), experience, is_fresh=True)
    close(gradients(model), wanted, 1e-5)
    assert max(float(each.abs().max()) for each in wanted.values()) > 1e-3


@pytest.mark.parametrize(("family", "options"), [("dream", {}), ("llada2", {"block_size": 2})])
def test_espo_weighs_each_token_once_on_average(family, options):
    model = load(family, **options)
    estimator, total = ESPO(GRPOSettings(), model.decoding(max_new_tokens=L)), {}
    rollout = Rollout("", [9, model.chat.end_id], 1, False, [], [])
    for draw in range(600):
        for item in estimator.parts(model, [5, 6, 7], rollout, GroupNoise(draw, (draw + 0.5) / 600))[0]:
            for position, weight in zip(item.segment.positions[item.segment.rows], item.weights, strict=True):
                total[position] = total.get(position, 0) + weight * L / 600
    assert list(total.values()) == pytest.approx([1] * (3 if options else L), abs=0.06)


def test_the_published_settings_are_the_defaults():
    model, rollout = load(), Rollout("", [9], 1, False, [], [])
    espo, d1 = (kind(GRPOSettings(), model.decoding(max_new_tokens=L)) for kind in (ESPO, DiffuGRPO))
    ((item,),) = d1.parts(model, [5] * 2000, rollout, GroupNoise(0, 0))
    assert (item.segment.ids[:2000] == model.mask_id).mean() == pytest.approx(0.15, abs=0.02)
    assert (espo.epsilon, d1.epsilon) == (0.2, 0.5)


def test_a_token_is_scored_as_the_sampler_drew_it():
    model = load()
    settings, end = model.decoding(temperature=0.5, end_penalty=-3), model.chat.end_id
    example = answered([5, 6], [end])
    found = SharedPass([(0, masked(model, example, example.answer, 1.0))], 99).log_probabilities(model, settings)
    logits = log_probabilities(model, [5, 6, model.mask_id])[2].masked_fill(~model.allowed_tokens, -math.inf)
    logits[list(model.stop_ids)] += 3
    close(found[0], (logits / 0.5).log_softmax(0)[end])


def test_an_answer_that_was_cut_off_is_not_taught_to_end():
    model = load("llada2", block_size=8)
    example = on_canvas(model, answered([5, 6], [9, 10]), 2)
    assert example.ids[example.answer].tolist() == [9, 10] and example.ids[4:].tolist() == [model.mask_id] * 4


def test_a_prompts_clean_blocks_are_run_once():
    model = adapted("llada2", block_size=2)
    estimator = ESPO(GRPOSettings(), model.decoding(max_new_tokens=L))
    rollouts = [Rollout("", ids, 1, False, [], []) for ids in ([9, 10, 11, 12], [9, 13], [9, 10, 11, 12])]
    items = [item for each in rollouts for item in estimator.parts(model, range(5, 36), each, GroupNoise(0, 0.6))[0]]
    shared = SharedPass([(0, item) for item in items], 4096)
    close(shared.log_probabilities(model), -lora_kit.objectives.token_losses(model, items)[0])
    assert sum(map(len, shared.sequences)) < sum(map(len, items)) / 4


def test_only_what_teaches_is_run(monkeypatch):
    model, passes = adapted(), []
    objective, step = objective_for(model), training_step(model, PROMPTS)
    run_pass = Network.run
    monkeypatch.setattr(Network, "run", lambda *given: passes.append(given[1]) or run_pass(*given))
    rollouts = roll_out(model, step, objective.decoding_settings, 3)
    assert len(passes[0]) == len(PROMPTS), "A group's first passes are the same."
    passes.clear()
    objective.update(model, step, Experience(rollouts, advantages(objective.estimator, REWARDS).tolist(), {}), True)
    assert len(passes) == 1 and {len(segment) for segment in passes[0]} == {9 + L, 2 + L}


def test_an_answer_without_a_reward_is_left_out():
    found = advantages(
        objective_for(adapted(), scale_rewards=True).estimator, np.array([[1, np.nan, 0], [np.nan, 1, 1]])
    )
    assert found == pytest.approx(np.array([[1, 0, -1], [0, 0, 0]]) / (0.5**0.5 + 1e-4))


def test_certainty_forcing_is_its_formula():
    model = adapted()
    teacher = model.decoding(max_new_tokens=12, block_length=4, steps=3, end_penalty=99)
    prompts = [each.ids for each in PROMPTS]
    examples = list(map(answered, prompts, model.generate_ids(prompts, **teacher.given())))
    objective, step = CertaintyForcing(2.0, teacher, {}), training_step(model, examples, token_budget=40)
    metrics = objective.run(model, step)
    ours, loss = gradients(model), 0
    for index, example in enumerate(examples):
        items = objective.draw(model, example, step.rng(index))
        block = sorted(row + 1 for item in items for row in item.segment.rows)
        assert block == list(range(block[0], block[0] + 4)) and (len(example) - block[0]) % 4 == 0
        for item in filter(len, items):
            noisy, at = item.segment.ids, item.segment.rows + 1
            assert np.flatnonzero(noisy != example.ids).tolist() == [*at, *range(block[-1] + 1, len(example))]
            logs, targets = log_probabilities(model, noisy)[at], torch.tensor(example.ids[at])
            entropy = torch.distributions.Categorical(logits=logs / 0.5).entropy()[logs.argmax(-1) == targets]
            loss = loss + torch.nn.functional.nll_loss(logs, targets) + 2 * entropy.sum() / max(1, len(entropy))
    (loss / 3).backward()
    close(ours, gradients(model))
    assert metrics["entropy"].total > 0
