"""LLaDA2.2: experts that are chosen for a whole block, and a decoder that deletes and inserts."""

import dataclasses

import numpy as np
import openai
import pytest
import torch

import lora_kit
import lora_kit_llada2
from lora_kit import Engine, LoraKitError
from lora_kit.objectives import masked
from lora_kit.plugin import register
from lora_kit_llada2.levenshtein import LevenshteinDecoder
from serve.serving import chat, served
from support import (
    assert_reference_states,
    base,
    cli,
    close,
    copy,
    edit_json,
    example,
    expected,
    load,
    load_adapted,
    plugin_of,
    reference_generation,
    toy_data,
    write_rows,
)

TOY, DELETE, INSERT = "llada22", 306, 307


def test_states_are_the_makers(caplog):
    assert_reference_states(load(TOY), TOY)
    assert_reference_states(load_adapted(TOY), TOY, ["logits"], "adapter_")
    assert "does not read" not in caplog.text


@torch.no_grad()
def test_a_block_is_routed_alike_in_any_pass():
    """Whatever comes before it in the batch, and whichever of its rows are wanted."""
    model, one = load(TOY), example(40, 56)
    mask = one.answer & (np.arange(96) % 7 == 0)
    trained = masked(model, one, mask, 1.0).segment
    wanted = [
        model.hidden([np.append(one.ids[:start], np.where(mask, model.mask_id, one.ids)[start : start + 32])])[0][
            start:
        ][mask[start : start + 32]]
        for start in (32, 64)
    ]
    close(model.states([model.segment([5, 6, 7], []), trained]), torch.cat(wanted))


@pytest.mark.parametrize("cached", [True, False])
@pytest.mark.parametrize(
    ("key", "options"),
    [("generate", {}), ("short", {"threshold": 0.7, "editing_threshold": 0.5, "max_post_steps": 2, "steps": 8})],
)
def test_every_pass_is_the_makers(key, options, cached, monkeypatch):
    model, traces, edited = load(TOY), {}, LevenshteinDecoder._edited

    def watched(self, written, old):
        traces.setdefault(self, []).append(new := edited(self, written, old))
        return new

    monkeypatch.setattr(LevenshteinDecoder, "_edited", watched)
    model.supports_cache = cached
    made = reference_generation(model, TOY, key, **options)
    assert made.passes == expected(TOY)[f"{key}.passes"]
    for ours, theirs in zip(traces[made.decoder], expected(TOY)[f"{key}.trace"], strict=True):
        assert ours.tolist() == theirs[-len(ours) :].tolist()


def scripted(monkeypatch, predict, **options):
    """The answer in a block of 4 after one token, from a model that ranks tokens as `predict(block)` lists them."""
    model, choose = load(TOY, block_size=4), LevenshteinDecoder.choose

    def instead(self, logits):
        scores = torch.zeros_like(logits)
        for row, ranked in enumerate(predict(self.ids[1:].tolist(), model.mask_id)):
            scores[row, ranked] = 20.0 - 5 * torch.arange(len(ranked))
        return choose(self, scores)

    monkeypatch.setattr(LevenshteinDecoder, "choose", instead)
    engine = Engine(model)
    made = engine.add([9], max_new_tokens=3, **options)
    list(engine.run())
    assert made.error is None
    return made


def test_it_leaves_a_loop(monkeypatch):
    def predict(block, _):
        return [{50: [51, 52], 52: [52]}.get(block[0], [50, 52]), [60], [61]]

    made = scripted(monkeypatch, predict)
    assert (made.ids, made.passes) == ([52, 60, 61], 4)


@pytest.mark.parametrize(("edit", "passes"), [(DELETE, 3), (INSERT, 4)])
def test_a_model_that_only_edits_still_ends_with_text(edit, passes, monkeypatch):
    monkeypatch.setattr("lora_kit_llada2.levenshtein._ESCAPES", 0)
    made = scripted(monkeypatch, lambda *_: [[edit, 50 + row] for row in range(3)], max_post_steps=2)
    assert (made.ids, made.passes) == ([50, 51, 52], passes)


def test_no_other_way_of_decoding_writes_an_edit(monkeypatch):
    model = load(TOY)
    head = type(model).head
    monkeypatch.setattr(
        type(model), "head", lambda *given: head(*given).index_fill(1, torch.tensor([DELETE, INSERT]), 99.0)
    )
    engine = Engine(model)
    made = [engine.add([7, 8], decoder=name, max_new_tokens=8) for name in ("confidence", "editing")]
    made += [engine.add([7, 8], canvas=[model.mask_id, 50, model.mask_id]), engine.add([7, 8], regex=".{9}")]
    list(engine.run())
    for each in made:
        assert each.error is None and each.ids and {DELETE, INSERT, model.mask_id}.isdisjoint(each.ids)
    assert made[2].ids[1] == 50


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"block_size": None}, "needs block_size"),
        ({"expert_capacity": 2}, "expert_capacity=2"),
        ({"expert_capacity": 17}, "expert_capacity=17"),
        ({"delete_token_id": "x"}, "delete_token_id='x'"),
        ({"split_token_id": None}, "no token 156931.* split_token_id"),
    ],
)
def test_what_it_cannot_be_sure_of_is_refused(changes, problem, tmp_path):
    edit_json(copy(base(TOY), tmp_path / "model") / "config.json", **changes)
    with pytest.raises(LoraKitError, match=problem):
        load(tmp_path / "model").generate(["Hi"])


def test_earlier_models_are_refused_its_decoder():
    with pytest.raises(LoraKitError, match=r"is LLaDA2\.2's"):
        load("llada2").generate(["Hi"], decoder="levenshtein")


def test_training_warns_of_its_edits_and_keeps_its_decoder(tmp_path):
    data = toy_data(tmp_path / "rows.jsonl", 2)
    assert "may erode" in cli("train", base(TOY), "--data", data, "--output", tmp_path / "run", "--corruption", 0.1).err
    merged = load(lora_kit.merge(tmp_path / "run", tmp_path / "merged").output)
    assert (merged.decoding().decoder, merged.decoding().threshold) == ("levenshtein", 0.5)


def test_it_passes_the_checks_of_a_backbone(plugins):
    config = {**lora_kit_llada2.LLADA2.toy_config, "expert_capacity": 4, "block_size": 8}
    config |= {"delete_token_id": 258, "split_token_id": 259}
    own = dataclasses.replace(lora_kit_llada2.LLADA2, name="llada22", model_types=(), toy_config=config)
    register(plugin_of(own, like=lora_kit_llada2), "llada22")
    assert len(lora_kit.check_backbone("llada22")) == 8


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"expert_capacity": None}, "seems to be LLaDA2"),
        ({"split_token_id": 306}, "306 as both"),
        ({"delete_token_id": 301}, "no token 301 that can stand for an edit"),
    ],
)
def test_a_doubtful_config_is_refused(changes, problem, tmp_path):
    with pytest.raises(LoraKitError, match=problem):
        load(TOY, model_config=write_rows(tmp_path / "changes.json", [changes])).decoding()


def test_an_adapter_of_full_attention_decodes_without_edits(tmp_path):
    model = load(TOY, full_attention=True)
    model.add_adapter()
    model.save_adapter(tmp_path / "adapter")
    assert load(tmp_path / "adapter").decoding().decoder == model.decoding().decoder != "levenshtein"


def test_moved_tokens_have_no_logprobs():
    with served(load(TOY)) as client:
        with pytest.raises(openai.BadRequestError, match="moves tokens"):
            chat(client, logprobs=True)
        assert chat(client, logprobs=True, decoder="editing").choices[0].logprobs.content
