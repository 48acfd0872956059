import math

import pytest
import torch

from lora_kit import LoraKitError
from lora_kit.parts import parts_of
from support import FAMILIES, base, cli, close, copy, load, logits, toy_data


def planned(model, **plan):
    model.add_adapter(**plan)
    return model._adapters.layouts["default"].modules


def roles(model, modules):
    return {role for name in modules for role in parts_of(model).network.targets.modules[name].roles}


@pytest.mark.parametrize("family", FAMILIES)
def test_presets_mean_the_same_everywhere_and_start_as_the_base(family):
    attention = {"query", "key", "value", "output"}
    for preset, wanted in {"all": attention | {"gate", "up", "down"}, "attention": attention}.items():
        model = load(family)
        assert roles(model, planned(model, targets=preset)) == wanted
        close(logits(model), logits(load(family)), 0)


def test_a_module_name_does_not_pick_the_head():
    assert list(planned(load("llada"), targets="ff_out")) == [f"model.transformer.blocks.{n}.ff_out" for n in range(2)]


def test_selections_and_untouched_layers():
    model = load("llada2")
    before = dict(model.module.named_modules())
    select = [
        {"targets": "attention"},
        {"layers": [1], "rank": 0},
        {"layers": "2", "targets": "output", "rank": 2, "alpha": 3, "dropout": 0.1, "adapter_dtype": "BF16"},
    ]
    modules = planned(model, rank=4, rslora=True, select=select)
    assert {name[13:]: (m.rank, m.scaling, m.dropout, m.dtype) for name, m in modules.items()} == {
        "0.attention.query_key_value": (4, 4, 0, "float32"),
        "0.attention.dense": (4, 4, 0, "float32"),
        "2.attention.query_key_value": (4, 4, 0, "float32"),
        "2.attention.dense": (2, 3 / math.sqrt(2), 0.1, "bfloat16"),
    }
    assert model.adapter_parameters()["model.layers.2.attention.dense.lora_A.weight"].dtype == torch.bfloat16
    assert all(model.module.get_submodule(name) is module for name, module in before.items() if name not in modules)


def test_the_halves_of_an_encoder_decoder(toys):
    select = [{"stack": "encoder", "layers": 1, "targets": "qv"}, {"layers": 0, "targets": "cross_key,head"}]
    assert list(planned(load(toys("t5")), select=select)) == [
        "encoder.block.1.layer.0.SelfAttention.q",
        "encoder.block.1.layer.0.SelfAttention.v",
        "decoder.block.0.layer.1.EncDecAttention.k",
        "lm_head",
    ]


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ({"layers": [3]}, "Layer 3 is out of range"),
        ({"layers": [-1]}, "zero-based"),
        ({"layers": "0-1,1"}, "1 is named twice"),
        ({"layers": []}, "empty"),
        ({"select": [{"layers": [0, 1]}, {"layers": [1], "rank": 2}]}, "Layer 1 .* is named twice"),
        ({"targets": []}, "empty"),
        ({"targets": "up,up"}, "up is named twice"),
        ({"targets": "experts", "layers": [0, 1]}, "'experts' matches nothing in layer 0"),
        ({"targets": "cross_query"}, "matches nothing"),
        ({"targets": "up,dnese"}, "Did you mean 'dense'"),
        ({"targets": "qv"}, "one fused matrix"),
        ({"rank": -1}, "--rank cannot be -1"),
        ({"rank": 0}, "adapts nothing"),
        ({"alpha": math.inf}, "finite"),
        ({"select": [{"alpha": math.nan}]}, "finite"),
        ({"dropout": 1}, "less than 1"),
        ({"adapter_dtype": torch.int8}, "floating"),
        ({"stack": "encoder"}, "no separate encoder"),
        ({"modules_to_save": "nrom"}, "Did you mean 'norm'"),
        ({"modules_to_save": "dense"}, "also be trained whole"),
        ({"modules_to_save": "gate"}, "cannot be trained whole"),
        ({"targets": "experts", "dora": True}, "DoRA is for plain linear"),
        ({"layers": [0], "tie": "A"}, "nothing to tie"),
        ({"targets": "experts", "tie": "A"}, "cannot be tied"),
        ({"name": "a.b"}, "cannot name an adapter"),
    ],
)
def test_bad_plans_leave_the_model_as_it_was(plan, message):
    model = load("llada2")
    before = dict(model.module.named_modules())
    with pytest.raises(LoraKitError, match=message):
        model.add_adapter(**plan)
    assert dict(model.module.named_modules()) == before and model.active_adapter is None


def test_plans_are_checked_before_any_weight_is_read(tmp_path):
    (copy(base("dream"), tmp_path / "model") / "model.safetensors").unlink()
    arguments = "train", tmp_path / "model", "--data", toy_data(tmp_path / "d.jsonl"), "--output", tmp_path / "run"
    assert "out of range" in cli(*arguments, "--layers", 5, succeeds=False).err
    assert "3,584" in cli(*arguments, "--targets", "qv", "--rank", 8, "--dry-run").out  # 2 x 8 x (128 + 96)
    assert not (tmp_path / "run").exists()
