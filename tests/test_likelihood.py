"""`Model.log_likelihood`, against sums that are written out here over whole logits."""

import functools
import itertools
from unittest import mock

import numpy as np
import pytest
import torch
import transformers

from lora_kit import LoraKitError
from lora_kit.network.network import Network
from lora_kit.objectives import Supervised, masked
from support import REFERENCE, load, load_adapted, randomize, slow

PROMPT, ANSWER = [5, 17, 200, 31, 8, 99], [40, 7, 123, 64]
dream = functools.cache(lambda: load_adapted("dream"))


@torch.no_grad()
def log_probabilities(model, clean, hidden, at, guidance=0.0):
    """[vocabulary], at one position, with those in `hidden` masked. Blocks before the position's own are clean."""
    first = at // model.block_size * model.block_size if model.pattern == "block-causal" else 0

    def logits(masks):
        ids = [model.mask_id if place in masks else token for place, token in enumerate(clean)]
        return model.logits([ids])[0][at - model.backbone.shift].double()

    hidden = {place for place in hidden if place >= first}
    with_prompt = logits(hidden)
    without = logits(hidden | set(range(len(PROMPT)))) if guidance else with_prompt
    return (without + (1 + guidance) * (with_prompt - without)).log_softmax(-1)


def over_all_orders(model, answer, suffix=(), guidance=0.0):
    """The ELBO in its other form: the mean log-likelihood over every order of revealing the answer's tokens."""
    clean, places = [*PROMPT, *answer, *suffix], range(len(PROMPT), len(PROMPT) + len(answer))
    term = functools.cache(lambda hidden, at: log_probabilities(model, clean, hidden, at, guidance)[clean[at]].item())
    orders = itertools.permutations(places)
    return np.mean([sum(term(frozenset(order[n:]), at) for n, at in enumerate(order)) for order in orders])


def value(model, answer=ANSWER, **options):
    return model.log_likelihood([PROMPT], [answer], **options)[0].value


@pytest.mark.parametrize("family", ["dream", "llada", "llada2", *slow("sdar", "llada_moe")])
@pytest.mark.parametrize("options", [{}, {"guidance": 0.5, "suffix": [9, 11]}], ids=["plain", "guided"])
def test_the_bound_is_the_mean_over_all_orders(family, options):
    model = load_adapted(family, **{"block_size": 4} if family in ("llada2", "sdar") else {})
    assert value(model, **options) == pytest.approx(over_all_orders(model, ANSWER, **options), abs=1e-4)


def test_draws_are_unbiased_and_better_than_independent_ones():
    model, exact = dream(), over_all_orders(dream(), ANSWER)
    spread = np.array([value(model, draws=8, seed=seed) for seed in range(100)])
    single = np.array([value(model, draws=1, seed=seed) for seed in range(100)])
    assert abs(spread.mean() - exact) < 3 * spread.std() / 10
    assert abs(single.mean() - exact) < 3 * single.std() / 10
    assert 0 < spread.std() < single.std() / 8**0.5


@pytest.mark.parametrize("family", ["dream", "llada2", "nemotron"])
def test_neighbours_and_the_budget_change_nothing(family):
    model = load(REFERENCE / family / "model", **{} if family == "dream" else {"block_size": 4})
    prompts, answers = [PROMPT, PROMPT[:3], PROMPT, PROMPT], [list(range(20, 32)), ANSWER, [7], list(range(50, 62))]
    together = model.log_likelihood(prompts, answers, draws=16)
    for prompt, answer, found in zip(prompts, answers, together, strict=True):
        (alone,) = model.log_likelihood([prompt], [answer], draws=16, token_budget=1)
        assert alone.value == pytest.approx(found.value, abs=1e-4)


def test_passes_are_full_and_equal_inputs_run_once():
    model = dream()
    with mock.patch.object(model, "states", wraps=model.states) as states:
        model.log_likelihood([PROMPT] * 4, [[7], [8], [9], [10]])
        assert [len(call.args[0]) for call in states.call_args_list] == [1]
        states.reset_mock()
        model.log_likelihood([PROMPT], [list(range(20, 64))], draws=40, token_budget=500)
    sizes = [sum(map(len, call.args[0])) for call in states.call_args_list]
    assert sizes[:4] == [500] * 4 and sum(sizes[4:]) <= 100  # the rest is the check for greedy


def test_the_head_may_take_the_rows_in_chunks():
    whole = value(dream(), guidance=1.0)
    with mock.patch.object(Network, "head_rows", 3):
        assert value(dream(), guidance=1.0) == pytest.approx(whole, abs=1e-4)


@pytest.mark.parametrize("name", ["llama", "t5", *slow("gpt2", "gemma2", "bart")])
def test_exact_values_are_transformers_own(name, toys):
    model, answers = load(toys(name)), [ANSWER, ANSWER[:1], [*ANSWER[:3], 9]]
    kind = transformers.AutoModelForSeq2SeqLM if model.chat.has_encoder else transformers.AutoModelForCausalLM
    stock = kind.from_pretrained(toys(name)).eval()
    for answer, found in zip(answers, model.log_likelihood([PROMPT] * 3, answers), strict=True):
        ids, labels = (PROMPT, answer) if model.chat.has_encoder else (PROMPT + answer, [-100] * len(PROMPT) + answer)
        loss = stock(input_ids=torch.tensor([ids]), labels=torch.tensor([labels])).loss.item()
        assert found.value == pytest.approx(-loss * len(answer), abs=1e-4)


@pytest.mark.parametrize("name", ["llama", "dream", "llada2"])
def test_only_the_greedy_answer_is_greedy(name, toys):
    model, greedy = load(toys(name)), []
    for at in range(len(PROMPT), len(PROMPT) + 3):
        if model.mask_id is None:
            greedy.append(int(model.logits([PROMPT + greedy])[0][-1].argmax()))
        else:
            ids = [*PROMPT, *greedy, 0, 0, 0][: len(PROMPT) + 3]
            greedy.append(int(log_probabilities(model, ids, range(at, len(ids)), at).argmax()))
    answers = [greedy, *([*greedy[:n], (greedy[n] + 1) % 300, *greedy[n + 1 :]] for n in range(3))]
    assert [each.is_greedy for each in model.log_likelihood([PROMPT] * 4, answers)] == [True, False, False, False]


def test_the_active_adapter_counts_and_its_dropout_does_not():
    model = load("llada")
    base = value(model)
    model.add_adapter(dropout=0.5)
    with randomize(model).using_adapter("default", dropout=True):
        assert value(model) == value(model) != base


def test_an_objectives_own_likelihood_is_used():
    class AllAtOnce(Supervised):
        def likelihood(self, model, example, rng):
            return masked(model, example, example.answer, 1.0)

    model, clean, places = load("llada"), PROMPT + ANSWER, range(len(PROMPT), len(PROMPT + ANSWER))
    model.objective = AllAtOnce()
    wanted = sum(log_probabilities(model, clean, places, at)[clean[at]].item() for at in places)
    assert value(model) == pytest.approx(wanted, abs=1e-4)


@pytest.mark.parametrize(
    ("name", "arguments", "options", "message"),
    [
        ("dream", ([PROMPT], []), {}, "one for each"),
        ("dream", ([PROMPT], [[]]), {}, "one or more token ids"),
        ("dream", (["text"], ["more"]), {}, "token ids"),
        ("dream", ([PROMPT], [ANSWER]), {"draws": 0}, "--draws cannot be 0"),
        ("llada", ([[5] * 4096], [[5]]), {}, "4,097 tokens"),
        ("llama", ([PROMPT], [ANSWER]), {"guidance": 1}, "no mask token"),
        ("llama", ([PROMPT], [ANSWER]), {"suffix": [3]}, "no effect"),
    ],
)
def test_mistakes(name, arguments, options, message, toys):
    with pytest.raises(LoraKitError, match=message):
        load(toys(name)).log_likelihood(*arguments, **options)
