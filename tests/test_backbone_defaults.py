"""`Backbone.defaults`: every command takes them, and the user overrules them."""

import dataclasses

import pytest

import lora_kit
import lora_kit_dream
from lora_kit import LoraKitError
from lora_kit.plugin import register
from support import base, cli, load, plugin_of, toy_data


@pytest.fixture
def with_defaults(plugins):
    def declare(**defaults):
        register(plugin_of(dataclasses.replace(lora_kit_dream.DREAM, defaults=defaults), like=lora_kit_dream), "dream")

    return declare


def test_training_takes_them(with_defaults, tmp_path):
    with_defaults(epochs=2, batch_size=4, rank=3, targets="qv", weighting="none")
    arguments = base("dream"), toy_data(tmp_path / "d.jsonl", 8), tmp_path / "run"
    assert lora_kit.train(*arguments, dry_run=True).steps == 4
    run = lora_kit.train(*arguments, steps=1)
    recorded = run.model.notes["default"].training
    assert (run.steps, recorded["rank"], recorded["weighting"], "epochs" in recorded) == (1, 3, "none", False)
    assert [min(tensor.shape) for tensor in run.model.adapter_tensors().values()] == [3] * 8
    assert (
        lora_kit.train(*arguments, rank=6, dry_run=True, overwrite=True).trainable_parameters
        == 2 * run.trainable_parameters
    )


def test_preview_and_eval_take_them(with_defaults, tmp_path):
    with_defaults(end_tail=0, columns="prompt=a,completion=b")
    (data := tmp_path / "d.csv").write_text("a,b\nQ,A\n")
    assert "⟦A<|im_end|>⟧" in cli("preview", base("dream"), "--data", data).out
    assert lora_kit.evaluate(base("dream"), data, max_new_tokens=2)["examples"] == 1


def test_decoding_takes_those_with_its_prefix(with_defaults):
    with_defaults(steps=1000, seed=5, threshold=0.5, generation_batch_size=2)
    settings = load().decoding()
    assert (settings.steps, settings.seed, settings.threshold, settings.batch_size) == (None, 0, 0.5, 2)
    assert load().decoding(steps=3).threshold is None


def test_wrong_ones_are_named(with_defaults, caplog):
    with_defaults(epochz=2)
    load()
    assert "default for 'epochz', which is no option. Did you mean 'epochs'" in caplog.text
    with_defaults(lr=-1)
    with pytest.raises(LoraKitError, match=r"dream backbone has a bad default.*--lr"):
        load()
