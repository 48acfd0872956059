import json
import re

import pytest
import torch

import lora_kit
from lora_kit import LoraKitError
from lora_kit.parts import parts_of
from support import (
    FAMILIES,
    IDS,
    REFERENCE,
    base,
    cli,
    close,
    contents,
    copy,
    edit_json,
    editing,
    load,
    load_adapted,
    logits,
    randomize,
    toy_data,
)
from toy_models import auto_class, stock_logits


@pytest.mark.parametrize("family", FAMILIES)
def test_the_layout_is_the_bases_and_drift_is_reported(family, tmp_path):
    options = {"adapter": REFERENCE / family / "adapter", "verify": True}
    exact = lora_kit.merge(base(family), tmp_path / "exact", dtype="fp32", **options)
    rounded = lora_kit.merge(base(family), tmp_path / "rounded", **options)
    assert exact.logit_drift < 1e-4 < rounded.logit_drift and exact.drift == 0 < rounded.drift < 0.05
    assert contents(tmp_path / "rounded").keys() == {
        *contents(base(family)),
        "lora_kit.json",
        "README.md",
        ".lora-kit-files",
    }
    ours, theirs = load(tmp_path / "rounded").source, load(family).source
    assert {n: (i.shape, i.file.name, ours.read(n).dtype) for n, i in ours.tensors().items()} == {
        n: (i.shape, i.file.name, theirs.read(n).dtype) for n, i in theirs.tensors().items()
    }


def test_a_merged_model_remembers_its_use_and_unties_its_head(toys, tmp_path):
    model = load(toys("llama"), backbone="dream", mask_token="<role>")
    model.add_adapter(targets="all,head")
    model.notes["default"].decoding = {"max_new_tokens": 7}
    randomize(model).save_adapter(tmp_path / "adapter")
    assert "untied" in cli("merge", tmp_path / "adapter", "--output", tmp_path / "merged").out
    merged = load(tmp_path / "merged")
    assert (merged.backbone.name, parts_of(merged).tokens.mask_token, merged.decoding().max_new_tokens) == (
        "dream",
        "<role>",
        7,
    )
    close(logits(merged), logits(model))
    close(
        logits(load(tmp_path / "merged", backbone="causal-lm")),
        stock_logits(auto_class("llama").from_pretrained(tmp_path / "merged"), IDS),
    )
    with pytest.raises(LoraKitError, match="different base"):
        merged.load_adapter(tmp_path / "adapter")


def test_a_checkpoint_without_the_models_prefix(toys, tmp_path):
    with editing(copy(toys("gpt2"), tmp_path / "base") / "model.safetensors") as tensors:
        tensors.update({name.removeprefix("transformer."): tensors.pop(name) for name in list(tensors)})
    model = load(tmp_path / "base")
    model.add_adapter()
    randomize(model).save_adapter(tmp_path / "adapter")
    assert lora_kit.merge(tmp_path / "adapter", tmp_path / "merged", verify=True).logit_drift < 1e-4


def test_an_adapter_trained_on_four_bits_merges_into_the_plain_base(tmp_path):
    model = load("llada2", quantize="nf4")
    model.add_adapter(targets="all,experts")
    randomize(model).save_adapter(tmp_path / "adapter")
    assert lora_kit.merge(tmp_path / "adapter", tmp_path / "merged", dtype="fp32", verify=True).logit_drift < 1e-4
    with pytest.raises(LoraKitError, match="4-bit"):
        model.merge_adapter()


def test_refused_merges_change_no_file(tmp_path):
    source, adapter = copy(base("dream"), tmp_path / "in/model"), tmp_path / "adapter"
    load_adapted("dream").save_adapter(adapter)
    edit_json(copy(source, tmp_path / "other") / "config.json", rms_norm_eps=0.1)
    before = contents(tmp_path)
    for model, output, options, message in [
        (source, source, {"adapter": adapter, "overwrite": True}, "lies in"),
        (source, source.parent, {"adapter": adapter, "overwrite": True}, "lies in"),
        (adapter, adapter, {"overwrite": True}, "lies in"),
        (adapter, tmp_path / "other", {}, "not empty"),
        (source, tmp_path / "new", {}, "no adapter"),
        (adapter, tmp_path / "new", {"quantize": "nf4"}, "full precision"),
        (tmp_path / "other", tmp_path / "new", {"adapter": adapter}, "different base"),
    ]:
        with pytest.raises(LoraKitError, match=message):
            lora_kit.merge(model, output, **options)
    assert contents(tmp_path) == before


def test_t5_merges_an_adapter_on_its_head(toys, tmp_path):
    scaled = load(toys("t5"))  # which scales its state only while its head is tied
    scaled.add_adapter(targets="head")
    randomize(scaled).save_adapter(tmp_path / "t5-adapter")
    assert lora_kit.merge(tmp_path / "t5-adapter", tmp_path / "t5", verify=True).logit_drift < 1e-4


def test_merging_in_memory_is_refused_under_another_adapter():
    model = load_adapted("dream")
    model.add_adapter("second")
    with pytest.raises(LoraKitError, match="under default"):
        model.merge_adapter()
    assert list(model._adapters.layouts) == ["default", "second"]


def test_inspect(tmp_path, monkeypatch):
    model = load(copy(base("dream"), tmp_path / "model"))
    model.add_adapter(targets="query", select=[{"layers": 0, "rank": 2}, {"layers": 1, "rank": 5}])
    model.save_adapter(tmp_path / "a")
    monkeypatch.setattr("lora_kit.layers.loading.fill", lambda *_: pytest.fail("loaded weights"))
    found = json.loads(cli("inspect", tmp_path / "a", "--json").out)
    assert found["model"]["identity"] == found["adapter"]["base_identity"] == model.origin()["base"]["weights"]
    assert found["model"]["parameters"] == sum(
        torch.Size(info.shape).numel() for info in model.source.tensors().values()
    )
    assert [(m["layers"], m["roles"], m["rank"]) for m in found["adapter"]["modules"]] == [
        ([0], ["query"], 2),
        ([1], ["query"], 5),
    ]
    assert found["adapter"]["parameters"] == 7 * 128
    (tmp_path / "model").rename(tmp_path / "moved")
    for orphan in (tmp_path / "a", REFERENCE / "dream/adapter"):
        shown = cli("inspect", orphan)
        assert "self_attn.q_proj" in shown.out and "cannot be found" in shown.err


def test_merge_says_what_rounding_kept_and_what_that_costs(tmp_path):
    model, data = load_adapted("dream"), toy_data(tmp_path / "rows.jsonl", 4)
    model.save_adapter(tmp_path / "adapter")
    faint = lora_kit.combine([tmp_path / "adapter"], tmp_path / "faint", weights=[1e-3]).output
    before, exact = load().module.state_dict(), load(faint, merge=True).module.state_dict()
    told = cli("merge", faint, "--output", tmp_path / "weak", "--eval-data", data)
    rounded = load(tmp_path / "weak").module.state_dict()
    update, left = (torch.cat([(own[name] - before[name]).flatten() for name in before]) for own in (exact, rounded))
    kept = int(re.search(r"kept (\d+)%", told.out)[1])
    assert kept == pytest.approx(100 * float(left @ update / (update @ update)), abs=3) and f"only {kept}%" in told.err
    losses = [lora_kit.evaluate(each, data, loss_only=True)["loss"] for each in (faint, tmp_path / "weak")]
    assert "{:.4f} with the adapter, {:.4f} merged".format(*losses) in told.out
    told = cli("merge", tmp_path / "adapter", "--output", tmp_path / "whole")
    assert "kept 100%" in told.out and "keeps only" not in told.err
    assert "--quantize" not in cli("merge", "--help").out


@pytest.mark.parametrize(
    ("backbone", "key"),
    [
        ("sdar", "block_size"),
        ("nemotron", "block_size"),
        ("fast-dllm", "bd_size"),
        ("diffusion-gemma", "canvas_length"),
    ],
)
def test_a_merged_config_has_the_adapters_block_size(backbone, key, tmp_path):
    model = load(lora_kit.init(backbone, tmp_path / "base"), block_size=6)
    model.add_adapter()
    model.save_adapter(tmp_path / "adapter")
    merged = lora_kit.merge(tmp_path / "adapter", tmp_path / "merged").output
    assert json.loads((merged / "config.json").read_text())[key] == 6
    (merged / "lora_kit.json").unlink()  # which other engines do not read
    assert load(merged).block_size == 6


def test_merging_in_memory_warns_of_drift_and_refuses_overflow(caplog):
    model = load(dtype="fp16")
    model.add_adapter(alpha=1e9)
    randomize(model)
    with pytest.raises(LoraKitError, match="not finite in float16"):
        model.merge_adapter()
    model.remove_adapter("default")
    close(logits(model), logits(load(dtype="fp16")), 0)
    model.add_adapter(alpha=1e-3)
    randomize(model).merge_adapter()
    assert "rounding keeps only" in caplog.text
