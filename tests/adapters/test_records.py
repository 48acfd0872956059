"""Saving and loading our own adapters."""

import json
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import lora_kit
from lora_kit import LoraKitError
from lora_kit.adapters import saving
from lora_kit.sources import identity
from support import FAMILIES, IDS, base, close, contents, copy, edit_json, editing, load, logits, randomize

WEIGHTS = "adapter_model.safetensors"
QUERY = "model.layers.0.self_attn.q_proj"


def adapted(source="dream", **plan):
    model = load(source)
    model.add_adapter(**{"rank": 2, **plan})
    return randomize(model)


@pytest.fixture
def saved(tmp_path):
    adapted().save_adapter(tmp_path / "adapter")
    return tmp_path / "adapter"


def refused(model, folder, message):
    modules, before = dict(model.module.named_modules()), logits(model)
    with pytest.raises(LoraKitError, match=message):
        model.load_adapter(folder)
    assert dict(model.module.named_modules()) == modules and not model._adapters.layouts
    close(logits(model), before, 0)


@settings(max_examples=40)
@given(data=st.data(), name=st.sampled_from([*FAMILIES, "llama", "gpt2", "roberta", "bart"]))
def test_plan_save_load_and_merge(data, name, toys, tmp_path_factory):
    folder, dora = tmp_path_factory.mktemp("case"), data.draw(st.booleans())
    extras = ["head", *(["embedding"] * (not dora)), *(["experts"] * (name == "llada2" and not dora))]
    selection = st.fixed_dictionaries(
        {
            "rank": st.integers(1, 9),
            "alpha": st.sampled_from([1, 2.5, 8]),
            "dropout": st.sampled_from([0, 0.2]),
        }
    )
    select = [
        {**data.draw(selection), "targets": "attention", "tie": data.draw(st.sampled_from([None, "A", "both"]))},
        {**data.draw(selection), "targets": "up,down", "layers": [data.draw(st.integers(0, 1))]},
    ]
    extra, whole = (
        data.draw(st.sampled_from(extras)),
        data.draw(st.sampled_from(["", "head", "embedding", "head,embedding"])),
    )
    if extra not in whole:
        select.append({**data.draw(selection), "targets": extra})
    model = adapted(toys(name), select=select, dora=dora, rslora=data.draw(st.booleans()), modules_to_save=whole)
    wanted = logits(model)
    model.save_adapter(folder / "adapter")
    loaded = load(folder / "adapter")
    close(logits(loaded), wanted, 0)
    assert loaded._adapters.layouts["default"].modules == model._adapters.layouts["default"].modules
    assert loaded.adapter_parameters().keys() == model.adapter_parameters().keys()
    close(logits(load(folder / "adapter", merge=True)), wanted, 5e-4)
    assert lora_kit.merge(folder / "adapter", folder / "merged", dtype="fp32").drift == 0
    close(logits(load(folder / "merged")), wanted, 5e-4)


def test_the_record_and_the_files(tmp_path):
    adapted("llada2", targets="output,head,experts", rank=3, alpha=6).save_adapter(tmp_path / "a", dtype="bf16")
    record, tensors = json.loads((tmp_path / "a/lora_kit.json").read_text()), load_file(tmp_path / "a" / WEIGHTS)
    assert (record["version"], record["backbone"], record["base"]["layers"]) == (1, "llada2", 3)
    assert record["adapter"]["modules"]["lm_head"] == {
        "shape": [320, 64],
        "rank": 3,
        "alpha": 6,
        "scaling": 2,
        "dropout": 0,
        "dtype": "float32",
    }
    assert json.loads((tmp_path / "a/adapter_config.json").read_text())["base_model_name_or_path"] == str(
        base("llada2")
    )
    assert all(".lora_" in key and tensor.dtype == torch.bfloat16 for key, tensor in tensors.items())
    assert tensors["base_model.model.model.layers.2.mlp.experts.15.down_proj.lora_A.weight"].shape == (3, 16)


def test_identity_follows_the_values_and_not_the_files(saved, tmp_path):
    wanted, other = logits(load(saved)), copy(base("dream"), tmp_path / "resharded")
    tensors = {name: tensor.float() for name, tensor in load_file(other / "model.safetensors").items()}
    (other / "model.safetensors").unlink()
    files = {name: f"part-{index % 3}.safetensors" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, other / file)
    (other / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    edit_json(other / "config.json", transformers_version="9", use_cache=False, torch_dtype="float32")
    close(logits(load(other, adapter=saved)), wanted, 0)
    assert load(other, adapter=saved, quantize="nf4", dtype="bf16").active_adapter == "default"
    with editing(other / files["model.layers.1.mlp.up_proj.weight"]) as shard:
        shard["model.layers.1.mlp.up_proj.weight"][50, 30] += 1e-6
    refused(load(other), saved, "different base.*weights.*--allow-different-base")
    close(logits(load(other, adapter=saved, allow_different_base=True)), wanted)


def test_identity_is_cached(saved, monkeypatch):
    monkeypatch.setattr(identity, "_tensor_digest", lambda *_: pytest.fail("hashed again"))
    assert load(saved).active_adapter == "default"


def test_other_bases_are_refused(saved, tmp_path):
    edit_json(copy(base("dream"), tmp_path / "m") / "config.json", rope_theta=5.0)
    refused(load(tmp_path / "m"), saved, "rope_theta is 5.0, was 1000000.0")
    refused(load("llada2"), saved, "base of 2 layers")
    refused(load("llada"), saved, "no place")


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("lora_kit.json", {"version": 2}, "version 2.*Upgrade"),
        ("lora_kit.json", {"checksum": None}, "damaged"),
        ("lora_kit.json", {"checksum": "sha256:0"}, "checksum"),
        ("adapter_config.json", {"lora_alpha": 99}, "disagree"),
        ("adapter_config.json", {"use_rslora": True}, "disagree"),
        ("adapter_config.json", {"r": 3}, "wrong shape"),
        ("adapter_config.json", {"r": "many"}, "damaged"),
        ("adapter_config.json", {"target_modules": ["q_proj"]}, "no place"),
    ],
)
def test_edited_files_are_refused(saved, file, changes, message):
    edit_json(saved / file, **changes)
    refused(load(), saved, message)


def test_changed_weights_are_refused(saved):
    with editing(saved / WEIGHTS) as tensors:
        next(iter(tensors.values()))[0, 0] += 1
    refused(load(), saved, "checksum")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["0.self_attn.q_proj.lora_A", "1.self_attn.q_proj.lora_A"], "shared, yet differ"),
        (["0.self_attn.q_proj.lora_A", "1.self_attn.q_proj.lora_B"], "cannot be one parameter"),
        (["0.self_attn.q_proj.lora_A", "7.self_attn.q_proj.lora_A"], "wrongly"),
    ],
)
def test_wrong_sharing_is_refused(saved, keys, message):
    record = json.loads((saved / "lora_kit.json").read_text())
    edit_json(
        saved / "lora_kit.json", adapter=record["adapter"] | {"shared": [[f"model.layers.{k}.weight" for k in keys]]}
    )
    refused(load(), saved, message)


def test_a_failure_halfway_through_attaching_is_undone(tmp_path):
    adapted(tie="A").save_adapter(tmp_path / "a")
    model = load()
    model.module.model.layers[1].to("meta")
    modules = dict(model.module.named_modules())
    with pytest.raises(LoraKitError, match="on two devices"):
        model.load_adapter(tmp_path / "a")
    assert dict(model.module.named_modules()) == modules and not model._adapters.layouts


def test_a_tied_embedding_and_head_stay_one_parameter(toys, tmp_path):
    adapted(toys("llama"), modules_to_save="embedding,head").save_adapter(tmp_path / "a")
    keys = "model.embed_tokens.weight", "lm_head.weight"
    assert {f"base_model.model.{key}" for key in keys} <= load_file(tmp_path / "a" / WEIGHTS).keys()
    model = load(tmp_path / "a")
    live = model._adapters.tensors("default")
    assert live[keys[0]] is live[keys[1]] and live[keys[0]].requires_grad
    assert not model._adapters.base_tensor(keys[0]).requires_grad


def test_a_setting_that_the_adapter_needs_is_not_dropped(tmp_path):
    model = load("llada2", block_size=8)
    model.add_adapter()
    model.save_adapter(tmp_path / "a")
    assert load(tmp_path / "a").block_size == load("llada2", adapter=tmp_path / "a").block_size == 8
    assert load(tmp_path / "a", block_size=16).block_size == 16
    refused(load("llada2"), tmp_path / "a", "--block-size 8")


def spoil_with_nan(model):
    model.adapter_parameters()[f"{QUERY}.lora_A.weight"].data[0, 0] = torch.nan


def spoil_with_overflow(model):
    model.adapter_parameters()[f"{QUERY}.lora_A.weight"].data[0, 0] = 1e6


def join_with_a_frozen_adapter(model):
    model.add_adapter("other", rank=2)
    factors = model.module.get_submodule(QUERY).lora_A
    factors["other"].weight = factors["default"].weight
    model.set_adapter("default")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (spoil_with_nan, "not finite"),
        (spoil_with_overflow, "not finite in float16"),
        (join_with_a_frozen_adapter, "share a parameter"),
        (lambda model: model.module.model.norm.requires_grad_(), "model.norm.weight is trainable"),
        (lambda model: model.remove_adapter("default"), "no active adapter"),
        (lambda model: (model.merge_adapter(), model.add_adapter()), "only in memory"),
    ],
)
def test_refused_saves_leave_the_folder_as_it_was(saved, spoil, message):
    before, model = contents(saved.parent), adapted()
    spoil(model)
    with pytest.raises(LoraKitError, match=message):
        model.save_adapter(saved, dtype="fp16")
    assert contents(saved.parent) == before


def test_saving_is_atomic_and_replaces_only_an_adapter(saved, monkeypatch):
    before, model = contents(saved.parent), adapted(rank=5)
    with pytest.raises(LoraKitError, match="holds adapter"):
        model.save_adapter(saved.parent)
    with monkeypatch.context() as patch:
        patch.setattr(saving, "write_json", lambda *_: Path("/dev/full").write_text("x"))
        with pytest.raises(LoraKitError, match="Cannot write"):
            model.save_adapter(saved)
    assert contents(saved.parent) == before
    model.save_adapter(saved)
    close(logits(load(saved)), logits(model), 0)
    assert contents(saved.parent).keys() == before.keys()


@pytest.mark.parametrize("name", ["llada2", "llama"])
def test_switching_changes_nothing_frozen_and_recomputing_uses_the_right_adapter(name, toys):
    model = adapted(toys(name), modules_to_save="norm")
    wanted = torch.autograd.grad(model.logits(IDS)[1].square().mean(), list(model.adapter_parameters().values()))
    model.add_adapter("frozen", rank=4)
    randomize(model, seed=1)._adapters.set_trainable("frozen", False)
    model.enable_checkpointing()
    with model.using_adapter("default"):
        loss = model.logits(IDS)[1].square().mean()
    assert model.active_adapter == "frozen" and not any(p.requires_grad for p in model.adapter_parameters().values())
    close(torch.autograd.grad(loss, list(model.adapter_parameters("default").values())), wanted, 1e-6)
    model.set_adapter(None)
    close(logits(model), logits(load(toys(name))), 0)


def test_an_option_that_the_adapter_was_trained_without_is_announced(tmp_path, caplog):
    model = load()
    model.add_adapter()
    model.save_adapter(tmp_path)
    load(parse_control_tokens=True).load_adapter(tmp_path)
    assert "was trained with --parse-control-tokens False" in caplog.text


def test_a_base_that_reads_differently_is_noticed(toys, tmp_path, caplog):
    for name in ("roberta", "llada"):
        model = load(copy(toys(name), tmp_path / name))
        model.add_adapter()
        model.save_adapter(tmp_path / f"{name}-adapter")
    edit_json(tmp_path / "roberta/config.json", pad_token_id=2)
    with pytest.raises(LoraKitError, match="position_offset"):
        load(tmp_path / "roberta-adapter")
    edit_json(tmp_path / "llada/tokenizer_config.json", chat_template=None)
    load(tmp_path / "llada-adapter")
    assert "trained with --template auto" in caplog.text
