"""The approximate caches against their definition, and the exact sharing of prompts."""

import numpy as np
import pytest
import torch

from checked_passes import counted
from lora_kit import Engine, LoraKitError
from lora_kit.layers import PackedAttention
from support import load, load_adapted, randomize

PROMPTS = [list(range(20, 47)), [9, 8, 7], list(range(100, 170))]
OPTIONS = {"max_new_tokens": 24, "block_length": 8, "steps": 24, "end_penalty": 99}


@torch.no_grad()
def by_definition(model, prompt, cache, refresh=8):
    """Runs everything in every pass, but outside the window attends to the keys and values of the last refresh."""
    ids, shift, stored, stale = np.array(prompt + [model.mask_id] * 24), model.backbone.shift, {}, None

    def substitute(layer, arguments):
        query, *fresh, batch = arguments
        if stale is None:
            stored[layer] = fresh
            return None
        return (
            query,
            *(old.where(stale[:, None, None], new) for old, new in zip(stored[layer], fresh, strict=True)),
            batch,
        )

    hooks = [m.register_forward_pre_hook(substitute) for m in model.module.modules() if isinstance(m, PackedAttention)]
    for start in range(len(prompt), len(ids), 8):
        for count in range(8):
            at = torch.arange(len(ids))
            stale = ((at < start - shift) | ((at >= start + 8) & (cache == "dual"))) if count % refresh else None
            masks = start + np.flatnonzero(ids[start : start + 8] == model.mask_id)
            logits = model.logits([ids])[0][masks - shift].where(model.allowed_tokens, -torch.inf)
            logits[:, list(model.stop_ids)] -= 99
            probability, tokens = logits.softmax(-1).max(-1)
            ids[masks[int(probability.argmax())]] = tokens[probability.argmax()]
    for hook in hooks:
        hook.remove()
    return ids[len(prompt) :].tolist()


@pytest.mark.parametrize("family", ["dream", "llada"])
@pytest.mark.parametrize("cache", ["prefix", "dual"])
def test_a_cache_is_its_definition_and_exact_when_always_refreshed(family, cache):
    model = load_adapted(family)
    exact, cached = model.generate_ids(PROMPTS, **OPTIONS), model.generate_ids(PROMPTS, cache=cache, **OPTIONS)
    assert cached == [by_definition(model, prompt, cache) for prompt in PROMPTS] != exact
    sometimes = model.generate_ids(PROMPTS, cache=cache, cache_refresh=3, **OPTIONS)
    assert sometimes == [by_definition(model, prompt, cache, refresh=3) for prompt in PROMPTS]
    assert model.generate_ids(PROMPTS, cache=cache, cache_refresh=1, **OPTIONS) == exact


def test_dreams_window_starts_one_position_early():
    tokens = counted(model := load("dream"))
    model.generate_ids(PROMPTS[1:2], cache="dual", **OPTIONS)
    assert tokens == ([27] + [9] * 7) * 3


def test_a_cache_is_refused_where_it_does_not_apply(toys):
    with pytest.raises(LoraKitError, match="always keeps a cache"):
        load("llada2").decoding(cache="dual")
    with pytest.raises(LoraKitError, match="keeps no cache"):
        load(toys("bert")).decoding(cache="dual")


@pytest.fixture(params=["llada2", "llama"])
def causal(request, toys):
    return load(toys(request.param), **{"block_size": 8} if request.param == "llada2" else {})


def test_samples_and_few_shot_prompts_share_their_prefix_exactly(causal):
    prompts = [list(range(20, 120)) + ending for ending in ([5], [6, 7], list(range(200, 220)))]
    options = {"max_new_tokens": 8, "temperature": 1.0, "samples": 3, "end_penalty": 99}
    tokens = counted(causal)
    shared = causal.generate_ids(prompts, **options)
    cost = sum(tokens)
    tokens.clear()
    alone = []
    for number, prompt in enumerate(prompts):
        for sample in range(3):
            engine = Engine(causal)
            alone.append(engine.add(prompt, causal.decoding(**options), stream=(number, sample)))
            list(engine.run())
    assert shared == [each.ids for each in alone] and len(set(map(tuple, shared))) == 9
    assert sum(tokens) - cost >= 8 * 96


def test_a_chats_next_turn_computes_only_what_is_new_and_never_across_adapters(causal):
    causal.add_adapter(rank=2)
    engine, tokens, options = Engine(randomize(causal)), counted(causal), {"max_new_tokens": 16, "end_penalty": 99}
    first = engine.add(list(range(20, 84)), **options)
    list(engine.run())
    longer = [*range(20, 84), *first.ids, 5, 6, 7]
    for adapter, most, least in (("default", 24, 0), (None, 99, 83)):
        tokens.clear()
        second = engine.add(longer, adapter=adapter, **options)
        list(engine.run())
        assert least <= tokens[0] <= most
        with causal.using_adapter(adapter):
            assert [second.ids] == causal.generate_ids([longer], **options)
