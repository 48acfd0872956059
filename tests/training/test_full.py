"""--full: every weight is trained."""

import pytest
import torch
from safetensors.torch import load_file

import lora_kit
from lora_kit import LoraKitError
from support import ROOT, base, cli, close, load, logits, slow, toy_data

OPTIONS = {"full": True, "steps": 2, "batch_size": 4, "lr": 1e-3, "dtype": "fp32"}


@pytest.mark.parametrize(
    "family",
    ["dream", "llada2", "llama", "t5", "diffusion-gemma", *slow("llada", "gpt2", "bert", "nemotron", "sdar_moe")],
)
def test_every_weight_learns_and_a_merge_is_the_trained_model(family, toys, tmp_path):
    plain = load(toys(family))
    run = lora_kit.train(toys(family), toy_data(tmp_path / "d.jsonl"), tmp_path / "run", **OPTIONS)
    before, after = dict(plain.module.named_parameters()), run.model.adapter_tensors()
    assert run.trainable_parameters == sum(each.numel() for each in before.values())
    assert not [name for name in before if before[name].dim() > 1 and torch.equal(before[name], after[name])]
    lora_kit.merge(tmp_path / "run", tmp_path / "merged", dtype="fp32")
    for again in (load(tmp_path / "run"), load(tmp_path / "run", merge=True), load(tmp_path / "merged")):
        close(logits(again), logits(run.model))
    with run.model.using_adapter(None):
        close(logits(run.model), logits(plain))


@pytest.mark.parametrize("family", ["dream", "llada2"])
def test_the_gradients_are_those_of_the_loss(family):
    (model := load(family)).add_adapter(full=True)

    def loss():
        return model.cross_entropy(model.states([model.segment(range(5, 25))]), torch.arange(20)).double().sum()

    loss().backward()
    for name, each in model.adapter_parameters().items():
        # A direction apart from the gradient's own shows a part of it that is missing.
        for direction in (each.grad / each.grad.norm(), 0.1 * torch.randn_like(each)):
            slope, values = (each.grad * direction).sum(), []
            with torch.no_grad():
                for step in (1e-3, -2e-3, 1e-3):  # forth, back, and home
                    each += step * direction
                    values.append(loss())
            assert float(values[0] - values[1]) / 2e-3 == pytest.approx(float(slope), rel=0.05, abs=0.02), name


def test_a_run_resumes_by_its_config_at_its_own_rate(tmp_path):
    given = base("dream"), toy_data(tmp_path / "d.jsonl")
    whole = lora_kit.train(*given, tmp_path / "whole", full=True, steps=3, checkpointing=True)
    lora_kit.train(*given, tmp_path / "run", full=True, steps=3, callbacks=[lambda *_: True])
    cli("train", "--config", tmp_path / "run/config.toml", "--resume")
    close(load(tmp_path / "run").adapter_tensors(), whole.model.adapter_tensors(), 1e-6)
    assert whole.metrics[0]["lr"] == 2e-5 and "Fully tuned" in (tmp_path / "run/README.md").read_text()
    assert "full" in cli("inspect", tmp_path / "run").out and load(tmp_path / "run").generate(["a"], max_new_tokens=2)
    with pytest.raises(LoraKitError, match="no factors to combine"):
        lora_kit.combine([tmp_path / "run", tmp_path / "whole"], tmp_path / "both")
    with pytest.raises(LoraKitError, match="merge it"):
        load(tmp_path / "run", quantize="nf4")


def test_a_merge_says_if_rounding_loses_a_short_run(tmp_path, caplog):
    lora_kit.train(base("dream"), toy_data(tmp_path / "d.jsonl"), tmp_path / "run", full=True, steps=1, lr=1e-6)
    assert lora_kit.merge(tmp_path / "run", tmp_path / "merged").kept < 0.5 and "rounding keeps only" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"), [({"rank": 4}, "--rank does not apply"), ({"quantize": "nf4"}, "no --quantize")]
)
def test_what_does_not_go_with_it_is_refused(options, message, tmp_path):
    with pytest.raises(LoraKitError, match=message):
        lora_kit.train(base("dream"), toy_data(tmp_path / "d.jsonl"), tmp_path / "run", full=True, **options)


def test_16_bits_are_warned_of_and_a_tuned_start_is_not_called_fresh(tmp_path, caplog):
    lora_kit.train(base("dream"), toy_data(tmp_path / "d.jsonl"), tmp_path / "run", **OPTIONS, save_dtype="bf16")
    lora_kit.make_pair(load(tmp_path / "run"))
    assert "round away" in caplog.text and "fresh" not in caplog.text
    assert "PEFT" not in (tmp_path / "run/README.md").read_text()


def test_stored_weights_of_version_1_replace_the_bases():
    sample, plain = ROOT / "tests/training/full-v1", load()
    stored = load_file(sample / "adapter_model.safetensors")
    plain.module.load_state_dict({key.removeprefix("base_model.model."): each for key, each in stored.items()})
    close(logits(load(adapter=sample)), logits(plain))
