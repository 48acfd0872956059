"""A pass is recorded once, and replayed on other prompts, lengths and adapters."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import lora_kit
import recorded_graphs
from attention_patterns import PATTERNS, segment
from checked_passes import PLANS, alone, traffic, with_adapters
from lora_kit import Engine
from lora_kit.builtin.kernels.fixed_batch import FixedBatch, Sizes
from lora_kit.layers import PackedAttention, RMSNorm, pack
from lora_kit.parts import parts_of
from recorded_graphs import as_on_a_gpu, assert_replayed
from support import close, load, slow

CASES = {
    "dream": ("dream", {}, {"cache": "dual"}),
    "no cache": ("llada", {}, {}),
    "guidance": ("dream", {}, {"cache": "prefix", "guidance": 0.5}),
    "experts": ("llada2", {}, {}),
    "small blocks": ("sdar_moe", {}, {}),
    "causal": ("qwen3", {}, {}),
    "nf4": ("dream", {"quantize": "nf4"}, {"cache": "dual"}),
}


@pytest.mark.parametrize("case", ["dream", "no cache", "experts", "causal", *slow("guidance", "small blocks", "nf4")])
def test_replays_give_the_ordinary_logits(case, toys, graphs, checked, caplog):
    family, loading, options = CASES[case]
    model = as_on_a_gpu(with_adapters(load(toys(family), **loading), **PLANS))
    parts_of(model).network.kernels.fuses_nf4 = True
    traffic(Engine(model, batch_size=2), [None, *PLANS], 14, **options)
    assert_replayed(model, graphs, caplog)


def test_one_graph_serves_other_prompts_lengths_and_adapters(toys, graphs, checked, caplog):
    model = as_on_a_gpu(with_adapters(load(toys("llama")), b=PLANS["b"], a={"rank": 4}, c=PLANS["c"]))
    engine = Engine(model)
    for adapter, length in (("a", 60), ("b", 7), ("c", 31), ("a", 19)):
        engine.add(np.arange(length) + 5 + length, adapter=adapter, max_new_tokens=6, end_penalty=99)
        list(engine.run())
        for tensor in model.adapter_tensors("a").values():  # as a step of training does
            tensor.data.mul_(1.5)
    assert [each.replays for each in graphs] == [3 + 3 * 5]


def test_a_graph_of_one_adapter_does_not_serve_a_mixed_pass_of_its_size(toys, graphs, checked, caplog):
    engine = Engine(model := as_on_a_gpu(with_adapters(load(toys("llama")), **PLANS)))
    for names in ("ab", "aa", "bb", "ba", "cb", "ac"):
        for at, name in enumerate(names):
            engine.add([5 + at, 6, 7], adapter=name, max_new_tokens=6, end_penalty=99)
        list(engine.run())
    assert_replayed(model, graphs, caplog)


@pytest.mark.parametrize("plan", [{"dora": True}, {"targets": "all,experts,embedding"}, {"modules_to_save": "norm"}])
def test_adapters_that_are_more_than_plain_lora_have_graphs_of_their_own(plan, graphs, checked, caplog):
    model = as_on_a_gpu(with_adapters(load("llada2"), a={"rank": 2} | plan, b={"rank": 2} | plan, c={"rank": 2}))
    engine = Engine(model)
    for name in "cabc":
        engine.add([5, 6, 7], adapter=name, max_new_tokens=8, steps=8, end_penalty=99)
        list(engine.run())
    assert_replayed(model, graphs, caplog)


def test_a_converted_model_with_a_new_mask_token(unmasked, graphs, checked, caplog):
    model = as_on_a_gpu(with_adapters(load(unmasked("llama", False), backbone="block-diffusion"), a={"rank": 2}))
    traffic(Engine(model, batch_size=1), ["a"], 4)
    assert_replayed(model, graphs, caplog)


@pytest.mark.parametrize("backbone", ["nemotron", "diffusion-gemma"])
def test_only_a_model_that_reads_spans_goes_without(backbone, tmp_path, graphs, checked, caplog):
    lora_kit.init(backbone, tmp_path / "model")
    model = as_on_a_gpu(load(tmp_path / "model"))
    for _ in range(2):
        assert not alone(model, [5, 6, 7], max_new_tokens=40, end_penalty=99).error
    assert any(each.replays for each in graphs) == (backbone == "nemotron") and "not used" not in caplog.text


@pytest.mark.parametrize("fault", ["a number from Python", "a wait"])
def test_a_pass_that_cannot_be_replayed_is_left_with_a_warning(fault, graphs, checked, caplog, monkeypatch):
    def scaled(self, x, plain=RMSNorm.forward):
        return plain(self, x) * (x[-1, 0].item() if fault == "a wait" else x.tolist()[-1][0] * 99)

    model = as_on_a_gpu(load("llada"))
    monkeypatch.setattr(model.module.parts().norm, "__class__", type("Faulty", (RMSNorm,), {"forward": scaled}))
    monkeypatch.setattr(model, "head", lambda states: torch.nn.functional.normalize(states) @ torch.eye(64, 320))
    traffic(Engine(model), [None], 3)
    reason = "could not be captured" if fault == "a wait" else "was off by"
    assert caplog.text.count("CUDA graphs are not used") == 1 and reason in caplog.text


def test_engines_share_one_pool_and_a_lack_of_memory_only_puts_a_capture_off(graphs, monkeypatch):
    def no_memory(*_, **__):
        raise torch.OutOfMemoryError

    model = as_on_a_gpu(load())
    with monkeypatch.context() as patch:
        patch.setattr(recorded_graphs.RecordedGraph, "capture_begin", no_memory)
        traffic(Engine(model), [None], 1)
    for _ in range(3):
        traffic(Engine(model), [None], 1)
    assert [each.replays for each in graphs] == [0, 6, 6, 6] and len({each.pool() for each in graphs[1:]}) == 1


def test_hooks_keep_running(graphs):
    model, calls = as_on_a_gpu(load()), []
    model.module.model["layers"][0].register_forward_hook(lambda *_: calls.append(1))
    assert alone(model, [5, 6], max_new_tokens=8, steps=8, end_penalty=99).passes == len(calls) == 8


@settings(max_examples=25)
@given(shapes=st.lists(st.tuples(st.sampled_from(PATTERNS), st.integers(2, 60)), min_size=1, max_size=3))
def test_a_fixed_batch_attends_as_its_segments_say(shapes):
    segments = [segment(*shape) for shape in shapes]
    batch, fixed = pack(segments), FixedBatch(Sizes.of(segments), None, torch.device("cpu"))
    rows, count = fixed.load(segments, np.zeros((2, len(batch.ids)), np.int64)), len(batch.ids)
    inputs = [torch.randn(fixed.sizes.tokens, heads, 8) for heads in (4, 2, 2)]
    with torch.no_grad():
        found = PackedAttention()(*inputs, fixed.batch())
        close(found[:count], PackedAttention()(*(each[:count] for each in inputs), batch), 1e-5)
    assert rows.tolist() == batch.rows.tolist()


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_real_graphs(case, toys, checked, caplog):
    caplog.set_level("INFO", "lora_kit")
    family, loading, options = CASES[case]
    model = with_adapters(load(toys(family), device="cuda", **loading), **PLANS)
    traffic(Engine(model, batch_size=2), [None, *PLANS], 14, **options)
    assert "Decoding with CUDA graphs" in caplog.text and "not used" not in caplog.text


def test_experts_that_are_chosen_by_block_decode_without(graphs, checked, caplog):
    """A graph's spare tokens would vote too."""
    caplog.set_level("INFO", "lora_kit")
    traffic(Engine(as_on_a_gpu(load("llada22"))), [None], 14)
    assert "decodes without CUDA graphs" in caplog.text and not any(each.replays for each in graphs)
