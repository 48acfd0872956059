import dataclasses

import numpy as np
import pytest
import torch
import transformers

import lora_kit
from lora_kit import LoraKitError
from lora_kit.layers import KeyValueCache, Segment, Span
from lora_kit.objectives import next_tokens, token_losses
from lora_kit.parts import parts_of
from lora_kit_transformers import packing
from support import IDS, cli, close, copy, edit_json, editing, example, gradients, load, logits, randomize, toy_data
from toy_models import TOYS, auto_class, stock_logits

BACKBONES = {"CausalLM": "causal-lm", "MaskedLM": "masked-lm", "Seq2SeqLM": "seq2seq-lm"}
LEFT_TO_RIGHT = ["llama", "gpt2", "gemma2", "t5", "bart"]


@pytest.mark.parametrize("name", TOYS)
def test_logits_equal_transformers_own_and_every_projection_has_a_role(name, toys):
    model = load(toys(name))
    assert model.backbone.name == BACKBONES[TOYS[name][0]]
    close(logits(model), stock_logits(auto_class(name).from_pretrained(toys(name)), IDS))
    roles = {
        role
        for target in parts_of(model).network.targets.default
        for role in parts_of(model).network.targets.modules[target].roles or ["none"]
    }
    cross = {"cross_query", "cross_key", "cross_value", "cross_output"} if "2" in TOYS[name][0] else set()
    assert roles - {"gate"} == {"query", "key", "value", "output", "up", "down", *cross}


@pytest.mark.parametrize("name", LEFT_TO_RIGHT)
def test_loss_equals_transformers_own(name, toys):
    model, examples = load(toys(name)), [example(4, 9), example(12, 3, seed=1)]
    losses, _ = token_losses(model, [next_tokens(model, one) for one in examples])
    for one, ours in zip(examples, losses.split([9, 3]), strict=True):
        ids, answer = torch.tensor(one.ids)[None], torch.tensor(one.answer)
        if model.pattern == "causal":
            close(ours.mean(), model.module(ids, labels=ids.masked_fill(~answer, -100)).loss)
        else:
            close(ours.mean(), model.module(ids[:, ~answer], labels=ids[:, answer]).loss)


@pytest.mark.parametrize("name", LEFT_TO_RIGHT)
def test_cached_batched_generation_equals_recomputing_each_alone(name, toys, monkeypatch):
    model, options = load(toys(name)), {"max_new_tokens": 8, "temperature": 0.7}
    model.enable_checkpointing()
    cached = model.generate_ids(IDS, **options)
    model.supports_cache = False
    monkeypatch.setattr("lora_kit.decoding.engine.wants_next_token", lambda *_: False)
    assert model.generate_ids(IDS, batch_size=1, **options) == cached
    with pytest.raises(LoraKitError, match="--steps is for diffusion"):
        model.generate_ids(IDS, steps=2)


@pytest.mark.parametrize("kind", packing.TYPES)
@torch.no_grad()
def test_the_engines_cache_gives_transformers_own_states(kind, toys, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "moe_intermediate_size": 16, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 8}
    if hasattr(transformers.AutoConfig.for_model(kind), "sliding_window"):
        heads |= {"sliding_window": 8, "use_sliding_window": True, "max_window_layers": 1, "no_rope_layer_interval": 2}
    others = {"num_experts": 4, "num_experts_per_tok": 2, "attention_multiplier": 3.0, "initializer_range": 0.3}
    config = transformers.AutoConfig.for_model(kind, vocab_size=320, pad_token_id=1, **sizes, **heads, **others)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    model, cache = load(tmp_path, tokenizer=toys("llama")), KeyValueCache(200)
    segments = [dataclasses.replace(model.segment(ids), cache_start=100 * at) for at, ids in enumerate(IDS)]
    close(model.states(segments, cache), wanted := torch.cat(model.hidden(IDS)))
    last = Segment(np.array(IDS[1][-1:]), np.array([69]), np.array([0]), (Span(range(1), (range(70),)),), None, 100)
    close(model.states([last], cache), wanted[-1:])


def test_frequencies_that_change_with_the_length_keep_transformers_own_cache(toys, tmp_path):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    edit_json(copy(toys("llama"), tmp_path / "dynamic") / "config.json", rope_parameters=rope)
    assert load(toys("mistral")).supports_cache and not load(tmp_path / "dynamic").supports_cache


@pytest.mark.parametrize("name", TOYS)
def test_checkpointing_recomputes_without_dropout(name, toys):
    model, calls = load(toys(name)), []
    model.add_adapter(rank=2)
    randomize(model).module.get_submodule(parts_of(model).network.targets.default[0]).register_forward_pre_hook(
        lambda *_: calls.append(1)
    )
    results = []
    for _ in range(2):
        torch.cat(model.logits(IDS, IDS if model.pattern == "encoder-decoder" else None)).square().mean().backward()
        results.append(gradients(model))
        model.enable_checkpointing()
    close(*results, 1e-6)
    assert len(calls) == 3


@pytest.mark.parametrize("name", ["gpt2", "modernbert", "t5"])
@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_training_lowers_the_loss_and_the_adapter_loads_on_the_plain_base(name, quantize, toys, tmp_path):
    data = toy_data(tmp_path / "d.jsonl", 8)
    run = lora_kit.train(
        toys(name),
        data,
        tmp_path / "run",
        eval_data=data,
        steps=8,
        batch_size=8,
        lr=1e-2,
        quantize=quantize,
        dtype="fp32",
    )
    assert run.metrics[-1]["eval_loss"] < run.metrics[0]["start_eval_loss"] - 0.1
    assert lora_kit.evaluate(tmp_path / "run", data)["loss"] < run.metrics[0]["start_eval_loss"] - 0.05


def test_wrong_tensors_are_named(toys, tmp_path):
    with editing(copy(toys("llama"), tmp_path / "m") / "model.safetensors") as tensors:
        tensors["model.extra"] = tensors.pop("model.norm.weight")
        tensors["model.layers.0.mlp.up_proj.weight"] = torch.zeros(3, 3)
    with pytest.raises(LoraKitError, match=r"missing.*model.norm.weight.*surplus.*extra.*misshapen.*up_proj"):
        load(tmp_path / "m")


def test_a_model_with_the_wrong_attention_is_refused(toys):
    with pytest.raises(LoraKitError, match="sees later tokens"):
        load(toys("roberta"), backbone="causal-lm")


def test_downloaded_code_runs_only_when_trusted(toys, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder, mark = copy(toys("llama"), tmp_path / "m"), tmp_path / "ran"
    (folder / "own.py").write_text(
        f"import transformers\nopen({str(mark)!r}, 'w').close()\n"
        "class Config(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class Model(transformers.LlamaForCausalLM):\n    config_class = Config\n"
    )
    edit_json(
        folder / "config.json",
        model_type="own",
        auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"},
    )
    assert "--trust-remote-code" in cli("generate", folder, "--prompt", "hi", succeeds=False).err
    assert not mark.exists()
    close(logits(load(folder, trust_remote_code=True)), logits(load(toys("llama"))))
    assert mark.exists()


@pytest.mark.real
def test_real_smollm_answers_and_is_the_same_model_as_dream():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    causal, dream = load(name), load(name, backbone="dream", mask_token="<empty_output>")
    assert "Paris" in causal.generate(["What is the capital of France?"], max_new_tokens=12)[0]
    close(dream.head(dream.states([dream.segment(IDS[1], pattern="causal")])), causal.logits(IDS[1:])[0], 1e-3)
    assert causal.tokenizer.tokenize("on  12") == ["on", "ĠĠ", "1", "2"]  # as its tokenizer.json says


@pytest.mark.real
def test_real_t5_keeps_typed_end_tokens_as_text_and_has_its_own_head():
    model = load("google/flan-t5-small")
    assert model.chat.end_id not in model.chat.vocabulary.encode_text("a </s> b")
    assert model.generate(["Translate to German: The house is red."], max_new_tokens=12)[0].startswith("Das Haus")
    assert parts_of(model).network.targets.tied_to("lm_head.weight") == ("lm_head.weight",)


def test_a_sliding_window_that_attention_is_not_told_of_is_not_packed():
    assert not packing.can_pack(
        transformers.SmolLM3Config(sliding_window=8, num_hidden_layers=1, layer_types=["sliding_attention"])
    )
