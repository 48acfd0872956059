"""LLaDA2.1's decoder, and the training that teaches it."""

import numpy as np
import pytest
from safetensors.torch import load_file

import lora_kit
from lora_kit import Engine, LoraKitError
from lora_kit.objectives import Supervised
from lora_kit.sources import hub
from lora_kit_llada2.corruption import WithCorruption
from lora_kit_llada2.options import CorruptionSettings
from support import REFERENCE, base, cli, copy, example, load, toy_data, training_step


@pytest.mark.parametrize("cached", [True, False])
@pytest.mark.parametrize(
    ("prefix", "options"), [("", {}), ("speed.", {"threshold": 0.5, "editing_threshold": 0, "max_post_steps": 2})]
)
def test_it_decodes_as_the_makers_code_does(prefix, options, cached):
    stored = load_file(REFERENCE / "llada2/editing.safetensors")
    prompt, output, passes = (stored[prefix + key].tolist() for key in ("prompt", "output", "passes"))
    model = load("llada2")
    model.supports_cache = cached
    engine = Engine(model)
    engine.add([7, 8, 9], max_new_tokens=5)
    made = engine.add(prompt, decoder="editing", max_new_tokens=len(output), **options)
    for _ in engine.run():
        assert made.ids == output[: len(made.ids)]  # nothing is streamed that an edit takes back
    assert (made.ids, made.passes) == (output, passes)


def test_given_tokens_are_never_edited():
    engine = Engine(model := load("llada2", block_size=4))
    canvas = [model.mask_id, 50, model.mask_id, model.mask_id, 51, 52, 53, 54, 55, 56]
    made = engine.add([7, 8, 9], canvas=canvas, decoder="editing", editing_threshold=0)
    list(engine.run())
    assert model.mask_id not in made.ids
    assert all(given in (model.mask_id, token) for given, token in zip(canvas, made.ids, strict=True))


def test_only_the_hub_id_makes_it_the_default(monkeypatch, tmp_path):
    folder = copy(base("llada2"), tmp_path / "abc123")
    monkeypatch.setattr(hub, "_download", lambda *_: folder)
    newer, older = (load(f"inclusionAI/LLaDA2.{minor}-mini") for minor in (1, 0))
    assert (newer.decoding().decoder, newer.decoding().threshold) == ("editing", 0.7)
    assert (older.decoding().decoder, older.decoding().threshold) == ("confidence", 0.95)
    assert newer.decoding(decoder="confidence").threshold == 0.95
    with pytest.raises(LoraKitError, match="--steps is not supported by the decoder 'editing'"):
        newer.decoding(steps=3)
    unblocked = load("inclusionAI/LLaDA2.1-mini", full_attention=True)
    assert unblocked.decoding().decoder == "confidence"
    with pytest.raises(LoraKitError, match="--decoder confidence"):
        unblocked.generate(["hi"], decoder="editing")
    data = toy_data(tmp_path / "rows.jsonl", 2)
    assert "--corruption" in cli("train", "inclusionAI/LLaDA2.1-mini", "--data", data, "--output", tmp_path / "run").err
    lora_kit.merge(tmp_path / "run", tmp_path / "merged")
    assert load(tmp_path / "merged").decoding().decoder == "editing"
    generate = "generate", folder, "--prompt", "hi", "--max-new-tokens", 4, "--editing-threshold", 0.9
    cli(*generate, "--decoder", "editing")
    assert "another decoder" in cli(*generate, succeeds=False).err


def test_corruption_changes_a_share_of_the_unmasked_answer_and_scores_all_of_it():
    model, one = load("llada2"), example(40, 2008)
    step, objective = training_step(model, [one]), WithCorruption(CorruptionSettings(corruption=0.2, max_noise=0.6))
    mask, level = objective.draw(step, 0)
    item = objective.training_input(model, step, 0)
    shown, answer, mask = item.segment.ids[item.segment.rows], one.ids[40:], mask[40:]
    assert (item.targets == answer).all() and ((shown == model.mask_id) == mask).all()
    assert (shown != answer)[~mask].mean() == pytest.approx(0.2, abs=0.04)
    np.testing.assert_allclose(item.weights, np.where(mask, 1 / level, 1))
    context = np.setdiff1d(np.arange(len(item.segment)), item.segment.rows)
    assert (item.segment.ids[context] == one.ids[item.segment.positions[context]]).all()
    off, plain = (each.training_input(model, step, 0) for each in (WithCorruption(CorruptionSettings()), Supervised()))
    assert np.array_equal(off.segment.ids, plain.segment.ids) and np.array_equal(off.weights, plain.weights)


def test_only_training_with_corruption_teaches_repairs(tmp_path):
    one = example(4, 4)
    wrong = [np.where(np.arange(8) == at, token, one.ids) for at in range(4, 8) for token in range(70, 80)]

    def repaired(name, **options):
        model = load("llada2", block_size=8)
        lora_kit.train(model, [one] * 8, tmp_path / name, steps=25, batch_size=16, lr=4e-3, **options)
        return np.mean([(each.argmax(-1)[4:].numpy() == one.ids[4:]).all() for each in model.logits(wrong)])

    assert repaired("with", corruption=0.3) > 0.25 + repaired("without")
    assert load(tmp_path / "with").decoding().decoder == "editing" != load(tmp_path / "without").decoding().decoder
    data = toy_data(tmp_path / "rows.jsonl", 2)
    refused = cli(
        "train", base("dream"), "--data", data, "--output", tmp_path / "x", "--corruption", 0.1, succeeds=False
    )
    assert "--corruption does not apply" in refused.err
