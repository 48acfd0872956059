"""Drafts change how many passes an answer takes, and nothing else."""

import collections
import itertools

import numpy as np
import openai
import pytest
import torch

from checked_passes import PLANS, with_adapters
from lora_kit import Engine, LoraKitError
from lora_kit.layers import KeyValueCache, Segment, Span
from lora_kit_speculative.decoder import SpeculativeDecoder
from lora_kit_speculative.lookup import Lookup
from lora_kit_speculative.planner import Costs, Planner
from serve.serving import complete, served, texts
from speculative.drafters import EAGER, add_drafter, guess_from
from support import close, load, slow

COMMON = list(range(20, 70))
PROMPTS = [[7], [5, 6, 7] * 4, [*COMMON, 9], [*COMMON, 11, 12], np.random.default_rng(0).integers(5, 300, 270).tolist()]
SAMPLING = {"greedy": {}, "sampled": {"temperature": 0.7, "top_k": 20, "top_p": 0.9}}


def answers(model, prompts=PROMPTS, adapters=(None,), batch_size=3, **options):
    engine, options = Engine(model, batch_size=batch_size), {"max_new_tokens": 24} | options
    pairs = enumerate(zip(prompts, itertools.cycle(adapters)))
    made = [engine.add(prompt, adapter=adapter, stream=[at], **options) for at, (prompt, adapter) in pairs]
    list(engine.run())
    assert not [each.error for each in made if each.error]
    return [(each.ids, each.text, each.finish_reason) for each in made], sum(each.passes for each in made)


@pytest.mark.parametrize("sampling", SAMPLING)
@pytest.mark.parametrize("family", ["llama", "gemma3_text", *slow("gpt2", "qwen3", "olmo2")])
def test_answers_are_those_of_plain_decoding(family, sampling, toys):
    model, options = with_adapters(load(toys(family)), a=PLANS["a"]), SAMPLING[sampling] | {"adapters": [None, "a"]}
    wanted, _ = answers(model, **options)
    for drafting in ({"drafter": "lookup"}, {"drafter": add_drafter(model), **EAGER}):
        assert answers(model, **options, **drafting)[0] == wanted


@pytest.mark.parametrize(("family", "sampling"), [("llama", "greedy"), ("gemma3_text", "sampled")])
def test_so_they_are_when_most_drafts_are_right_on_any_branch(family, sampling, toys, monkeypatch):
    model, options = load(toys(family)), SAMPLING[sampling]
    whole, passes = answers(model, **options)
    guess_from(monkeypatch, [prompt + ids for prompt, (ids, *_) in zip(PROMPTS, whole, strict=True)])
    drafting = {"drafter": add_drafter(model), "draft_cost": 0.01}
    found, fewer = answers(model, **options, **drafting)
    assert found == whole and fewer < passes / 2
    stops = [text[at : at + 2] for (_, text, _), at in zip(whole, (3, 9, 14), strict=False)]
    for limits in ({"stop": stops}, {"max_new_tokens": 1}, {"max_new_tokens": 2}, {"max_new_tokens": 7}):
        assert answers(model, **options, **limits, **drafting)[0] == answers(model, **options, **limits)[0]
    model.stop_ids = frozenset(ids[5] for ids, *_ in whole)
    assert answers(model, **options, **drafting)[0] == answers(model, **options)[0]


def test_a_later_turn_reuses_only_the_keys_of_accepted_tokens(toys, monkeypatch):
    model = load(toys("llama"))
    first = COMMON + model.generate_ids([COMMON], max_new_tokens=20, end_penalty=99)[0]
    second = [*first, 8, *model.generate_ids([[*first, 8]], max_new_tokens=9, end_penalty=99)[0]]
    guess_from(monkeypatch, [second])
    engine, options = Engine(model), {"drafter": "lookup", "end_penalty": 99, **EAGER}
    engine.add(COMMON, max_new_tokens=20, **options)
    list(engine.run())
    later = engine.add([*first, 8], max_new_tokens=9, **options)
    engine._admit()
    assert len(later.decoder.cached_ids) > len(COMMON) + 10
    list(engine.run())
    assert later.ids == second[-9:]


def test_a_drafter_that_overflows_is_left_aside(toys, caplog):
    model = load(toys("llama"))
    for tensor in model.adapter_tensors(name := add_drafter(model)).values():
        tensor.data.mul_(1e20)
    assert answers(model, drafter=name, **EAGER)[0] == answers(model)[0] and "overflowed" in caplog.text


def test_drafts_stay_within_the_models_positions(toys):
    model = load(toys("gpt2"))
    prompts = [([5, 6, 7] * 400)[: model.max_length - 6]]
    assert answers(model, prompts, drafter=add_drafter(model), **EAGER)[0] == answers(model, prompts)[0]


@pytest.mark.parametrize(
    "rules", [{"temperature": 1.5}, *slow({"temperature": 0.8, "top_k": 2}, {"temperature": 1, "top_p": 0.8})]
)
def test_sampled_answers_have_the_models_distribution(rules, toys):
    """Over three tokens and answers of three, against the product of transformers' own distributions."""
    import transformers

    model, tokens, prompt, count = load(toys("llama")), [5, 6, 7], [5, 6, 7, 5, 5, 6, 6, 7, 7, 5], 300
    model.allowed_tokens, model.stop_ids = torch.isin(torch.arange(320), torch.tensor(tokens)), frozenset()
    warpers = [transformers.TemperatureLogitsWarper(float(rules["temperature"]))]
    warpers += [
        transformers.TopKLogitsWarper(rules.get("top_k", 3)),
        transformers.TopPLogitsWarper(rules.get("top_p", 1)),
    ]
    wanted = {}
    for answer in itertools.product(range(3), repeat=3):
        scores = model.logits([prompt + [tokens[at] for at in answer]])[0][-4:-1, tokens].detach()
        chances = transformers.LogitsProcessorList(warpers)(None, scores).softmax(-1)
        wanted[tuple(tokens[at] for at in answer)] = count * float(chances[range(3), answer].prod())
    drafting = {"drafter": add_drafter(model), "draft_cost": 0.0005, "batch_size": 50, "max_new_tokens": 3}
    made, passes = answers(model, [prompt] * count, **drafting, **rules)
    seen = collections.Counter(tuple(ids) for ids, *_ in made)
    assert passes < 2.3 * count and all(wanted[answer] for answer in seen)
    misfit = [(seen[answer] - share) ** 2 / share for answer, share in wanted.items() if share]
    assert sum(misfit) < len(misfit) + 4 * (2 * len(misfit)) ** 0.5  # chi-squared, within four deviations


def test_a_block_of_noise_sees_what_it_did_in_training(toys, monkeypatch):
    """Its node's path as clean text, and itself causally."""
    model, choose, compared = load(toys("llama")), SpeculativeDecoder.choose, []
    name = add_drafter(model)
    guess_from(monkeypatch, [COMMON + model.generate_ids([COMMON], max_new_tokens=30)[0]])
    plan = SpeculativeDecoder.segments
    monkeypatch.setattr(SpeculativeDecoder, "segments", lambda self: vars(self).update(ran=plan(self)) or self.ran)

    def note(self, logits):
        first = 0
        for node in (node for node in self._nodes if node.noise):
            own, path, at = slice(first, first := first + node.noise), [], node
            while at.parent:
                path, at = [at.token, *path], at.parent
            compared.append(([*self.ids, *path], self.ran[1].ids[own], logits[len(self._nodes) :][own]))
        return choose(self, logits)

    monkeypatch.setattr(SpeculativeDecoder, "choose", note)
    answers(model, [COMMON], drafter=name, max_new_tokens=30, **EAGER)
    assert len(compared) > 5
    for text, noise, found in compared:
        rows, span = np.arange(len(noise)), Span(range(len(noise)), (range(len(text) + len(noise)),), causal=True)
        noisy = Segment(noise, len(text) + rows, rows, (span,), adapter=name)
        with torch.no_grad():
            close(found, model.head(model.states([model.segment(text, []), noisy], KeyValueCache(99))))


def test_lookup_prefers_the_longest_match():
    lookup = Lookup([1, 2, 3, 4, 9, 3, 5, 1, 2, 3])
    guesses = lookup.guesses(lookup.matches)
    assert guesses.keys() == {4, 5} and guesses[4] > 3 * guesses[5]
    assert list(lookup.guesses(lookup.after(lookup.matches, 4))) == [9]


def size(root):
    return sum(1 + node.noise for node in root.walk())


def test_drafting_backs_off_in_a_full_batch_and_when_drafts_fail():
    planner, alone = Planner([1, 2, 3, 1], True, 4, ()), Costs(1 / 24, 1, 63)
    assert size(planner.plan(1, 99, alone)) > 4
    assert size(planner.plan(1, 99, alone._replace(requests=64))) == 1
    assert size(planner.plan(1, 99, alone._replace(room=2))) <= 3
    sizes = []
    for token in range(10, 110):
        sizes.append(size(root := planner.plan(token - 1, 99, alone)))
        planner.advance([token], [{5: 0.9}] * root.noise)
    assert np.mean(sizes[50:]) < 2.5


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("dream", {"drafter": "lookup"}, "for causal models, and dream is not one"),
        ("t5", {"drafter": "lookup"}, "for causal models"),
        ("gemma2", {"drafter": "lookup"}, "this type of model"),
        ("llama", {"decoder": "speculative"}, "needs --drafter"),
        ("llama", {"drafter": "lookup", "draft_lookup": False}, "no drafts"),
        ("llama", {"drafter": "lokup"}, "no file or folder lokup"),
        ("llama", {"draft_cost": 0.1}, "another decoder"),
    ],
)
def test_refusals(family, options, message, toys):
    with pytest.raises(LoraKitError, match=message):
        load(toys(family)).decoding(**options)


def test_a_server_drafts_and_neither_lists_its_drafter_nor_takes_a_requests(toys, monkeypatch):
    model, choose, drafted = load(toys("llama")), SpeculativeDecoder.choose, []
    monkeypatch.setattr(SpeculativeDecoder, "choose", lambda *given: drafted.append(1) or choose(*given))
    with served(model) as client:
        wanted = texts(complete(client, PROMPTS[1], temperature=0))
    with served(model, drafter=add_drafter(model), **EAGER) as client:
        assert not drafted and texts(complete(client, PROMPTS[1], temperature=0)) == wanted and drafted
        assert [each.id for each in client.models.list()] == ["toy"]
        with pytest.raises(openai.BadRequestError):
            complete(client, drafter=str(toys("llama")))
