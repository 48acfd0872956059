import re

import numpy as np
import pytest
import torch

from lora_kit import Engine
from lora_kit.decoding import Choice
from lora_kit.decoding.diffusion import masks_to_fill
from lora_kit.decoding.sampler import _in_nucleus
from lora_kit.settings import DecodeSettings
from support import load

PROBABILITY, ENTROPY = np.array([0.3, 0.85, 0.7, 0.95, 0.8]), np.array([2, 0.6, 0.4, 0.5, 1])


def filled(quota=1, seed=0, **options):
    choice = Choice(np.arange(5), PROBABILITY, PROBABILITY, ENTROPY)
    return np.flatnonzero(masks_to_fill(choice, DecodeSettings(**options), quota, np.random.default_rng(seed))).tolist()


def test_each_rule():
    assert filled() == filled(factor=0.01) == filled(entropy_threshold=0) == [3]
    assert filled(factor=1) == [1, 3, 4]  # 4 * 0.2 < 1 <= 5 * 0.3
    assert filled(factor=0.5) == [1, 3]
    assert filled(entropy_threshold=0.5) == [2, 3]
    assert filled(2, order="left-to-right") == [0, 1]
    assert {filled(order="random", seed=seed)[0] for seed in range(40)} == set(range(5))


def test_choosing_a_rule_turns_off_the_default_threshold():
    model = load()
    assert model.decoding().threshold == 0.9
    rules = {"factor": 1}, {"entropy_threshold": 0.5}, {"order": "left-to-right"}
    assert [model.decoding(**rule).threshold for rule in rules] == [None] * 3


@pytest.mark.parametrize("family", ["dream", "llada", "llada2"])
@torch.no_grad()
def test_guidance_is_its_formula(family):
    model, prompt = load(family), list(range(20, 44))
    canvas = [model.mask_id] * 8
    given, blank = (each[24 - model.backbone.shift :][:8] for each in model.logits([prompt + canvas, canvas * 4]))
    logits = (blank + 3 * (given - blank)).where(model.allowed_tokens, -torch.inf)
    logits[:, list(model.stop_ids)] -= 99
    options = {"max_new_tokens": 8, "steps": 1, "end_penalty": 99}
    guided = model.generate_ids([prompt], guidance=2, **options)
    assert guided == [logits.argmax(-1).tolist()] != model.generate_ids([prompt], **options)


@pytest.mark.parametrize("top_p", [0.05, 0.5, 0.95])
def test_the_nucleus_is_the_one_that_sorting_finds(top_p):
    logits = torch.randn(40, 3000, generator=torch.Generator().manual_seed(0)) * torch.linspace(0.1, 9, 40)[:, None]
    probabilities = logits.softmax(-1)
    ordered, order = probabilities.double().sort(descending=True)
    wanted = torch.zeros_like(order, dtype=torch.bool).scatter(1, order, ordered.cumsum(-1) - ordered < top_p)
    assert torch.equal(_in_nucleus(probabilities, (probabilities * 2.0**52).long(), top_p), wanted)


@pytest.mark.parametrize("options", [{}, {"cache": "dual", "block_length": 2, "guidance": 0.5}, {"steps": 2}])
def test_a_canvas_grows_until_its_answer_ends(options):
    model = load()
    (first,) = model.generate_ids([[5, 6]], max_new_tokens=4, end_penalty=100, **options)
    engine = Engine(model)
    long, short = (
        engine.add([5, 6], max_new_tokens=10, grow_by=4, end_penalty=each, **options) for each in (100, -100)
    )
    sizes = {len(update.generation.canvas) for update in engine.run() if update.generation is long}
    assert (long.ids[:4], len(long.ids), long.finish_reason, sizes) == (first, 10, "length", {4, 8, 10})
    assert (len(short.canvas), short.finish_reason) == (4, "end")
    assert re.fullmatch(r"x{9}\d", *model.generate(["Hi"], max_new_tokens=12, grow_by=2, regex=r"x{9}\d", **options))
