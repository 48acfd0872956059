"""An adapter on some tokens of a pass, on top of the one that they all take."""

import dataclasses

import numpy as np
import pytest
import torch

from checked_passes import PLANS, traffic, with_adapters
from lora_kit import Engine, LoraKitError
from lora_kit.layers import KeyValueCache
from recorded_graphs import as_on_a_gpu, assert_replayed
from speculative.drafters import EAGER, add_drafter
from support import IDS, close, load, randomize, slow


def states(model, adapters):
    """Of each of IDS, in one pass."""
    segments = [
        dataclasses.replace(model.segment(ids, [0, 3]), adapter=name, cache_start=100 * at)
        for at, (ids, name) in enumerate(zip(IDS, adapters, strict=True))
    ]
    with torch.no_grad():
        return model.states(segments, KeyValueCache(200)).split(2)


@pytest.mark.parametrize("family", ["llama", "gpt2", "dream"])
@pytest.mark.parametrize("beneath", [None, {"rank": 2}, *slow({"rank": 2, "targets": "attention"})])
def test_its_tokens_get_the_sum_of_both_and_the_others_are_untouched(family, beneath, toys):
    model, merged = load(toys(family)), load(toys(family))
    for each in (model, merged) if beneath else ():
        each.add_adapter(**beneath)
        randomize(each)
    if beneath:
        merged.merge_adapter()
    merged.add_adapter(rank=4, seed=1)
    summed, plain = states(randomize(merged, seed=1), [None, None]), states(model, [None, None])
    name = add_drafter(model)
    assert (summed[1] - plain[1]).abs().max() > 0.01
    close(states(model, [None, name]), (plain[0], summed[1]))
    close(states(model, [name, name]), summed)
    close(states(model, [None, None]), plain, 0)


@pytest.mark.parametrize(
    ("family", "loading", "plans"),
    [
        ("qwen3", {}, PLANS),
        ("llama", {}, {"dora": {"rank": 2, "dora": True}}),
        pytest.param("gpt2", {}, {"a": PLANS["a"]}, marks=pytest.mark.slow),
        pytest.param("llama", {"quantize": "nf4"}, {"a": PLANS["a"]}, marks=pytest.mark.slow),
    ],
)
def test_the_lean_path_gives_the_ordinary_logits(family, loading, plans, toys, checked):
    model = with_adapters(load(toys(family), **loading), **plans)
    traffic(Engine(model), [None, *plans], 5, drafter=add_drafter(model), **EAGER)
    assert len(plans) == 1 or any(len(adapters) > 1 for adapters in checked)


def test_two_drafters_share_a_pass_and_follow_their_training(toys, checked):
    model = load(toys("llama"))
    engine, names = Engine(model), [add_drafter(model, "one"), add_drafter(model, "two", 2, rank=2, targets="qv")]
    for seed in range(2):
        made = [engine.add(IDS[0], drafter=name, max_new_tokens=6, **EAGER) for name in names]
        list(engine.run())
        assert not any(each.error for each in made) and len(checked) <= 6 * (seed + 1)
        randomize(model, "one", seed)


def test_a_graph_replays_drafts_of_other_shapes(toys, graphs, checked, caplog):
    model = as_on_a_gpu(with_adapters(load(toys("llama")), a=PLANS["a"]))
    engine, name = Engine(model), add_drafter(model)
    for at, adapter in enumerate(["a", None, "a"]):
        made = engine.add(np.arange(9) + at, adapter=adapter, drafter=name, max_new_tokens=20, temperature=1, **EAGER)
        list(engine.run())
        assert not made.error
        randomize(model, name, at)
    assert_replayed(model, graphs, caplog)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_drafts_on_a_gpu(dtype, toys, checked, caplog):
    caplog.set_level("INFO", "lora_kit")
    model = with_adapters(load(toys("llama"), device="cuda", dtype=dtype), a=PLANS["a"])
    traffic(Engine(model, batch_size=1), [None, "a"], 14, drafter=add_drafter(model), temperature=1, **EAGER)
    assert "Decoding with CUDA graphs" in caplog.text and "not used" not in caplog.text


def test_it_is_never_the_active_adapter(toys):
    model = load(toys("llama"))
    name = add_drafter(model)
    model.copy_adapter(name, "twin")
    for use in (model.set_adapter, lambda name: Engine(model).add("hi", adapter=name)):
        for each in (name, "twin"):
            with pytest.raises(LoraKitError, match="is a stacked adapter"):
                use(each)
    model.add_adapter("plain")
    with pytest.raises(LoraKitError, match="no stacked adapter 'plain'"):
        states(model, [None, "plain"])
    with pytest.raises(LoraKitError, match="only in a pass with a cache"):
        model.states([dataclasses.replace(model.segment(IDS[0]), adapter=name)])
    model.merge_adapter()
    assert list(model.adapter_info) == [None]
