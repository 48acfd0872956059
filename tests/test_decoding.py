import numpy as np
import pytest
import torch

from lora_kit import LoraKitError
from lora_kit.decoding import TokenSampler
from lora_kit.settings import DecodeSettings
from support import FAMILIES, load

PROMPTS = [list(range(20, 47)), [9, 8, 7], list(range(100, 170))]


def scripted(model, row):
    """Make the head give the same logits everywhere, and return the list of each pass's row count."""
    passes = []
    model.head = lambda states: passes.append(len(states)) or row.expand(len(states), -1)
    return passes


def peaked(**logits):
    row = torch.zeros(320)
    for token, logit in logits.items():
        row[int(token[1:])] = logit
    return row


@pytest.mark.parametrize("family", FAMILIES)
def test_sampling_depends_on_the_seed_and_not_on_the_batch(family):
    model, options = load(family), {"max_new_tokens": 12, "temperature": 1.0, "top_p": 0.9, "steps": 4}
    together = model.generate_ids(PROMPTS, **options)
    assert model.generate_ids(PROMPTS, batch_size=1, **options) == together
    assert model.generate_ids(PROMPTS, seed=1, **options) != together


def test_the_cache_is_exact():
    model, options = load("llada2", block_size=8), {"max_new_tokens": 30, "steps": 12, "end_penalty": 99}
    cached = model.generate_ids(PROMPTS, **options)
    states, tokens = model.states, []
    model.states = lambda segments, cache: tokens.append(max(map(len, segments))) or states(segments, cache)
    model.generate_ids(PROMPTS, **options)
    assert max(tokens[1:]) <= 16
    model.supports_cache = False
    assert model.generate_ids(PROMPTS, **options) == cached and tokens[-1] > 16


@pytest.mark.parametrize("temperature", [0, 5])
def test_never_the_mask_or_an_undefined_id(temperature):
    model = load()
    scripted(model, peaked(t304=90, t310=80, t319=70))
    answers = model.generate_ids(PROMPTS, max_new_tokens=40, temperature=temperature, steps=2, end_penalty=99)
    assert max(map(max, answers)) < 304


@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ({"steps": 4}, [12, 9, 6, 3]),
        ({"steps": 4, "block_length": 6}, [6, 3, 6, 3]),
        ({"steps": 1, "block_length": 5}, [5, 5, 2]),
        ({"threshold": 0.5}, [12]),
        ({"threshold": 0.99}, list(range(12, 0, -1))),
    ],
)
def test_passes(options, rows):
    model = load()
    passes = scripted(model, peaked(t7=8))  # a probability of 0.91
    assert model.generate_ids(PROMPTS[:1], max_new_tokens=12, **options) == [[7] * 12]
    assert passes == rows


def test_an_end_token_ends_the_work_unless_penalised():
    model = load()
    passes = scripted(model, peaked(t302=3, t7=2))
    assert model.generate_ids(PROMPTS[:1], max_new_tokens=64) == [[302]] and len(passes) == 1
    assert model.generate(["hi"]) == [""]
    assert model.generate_ids(PROMPTS[:1], max_new_tokens=5, end_penalty=2) == [[7] * 5]


def test_confidence_rules():
    probabilities = torch.zeros(3, 320)
    probabilities[0, :3] = torch.tensor([0.6, 0.3, 0.1])
    probabilities[1, :51] = torch.tensor([0.5] + [0.01] * 50)
    probabilities[2, :2] = torch.tensor([0.55, 0.45])
    model = load()
    for best, rule in enumerate(["probability", "margin", "entropy"]):
        assert (
            TokenSampler(model, DecodeSettings(confidence=rule), None)(probabilities.log()).confidence.argmax() == best
        )


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({}, [0.5, 0.3, 0.2]),
        ({"top_k": 2}, [0.625, 0.375, 0]),
        ({"top_p": 0.6}, [0.625, 0.375, 0]),
        ({"top_p": 0.1}, [1, 0, 0]),
        ({"temperature": 0.5}, [25 / 38, 9 / 38, 4 / 38]),
    ],
)
def test_sampled_frequencies(options, wanted):
    row = torch.tensor([0.5, 0.3, 0.2] + [0] * 317).log()
    tokens = TokenSampler(load(), DecodeSettings(**{"temperature": 1, **options}), np.random.default_rng(0))(
        row.expand(4000, -1)
    ).tokens
    assert (tokens.bincount(minlength=3) / 4000).tolist() == pytest.approx(wanted, abs=0.025)


def test_strings_and_chats():
    model = load()
    first, second = model.generate(["hi", [{"role": "user", "content": "hi"}]], max_new_tokens=6)
    assert first == second != "" and model.generate([]) == []
    with pytest.raises(LoraKitError, match="list of prompts"):
        model.generate("hi")
