"""`init`, `new-plugin` and `check-backbone`."""

import dataclasses
import json
import runpy
import sys
import tomllib

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import lora_kit
import lora_kit_dream as sound
from lora_kit import LoraKitError
from lora_kit.builtin.plugin_kit import conformance
from lora_kit.parts import parts_of
from lora_kit.plugin import installed_backbones, register
from support import base, cli, close, contents, copy, load, logits, plugin_of, slow

# These run on the code of another, or their family's own tests check them.
ALIKE = ("llada1", "llada15", "llada-moe", "sdar", "block-diffusion", "nemotron", "diffusion-gemma", "a2d")
NAMES = [entry.backbone.name for entry in installed_backbones()]


@pytest.mark.parametrize("name", [*(name for name in NAMES if name not in ALIKE), *slow(*ALIKE)])
def test_bundled_backbones_pass(name):
    assert cli("check-backbone", name).out.count("passed") == 8


def test_init_is_seeded_whatever_the_shards(tmp_path):
    cli("init", "llada15", "--output", tmp_path / "one")
    sharded = lora_kit.init("llada15", tmp_path / "many", shard_megabytes=0.05)
    assert len(list(sharded.glob("*.safetensors"))) > 3
    model = load(tmp_path / "one")
    assert (
        model.backbone.name == "llada15"
        and model.origin()["base"]["weights"] == load(sharded).origin()["base"]["weights"]
    )
    assert not torch.equal(logits(model), logits(load(lora_kit.init("llada15", tmp_path / "other", seed=1))))
    assert model.tokenizer.decode(model.tokenizer.encode("Zürich 🙂\n")) == "Zürich 🙂\n"


def test_init_from_a_config_and_a_tokenizer(tmp_path):
    model = load(lora_kit.init("llada2", tmp_path / "m", model_config=base("llada2"), tokenizer=base("llada2")))
    reference = load("llada2")
    assert parts_of(model).network.targets.parameter_shapes == parts_of(reference).network.targets.parameter_shapes
    assert model.chat.fingerprint == reference.chat.fingerprint


def test_init_refuses_and_leaves_nothing(tmp_path):
    (config := tmp_path / "config.json").write_text(json.dumps(dict(sound.DREAM.toy_config) | {"vocab_size": 99}))
    assert "not empty" in cli("init", "dream", "--output", tmp_path, succeeds=False).err
    assert "smaller" in cli("init", "dream", "--output", tmp_path / "m", "--model-config", config, succeeds=False).err
    assert list(contents(tmp_path)) == ["config.json"]


def test_a_folder_takes_the_config_and_tokenizer_that_it_lacks(tmp_path):
    (bare := tmp_path / "bare").mkdir()
    whole = copy(base("dream"), tmp_path / "whole")
    (whole / "model.safetensors").rename(bare / "model.safetensors")
    given = "--model-config", whole / "config.json", "--tokenizer", whole
    adapter = base("dream").parent / "adapter"
    cli("merge", bare, *given, "--adapter", adapter, "--output", tmp_path / "merged", "--dtype", "fp32")
    close(logits(load(tmp_path / "merged")), logits(load("dream", adapter=adapter)))


def test_a_new_plugin_passes_as_generated(tmp_path, plugins, monkeypatch):
    cli("new-plugin", "my-model", "--output", tmp_path)
    module = tomllib.loads((tmp_path / "pyproject.toml").read_text())["project"]["entry-points"]["lora_kit"]["my-model"]
    monkeypatch.syspath_prepend(tmp_path / "src")
    register(__import__(module), "plugin-my-model")
    runpy.run_path(tmp_path / "tests/test_backbone.py")["test_the_contract_is_kept"]()
    del sys.modules[module]
    for name, cause in (
        ("My Model", "lower-case"),
        ("dream", "installed"),
        ("apr", "installed"),
        ("llama", "causal-lm"),
        ("new", "not empty"),
    ):
        assert cause in cli("new-plugin", name, "--output", tmp_path, succeeds=False).err


def altered(change):
    def load(request):
        loaded = sound.load(request)
        change(loaded.module)
        return loaded

    return load


def targeting(*names):
    def lora_config():
        targets = sound.lora_config()
        targets.config.target_modules = {*targets.config.target_modules, *names}
        return targets

    return lora_config


def leaks(module):
    module.model.norm.register_forward_hook(lambda _, __, states: states + states.mean(0))


def reverses_gradients(module):
    module.model.norm.register_forward_hook(lambda _, __, states: 2 * states.detach() - states)


def bypasses_a_layer(module):
    mlp = module.model.layers[0].mlp
    mlp.forward = lambda x, norm: norm(x) @ mlp.up_proj.weight.T @ mlp.down_proj.weight.T


def forgets_a_weight(module):
    module.model.norm.weight.uniform_()


def without_options(module):
    for block in module.model.layers:
        block.forward = lambda *inputs, run=block.forward: checkpoint(run, *inputs, use_reentrant=False)
    return True


@pytest.mark.parametrize(
    ("check", "cause", "declared", "hooks"),
    [
        ("attention", "position 0 sees position 1", {"pattern": "causal"}, {"load": altered(leaks)}),
        (
            "attention",
            "does not see",
            {},
            {"hidden_hook": lambda module: lambda batch: module.parts().embedding(batch.ids)},
        ),
        ("neighbours", "change in a batch", {}, {"load": altered(leaks)}),
        ("hidden", "own logits", {}, {"hidden_hook": lambda module: lambda batch: 2 * module.hidden_states(batch)}),
        ("targets", "'w_proj' matches no layer", {}, {"lora_config": targeting("w_proj")}),
        ("targets", "match lm_head", {}, {"lora_config": targeting("lm_head")}),
        ("targets", "gets no gradient", {}, {"load": altered(bypasses_a_layer)}),
        ("checkpointing", "as many activations", {}, {"checkpointing": lambda: True}),
        ("checkpointing", "CheckpointError", {}, {"checkpointing": without_options}),
        ("training", "the loss went", {}, {"load": altered(reverses_gradients)}),
        ("saving", "after saving and loading", {}, {"load": altered(forgets_a_weight)}),
    ],
)
def test_each_check_fails_on_its_fault(plugins, monkeypatch, check, cause, declared, hooks):
    backbone = dataclasses.replace(sound.DREAM, name="broken", **declared)
    register(plugin_of(backbone, like=sound, **hooks), "plugin-broken")
    monkeypatch.setattr(conformance, "_CHECKS", {check: conformance._CHECKS[check]})
    with pytest.raises(LoraKitError, match=f"{check}: .*{cause}"):
        lora_kit.check_backbone("broken")


@pytest.mark.parametrize("values", [{"num_attention_heads": 0}, {"hidden_size": "64"}, {"model_type": ["a"]}])
def test_a_wrong_config_value_is_named_by_its_file(values, tmp_path):
    (config := tmp_path / "mine.json").write_text(json.dumps(values))
    assert (
        "mine.json"
        in cli("init", "causal-lm", "--output", tmp_path / "m", "--model-config", config, succeeds=False).err
    )
