"""What SDAR and LLaDA-MoE have of their own, and that the further backbones work with everything else."""

import json
import shutil

import pytest
import torch

import lora_kit
from lora_kit import LoraKitError
from lora_kit.layers import NF4Weight
from lora_kit.model.loading import resolve
from lora_kit.objectives import Supervised
from lora_kit.settings import DataSettings, ModelSettings
from lora_kit_retrieval import contrastive
from support import (
    MORE_FAMILIES,
    OWN_TEST_FAMILIES,
    base,
    cli,
    close,
    copy,
    edit_json,
    load,
    logits,
    randomize,
    shared,
    slow,
    toy_data,
    write_rows,
)

REAL = {
    "SDAR-4B-Chat": "sdar",
    "SDAR-8B-Chat": "sdar",
    "SDAR-30B-A3B-Chat": "sdar_moe",
    "LLaDA-MoE-7B-A1B-Base": "llada_moe",
}


@pytest.mark.parametrize("name", REAL)
def test_real_configs_give_the_real_tensors(name, tmp_path, caplog):
    real, folder = shared(f"hub/{name}"), copy(base(REAL[name]), tmp_path / "model")
    shutil.copyfile(real / "config.json", folder / "config.json")
    model = resolve(folder, ModelSettings()).meta_model()
    parameters = sum(parameter.numel() for parameter in model.module.parameters())
    assert "does not read" not in caplog.text
    if REAL[name] == "llada_moe":
        assert (model.backbone.name, parameters) == ("llada-moe", 7_356_880_896)
    else:
        index = json.loads((real / "model.safetensors.index.json").read_text())
        assert model.module.state_dict().keys() == index["weight_map"].keys()
        assert 2 * parameters == index["metadata"]["total_size"]


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("sdar", "use_sliding_window", True),
        ("sdar", "rope_scaling", {"type": "yarn", "factor": 4}),
        ("sdar", "rope_scaling", {"rope_type": "llama3", "factor": 8}),
        ("sdar", "rope_parameters", {"full_attention": {"rope_type": "yarn", "factor": 4}}),
        ("sdar", "rope_theta", "large"),
        ("sdar", "rope_theta", 0),
        ("sdar", "layer_types", 2),
        ("sdar_moe", "mlp_only_layers", [0]),
        ("sdar_moe", "decoder_sparse_step", 2),
        ("sdar_moe", "num_experts_per_tok", 9),
        ("llada_moe", "moe_layer_freq", [0, 1]),
        ("llada_moe", "shared_expert_intermediate_size", 32),
        ("llada_moe", "moe_router_enable_expert_bias", True),
        ("llada_moe", "moe_router_score_function", "sigmoid"),
        ("llada_moe", "clip_qkv", 8.0),
        ("llada_moe", "partial_rotary_factor", 0.5),
    ],
)
def test_unbuilt_configs_are_refused_by_name(family, key, value, tmp_path):
    edit_json(copy(base(family), tmp_path / "model") / "config.json", **{key: value})
    with pytest.raises(LoraKitError, match=key):
        load(tmp_path / "model")


def test_llada_moe_is_told_from_llada_and_never_rescales(tmp_path):
    edit_json(copy(base("llada_moe"), tmp_path / "model") / "config.json", model_type="lladamoe", norm_topk_prob=True)
    assert load(tmp_path / "model").backbone.name == load("llada_moe").backbone.name == "llada-moe"
    close(logits(load(tmp_path / "model")), logits(load("llada_moe")), 0)
    with pytest.raises(LoraKitError, match="Use --backbone llada-moe"):
        load("llada_moe", backbone="llada1")


def test_sdars_block_size_and_mask_come_from_the_checkpoint(tmp_path):
    folder = copy(base("sdar"), tmp_path / "SDAR-8B-Chat-b16")
    assert [load("sdar").block_size, load(folder).block_size, load(folder, block_size=2).block_size] == [4, 16, 2]
    edit_json(folder / "config.json", block_size=8, mask_token_id=303)
    assert (load(folder).block_size, load(folder).mask_id) == (8, 303)


@pytest.mark.parametrize("template", ["toy", "real"])
def test_sdars_examples_continue_their_prompt_and_fill_their_block(template, tmp_path):
    folder = copy(base("sdar"), tmp_path / "model")
    if template == "real":
        shutil.copyfile(shared("hub/SDAR-8B-Chat/chat_template.jinja"), folder / "chat_template.jinja")
    model, data = load(folder), write_rows(tmp_path / "rows.jsonl", [{"prompt": "A <|MASK|>?", "completion": "Yes"}])
    (one,) = Supervised().read(model, [str(data)], DataSettings())
    engine = lora_kit.Engine(model)
    assert one.ids[~one.answer].tolist() == engine.add("A <|MASK|>?").decoder.request.prompt.tolist()
    answer = model.tokenizer.decode(one.ids[one.answer])
    assert answer.replace("<|endoftext|>", "").endswith("Yes<|im_end|>")
    assert len(one) % 4 == 0 and model.mask_id not in one.ids


@pytest.mark.parametrize("family", ["sdar_moe", "llada_moe"])
def test_experts_are_adapted_on_request_quantised_and_merged(family, tmp_path):
    model = load(family)
    model.add_adapter("default targets")
    assert all(".self_attn." in key for key in model.adapter_tensors())
    model.add_adapter(targets="all,experts", rank=2)
    randomize(model).save_adapter(tmp_path / "adapter")
    lora_kit.merge(tmp_path / "adapter", tmp_path / "merged", dtype="fp32")
    close(logits(load(tmp_path / "merged")), logits(model))
    small = load(tmp_path / "adapter", quantize="nf4")
    mlp = small.module.model["layers"][0].mlp
    assert isinstance(mlp.experts.up_proj.base_layer.weight, NF4Weight) and mlp.gate.weight.dtype == torch.float32
    for name, weight in small.module.named_modules():
        if isinstance(weight, NF4Weight):
            (dense := model.module.get_submodule(name.rpartition(".")[0]).weight).copy_(weight.dequantize(dense.dtype))
    close(logits(small), logits(model))


@pytest.mark.parametrize("name", ["sdar_moe", "diffusion", *OWN_TEST_FAMILIES, *slow("llada_moe", "block-diffusion")])
def test_every_kind_of_training(name, unmasked, tmp_path):
    source, options = (
        (base(name), {})
        if name in MORE_FAMILIES + OWN_TEST_FAMILIES
        else (unmasked("qwen3", False), {"backbone": name})
    )
    options |= {"backbone": "a2d-block"} if name == "a2d_qwen3" else {}
    options |= {"steps": 2, "lr": 2e-3, "schedule": "constant", "warmup": 0, "quantize": "nf4", "checkpointing": True}
    pairs = write_rows(tmp_path / "pairs.jsonl", [{"prompt": "say", "chosen": "it is", "rejected": "no way"}])
    found = {"lift": "wings", "fire": "smoke", "rain": "clouds"}  # a toy may get one right by chance
    queries = [{"query": query, "positive": passage, "negative": "heat"} for query, passage in found.items()]
    queries = write_rows(tmp_path / "queries.jsonl", queries)
    rows = toy_data(tmp_path / "rows.jsonl", 2)
    for train, data in ((lora_kit.dpo, pairs), (contrastive.train, queries), (lora_kit.train, rows)):
        metrics = train(source, data, tmp_path / data.stem, eval_data=data, **options).metrics
        assert metrics[-1]["eval_loss"] < metrics[0]["start_eval_loss"]
    cli("generate", tmp_path / "rows", "--prompt", "hi")
