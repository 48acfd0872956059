"""Adapters to and from stock PEFT."""

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from lora_kit import LoraKitError
from lora_kit.layers import Experts, GatedMLP, pack
from support import (
    IDS,
    REFERENCE,
    base,
    close,
    contents,
    copy,
    edit_json,
    load,
    load_adapted,
    logits,
    perturb,
    randomize,
)
from toy_models import auto_class, stock_logits

WEIGHTS = "adapter_model.safetensors"
PER_LAYER = [{"layers": 0, "rank": 2, "alpha": 5}, {"layers": 1, "targets": "attention", "rank": 7}]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")


@pytest.mark.parametrize("name", ["llama", "gpt2", "roberta", "modernbert", "t5", "bart"])
@pytest.mark.parametrize(
    "plan",
    [
        {"select": PER_LAYER, "rslora": True},
        {"dora": True, "tie": "A"},
        {"targets": "down,head,embedding"},
        {"modules_to_save": "head"},
    ],
)
def test_ours_load_in_peft(name, plan, toys, tmp_path):
    model = load(toys(name))
    model.add_adapter(**plan)
    randomize(model).save_adapter(tmp_path)
    theirs = peft.PeftModel.from_pretrained(auto_class(name).from_pretrained(toys(name)), tmp_path)
    close(stock_logits(theirs, IDS), logits(model))


class ModulePerExpert(torch.nn.ModuleList):
    """The Hub's layout, which stock PEFT can adapt."""

    def forward(self, x, chosen, weights):
        return sum(expert(x) * (weights * (chosen == index)).sum(1, keepdim=True) for index, expert in enumerate(self))


def unstacked():
    model = load("llada2")
    for name, stacked in list(model.module.named_modules()):
        if isinstance(stacked, Experts):
            model.module.set_submodule(name, each := ModulePerExpert(GatedMLP(64, 16) for _ in range(16)))
            each.load_state_dict(stacked.state_dict())
    return model.module, pack([model.segment(ids) for ids in IDS])


def test_expert_adapters_go_both_ways(tmp_path):
    model = load("llada2")
    model.add_adapter(select=[{"rank": 4}, {"targets": "experts", "rank": 3, "layers": 2}])
    randomize(model).save_adapter(tmp_path / "ours")
    module, batch = unstacked()
    close(peft.PeftModel.from_pretrained(module, tmp_path / "ours")(batch), logits(model))
    config = peft.LoraConfig(
        r=2, target_modules=r".*experts\.1?[0-4]\.up_proj", rank_pattern={"3.up_proj": 5}, init_lora_weights=False
    )
    theirs = peft.get_peft_model(unstacked()[0], config)
    theirs.save_pretrained(tmp_path / "theirs", save_embedding_layers=False)
    close(logits(load("llada2", adapter=tmp_path / "theirs")), theirs(batch))


def from_peft(folder, source, **config):
    theirs = peft.get_peft_model(auto_class("llama").from_pretrained(source), peft.LoraConfig(**{"r": 4, **config}))
    perturb((each for each in theirs.parameters() if each.requires_grad), 0.05)
    theirs.save_pretrained(folder)
    return stock_logits(theirs, IDS)


@pytest.mark.parametrize(
    "config",
    [
        {"target_modules": "all-linear", "rank_pattern": {"layers.1.mlp.up_proj": 2}, "alpha_pattern": {"v_proj": 3}},
        {"target_modules": ["q_proj", "never_there"], "use_rslora": True, "task_type": "CAUSAL_LM"},
        {"target_modules": r".*\.(up|o)_proj", "use_dora": True, "exclude_modules": ["0.mlp.up_proj"]},
        {"target_modules": ["k_proj"], "layers_to_transform": [1], "modules_to_save": ["norm", "lm_head"]},
        {"target_modules": ["lm_head", "embed_tokens"], "lora_dropout": 0.3},
        {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    ],
)
def test_pefts_load_in_ours_and_can_be_saved_again(config, toys, tmp_path, caplog):
    wanted = from_peft(tmp_path / "theirs", toys("llama"), **config)
    model = load(tmp_path / "theirs")
    close(logits(model), wanted)
    assert "could not be verified" in caplog.text
    model.save_adapter(tmp_path / "ours")
    close(logits(load(tmp_path / "ours")), wanted)


@pytest.fixture
def foreign(tmp_path):
    return copy(REFERENCE / "dream/adapter", tmp_path / "adapter")


@pytest.mark.parametrize(
    "rename",
    [
        lambda key: f"_orig_mod.module.{key}",
        lambda key: f"backbone.{key}".replace(".weight", ".default.weight"),
        lambda key: key.replace("base_model.model.", "base_model.model._orig_mod."),
    ],
)
def test_wrappers_prefixes_and_pickled_files(foreign, rename):
    torch.save(
        {rename(key): tensor for key, tensor in load_file(foreign / WEIGHTS).items()}, foreign / "adapter_model.bin"
    )
    (foreign / WEIGHTS).unlink()
    close(logits(load(adapter=foreign)), logits(load_adapted("dream")), 0)


def test_a_pickle_that_runs_code_is_refused(foreign):
    class Payload:
        def __reduce__(self):
            return open, (str(foreign / "ran"), "w")

    (foreign / WEIGHTS).unlink()
    torch.save({"x": Payload()}, foreign / "adapter_model.bin")
    with pytest.raises(LoraKitError, match="not a plain file of tensors"):
        load(adapter=foreign)
    assert not (foreign / "ran").exists()


KEY = "model.layers.1.mlp.up_proj.lora_B.weight"


@pytest.mark.parametrize(
    ("tensors", "config", "message"),
    [
        ({KEY: None}, {}, f"places with no tensor: {KEY}"),
        ({"stray.lora_A.weight": torch.ones(1)}, {}, "no place in the model: stray"),
        ({KEY: torch.empty(0)}, {}, f"empty tensors: {KEY}"),
        ({KEY: torch.ones(9, 4)}, {}, f"wrong shape: {KEY}"),
        ({KEY: torch.full((96, 4), torch.inf)}, {}, "not finite"),
        ({}, {"init_lora_weights": "pissa_niter_4"}, "changes the base"),
        ({}, {"init_lora_weights": "olora"}, "changes the base"),
        ({}, {"peft_type": "IA3"}, "Only LoRA"),
        ({}, {"lora_bias": True}, "lora_bias=True"),
        ({}, {"layer_replication": [[0, 2]]}, "layer_replication"),
        ({}, {"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
    ],
)
def test_refusals_leave_the_model_and_the_files_as_they_were(foreign, tensors, config, message):
    stored = load_file(foreign / WEIGHTS) | {f"base_model.model.{key}": tensor for key, tensor in tensors.items()}
    save_file({key: tensor.clone() for key, tensor in stored.items() if tensor is not None}, foreign / WEIGHTS)
    edit_json(foreign / "adapter_config.json", **config)
    model, files = load(), contents(foreign)
    modules = dict(model.module.named_modules())
    with pytest.raises(LoraKitError, match=message):
        model.load_adapter(foreign)
    assert dict(model.module.named_modules()) == modules and contents(foreign) == files


def test_a_model_folder_that_holds_an_adapter(foreign, tmp_path, caplog):
    folder = copy(base("dream"), tmp_path / "both")
    for name, content in contents(foreign).items():
        (folder / name).write_bytes(content)
    close(logits(load(folder)), logits(load_adapted("dream")), 0)
    assert "also holds an adapter" in caplog.text
    (folder / WEIGHTS).unlink()
    with pytest.raises(LoraKitError, match=f"no {WEIGHTS}"):
        load(folder)
    close(logits(load(folder, no_adapter=True)), logits(load()), 0)
    close(logits(load(folder, adapter=foreign)), logits(load_adapted("dream")), 0)


def test_an_adapter_whose_base_is_gone_says_what_to_do(foreign):
    with pytest.raises(LoraKitError, match=r"tiny-dream.*Give the base as MODEL"):
        load(foreign)
