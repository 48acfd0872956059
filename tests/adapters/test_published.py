"""The kinds of adapter that people publish, against PEFT itself: loaded, saved again, trained and merged."""

import functools
import json

import peft
import pytest
import torch
import transformers
from packaging.version import Version
from safetensors.torch import load_file, save_file

import lora_kit
from lora_kit import LoraKitError
from lora_kit.parts import parts_of
from model_variants import write_variant
from support import IDS, base, close, copy, edit_json, editing, load, logits, perturb, randomize, write_rows
from toy_models import TOYS, auto_class, stock_logits

WEIGHTS, PREFIX = "adapter_model.safetensors", "base_model.model."
EXPERTS = ["mlp.experts.down_proj", "mlp.experts.gate_up_proj"]
right_peft = pytest.mark.skipif(
    Version(peft.__version__) < Version("0.22"),
    reason="An older PEFT loses biases, and takes dense layers for experts.",
)
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")


@pytest.fixture(scope="module")
def bases(toys, tmp_path_factory):
    root = tmp_path_factory.mktemp("variants")
    return functools.cache(lambda name: toys(name) if name in TOYS else write_variant(name, root / name))


def stock(name, folder, size=None):
    module = (auto_class(name) if name in TOYS else transformers.AutoModelForCausalLM).from_pretrained(folder)
    if size:
        module.resize_token_embeddings(size, mean_resizing=False)
    return module


def publish(module, folder, save_embedding_layers="auto", **config):
    torch.manual_seed(0)
    theirs = peft.get_peft_model(module, peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj"], **config}))
    perturb(each for each in theirs.parameters() if each.requires_grad)
    theirs.save_pretrained(folder, save_embedding_layers=save_embedding_layers)
    return theirs


def check_every_way_on(name, source, folder, wanted, size=None):
    """The adapter in folder/theirs gives these logits wherever it goes from here."""
    model = load(source, adapter=folder / "theirs")
    close(logits(model), wanted)
    assert lora_kit.inspect(source, adapter=folder / "theirs")["adapter"]["modules"]
    model.save_adapter(folder / "ours")
    live = load(source)
    live.load_adapter(folder / "ours")
    close(logits(live), wanted)
    close(stock_logits(peft.PeftModel.from_pretrained(stock(name, source, size), folder / "ours"), IDS), wanted)
    for adapter in ("theirs", "ours"):
        lora_kit.merge(source, folder / f"merged-{adapter}", adapter=folder / adapter)
        close(stock_logits(stock(name, folder / f"merged-{adapter}"), IDS), wanted)
    model.logits(IDS, IDS if model.chat.has_encoder else None)[1].square().sum().backward()
    assert all(parameter.grad.any() for parameter in model.adapter_parameters().values())
    layout = model._adapters.layouts["default"]
    assert sum(
        torch.Size(each).numel() for each in layout.trained_shapes(parts_of(model).network.targets).values()
    ) == sum(p.numel() for p in model.adapter_parameters().values())
    model.merge_adapter()
    close(logits(model), wanted)


@pytest.mark.parametrize(
    ("name", "size", "config"),
    [
        ("llama", 323, {}),
        ("llama", 310, {}),
        ("llama", 323, {"modules_to_save": ["lm_head"]}),
        ("llama", 323, {"target_modules": ["embed_tokens", "lm_head"]}),
        ("llama", 323, {"trainable_token_indices": [17, 321]}),
        ("llama", None, {"trainable_token_indices": [17, 41]}),
        ("llama", None, {"modules_to_save": ["lm_head", "embed_tokens"], "save_embedding_layers": True}),
        ("phi", 323, {}),
        ("phi", 323, {"modules_to_save": ["lm_head", "embed_tokens"]}),
        pytest.param(
            "phi", 323, {"trainable_token_indices": {"embed_tokens": [41, 320], "lm_head": [322]}}, marks=right_peft
        ),
        ("phi", None, {"bias": "all"}),
        pytest.param("phi", None, {"bias": "lora_only"}, marks=right_peft),
        ("bert", 323, {"target_modules": ["query"]}),
        ("bart", 323, {}),
        ("qwen3_moe", None, {"target_parameters": EXPERTS, "rank_pattern": {"experts.down_proj": 3}}),
        ("qwen3_moe", None, {"target_modules": [], "target_parameters": ["1.mlp.experts.gate_up_proj"]}),
        ("mixtral", None, {"target_modules": "all-linear", "use_rslora": True}),
        ("gpt_oss", None, {"target_parameters": [*EXPERTS, "router.weight", "k_proj.weight"]}),
    ],
    ids=str,
)
def test_what_peft_saves(name, size, config, bases, tmp_path):
    wanted = stock_logits(publish(stock(name, bases(name), size), tmp_path / "theirs", **config), IDS)
    check_every_way_on(name, bases(name), tmp_path, wanted, size)


@pytest.mark.parametrize("targets", [["q_proj"], ["lm_head"]])
def test_saved_embeddings_that_differ_from_the_bases(targets, bases, tmp_path, caplog):
    module = stock("llama", bases("llama"))
    module.lm_head.weight.data[17] += 1
    wanted = stock_logits(publish(module, tmp_path / "theirs", True, target_modules=targets), IDS)
    check_every_way_on("llama", bases("llama"), tmp_path, wanted)
    assert "in place of the base's" in caplog.text
    model = load(tmp_path / "theirs")
    model.remove_adapter("default")
    close(logits(model), logits(load(bases("llama"))), 0)


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("llama", {"target_modules": r"layers\.1\..*_proj", "rank_pattern": {"^layers.1.mlp.up_proj": 3}}),
        ("llama", {"target_modules": "all-linear", "modules_to_save": ["norm"]}),
        ("gpt2", {"target_modules": ["c_attn"], "fan_in_fan_out": True}),
        ("bert", {"target_modules": ["dense"]}),  # which its pooler has, and so has the head that it lacks
    ],
)
def test_names_from_automodel(name, config, bases, tmp_path):
    body = transformers.AutoModel.from_pretrained(bases(name))
    publish(body, tmp_path / "theirs", task_type="FEATURE_EXTRACTION", **config)
    whole = stock(name, bases(name))
    setattr(whole, whole.base_model_prefix, body)
    check_every_way_on(name, bases(name), tmp_path, stock_logits(whole, IDS))


def test_experts_adapted_one_by_one_before_transformers_fused_them(bases, tmp_path):
    peft.LoraConfig(r=2, target_modules=["w1", "w2", "w3", "gate"]).save_pretrained(tmp_path / "theirs")
    torch.manual_seed(0)
    factors = {}
    for name, weight in load_file(bases("mixtral") / "model.safetensors").items():
        if "block_sparse_moe" in name:
            for factor, shape in (("A", (2, weight.shape[1])), ("B", (len(weight), 2))):
                factors[PREFIX + name.replace(".weight", f".lora_{factor}.weight")] = 0.1 * torch.randn(shape)
    save_file(factors, tmp_path / "theirs" / WEIGHTS)
    wanted = stock_logits(peft.PeftModel.from_pretrained(stock("mixtral", bases("mixtral")), tmp_path / "theirs"), IDS)
    assert not torch.allclose(wanted, logits(load(bases("mixtral"))), atol=0.01)
    check_every_way_on("mixtral", bases("mixtral"), tmp_path, wanted)


def write_fused(module, folder, swaps, version, parameters=EXPERTS):
    """Changes the module by PEFT's own formula, with its axes swapped or not, and saves that as an adapter."""
    config = peft.LoraConfig(r=2, lora_alpha=2, target_modules=[], target_parameters=parameters, peft_version=version)
    config.save_pretrained(folder)
    factors = {}
    torch.manual_seed(0)
    for key, weight in module.named_parameters():
        if key.endswith(tuple(parameters)):
            count, (inputs, outputs) = len(weight), (weight.mT if swaps else weight).shape[1:]
            a, b = 0.1 * torch.randn(count, 2, inputs), 0.1 * torch.randn(outputs, 2, count)
            weight.data += torch.einsum("ore,eri->eoi" if swaps else "ore,eri->eio", b, a)
            is_inner = key.endswith("gate_up_proj") and len(parameters) > 1
            owner = PREFIX + key.rpartition(".")[0] + ".base_layer" * is_inner
            factors |= {f"{owner}.lora_A.weight": a.flatten(0, 1), f"{owner}.lora_B.weight": b.flatten(1)}
    save_file(factors, folder / WEIGHTS)
    return stock_logits(module, IDS)


@pytest.mark.parametrize("swaps", [False, True])
@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_fused_experts_either_way_round_whatever_the_version_says(name, swaps, bases, tmp_path):
    """Of qwen3_moe's two matrices, one is square."""
    wanted = write_fused(stock(name, bases(name)), tmp_path / "theirs", swaps, "0.18.1")
    check_every_way_on(name, bases(name), tmp_path, wanted)


@pytest.mark.parametrize(("version", "warns"), [("0.18.1", True), ("0.19.1.dev0@a", True), ("0.19.1", False)])
def test_square_experts_from_an_older_peft_get_a_notice(version, warns, bases, tmp_path, caplog):
    wanted = write_fused(stock("qwen3_moe", bases("qwen3_moe")), tmp_path, True, version, EXPERTS[1:])
    close(logits(load(bases("qwen3_moe"), adapter=tmp_path)), wanted)
    assert ("the other way round" in caplog.text) == warns


@right_peft
def test_fused_experts_can_be_planned_and_trained(bases, tmp_path, caplog):
    data = write_rows(tmp_path / "d.jsonl", [{"prompt": "Hi", "completion": "Hello."}])
    options = {"targets": "all,experts", "steps": 2, "lr": 0.01, "checkpointing": True, "dtype": "fp32"}
    model = lora_kit.train(bases("qwen3_moe"), data, tmp_path / "theirs", **options).model
    assert model.adapter_tensors()["model.layers.1.mlp.experts.base_layer.lora_B.weight"].any()
    assert "experts alone" not in caplog.text
    check_every_way_on("qwen3_moe", bases("qwen3_moe"), tmp_path, logits(model))
    with pytest.raises(LoraKitError, match="cannot have dropout"):
        model.add_adapter("other", targets="experts", dropout=0.1)


@right_peft
def test_peft_does_not_take_a_dense_layers_name_for_the_experts(bases, tmp_path):
    model = load(bases("qwen3_moe"))
    model.add_adapter(targets="down_proj")
    assert list(model._adapters.layouts["default"].modules) == ["model.layers.0.mlp.down_proj"]
    randomize(model).save_adapter(tmp_path)
    theirs = peft.PeftModel.from_pretrained(stock("qwen3_moe", bases("qwen3_moe")), tmp_path)
    close(stock_logits(theirs, IDS), logits(model))


@pytest.fixture
def with_new_tokens(bases, tmp_path):
    """An adapter for which a chat's two tokens were added, with its tokenizer."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(bases("llama"))
    tokenizer.add_tokens([f"<spare{n}>" for n in range(320 - len(tokenizer))])
    tokenizer.add_tokens(["<turn>", "<over>"], special_tokens=True)
    tokenizer.chat_template = (
        "{% for m in messages %}<turn>{{ m.content }}<over>{% endfor %}{% if add_generation_prompt %}<turn>{% endif %}"
    )
    publish(stock("llama", bases("llama"), 322), tmp_path / "theirs", trainable_token_indices=[320, 321])
    tokenizer.save_pretrained(tmp_path / "theirs")
    return tmp_path / "theirs"


def test_new_tokens_through_training_saving_generating_and_merging(with_new_tokens, tmp_path):
    data = write_rows(tmp_path / "d.jsonl", [{"prompt": "Hi", "completion": "ok"}])
    options = {"steps": 40, "lr": 0.05, "batch_size": 1, "dtype": "fp32"}
    model = lora_kit.train(with_new_tokens, data, tmp_path / "run", **options).model
    prompt = [320, *model.tokenizer.encode("Hi"), 321, 320]
    (answer,) = model.generate_ids([prompt], max_new_tokens=8)
    assert model.vocabulary_size == 322 and answer[-1] == 321
    assert load(tmp_path / "run").generate_ids([prompt], max_new_tokens=8) == [answer]
    model.save_adapter(tmp_path / "saved")
    with_new_tokens.rename(tmp_path / "gone")
    close(logits(load(tmp_path / "saved")), logits(model))
    close(stock_logits(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "saved"), IDS), logits(model))
    assert lora_kit.merge(tmp_path / "saved", tmp_path / "merged", verify=True).logit_drift < 1e-4
    inputs = transformers.AutoTokenizer.from_pretrained(tmp_path / "merged").apply_chat_template(
        [{"role": "user", "content": "Hi"}], add_generation_prompt=True, return_tensors="pt"
    )
    assert stock("llama", tmp_path / "merged").generate(**inputs, max_new_tokens=8)[0].tolist() == prompt + answer


def test_a_loaded_model_takes_a_new_vocabulary_only_with_its_first_adapter(with_new_tokens, bases, tmp_path):
    model = load(bases("llama"))
    before, tokenizer = logits(model), model.tokenizer
    with editing(copy(with_new_tokens, tmp_path / "broken") / WEIGHTS) as tensors:
        tensors["stray"] = torch.ones(1)
    with pytest.raises(LoraKitError, match="no place in the model: stray"):
        model.load_adapter(tmp_path / "broken")
    model.add_adapter("first")
    with pytest.raises(LoraKitError, match="322 tokens, and the model has 320"):
        model.load_adapter(with_new_tokens)
    assert model.tokenizer is tokenizer and torch.equal(logits(model), before)
    model.remove_adapter("first")
    model.load_adapter(with_new_tokens)
    assert 321 in model.stop_ids and model.allowed_tokens[321]
    close(logits(model), logits(load(with_new_tokens)), 0)
    model.load_adapter(with_new_tokens, "second")


@pytest.mark.parametrize("family", ["dream", "llada", "llada2"])
def test_our_own_layers_grow_too(family, tmp_path):
    model = load(family)
    model.add_adapter()
    randomize(model).save_adapter(tmp_path / "theirs")
    (tmp_path / "theirs/lora_kit.json").unlink()
    with editing(tmp_path / "theirs" / WEIGHTS) as tensors:
        for name in parts_of(model).network.targets.token_tables:  # the new token is a twin of token 17
            table = model._adapters.base_tensor(name)
            tensors[PREFIX + name] = torch.cat([table, table[17:18]])
    grown = load(family, adapter=tmp_path / "theirs")
    close(logits(grown), logits(model)[:, [*range(320), 17]])
    close(grown.logits([[5, 320]])[0], grown.logits([[5, 17]])[0])
    lora_kit.merge(base(family), tmp_path / "merged", adapter=tmp_path / "theirs", dtype="fp32")
    close(logits(load(tmp_path / "merged")), logits(grown))


def test_new_tokens_without_saved_rows_are_announced(with_new_tokens, caplog):
    edit_json(with_new_tokens / "adapter_config.json", trainable_token_indices=None)
    with editing(with_new_tokens / WEIGHTS) as tensors:
        for key in [key for key in tensors if "token_adapter" in key]:
            del tensors[key]
    table = load(with_new_tokens).module.get_input_embeddings().weight
    close(table[321], table[:320].mean(0))
    assert "lacks rows for its new tokens" in caplog.text


def test_tied_copies_that_differ_are_refused(bases, tmp_path):
    publish(stock("llama", bases("llama")), tmp_path, True)
    with editing(tmp_path / WEIGHTS) as tensors:
        tensors[f"{PREFIX}lm_head.weight"] += 1
    with pytest.raises(LoraKitError, match=r"different copies.*ties together"):
        load(tmp_path)


def test_an_adapter_that_uses_nothing_new_records_nothing_new(tmp_path):
    """Or the fingerprints that indexes and runs have stored would change."""
    model = load()
    model.add_adapter()
    model.save_adapter(tmp_path)
    record = json.loads((tmp_path / "lora_kit.json").read_text())
    assert list(record) == ["version", "backbone", "usage", "decoding", "training", "base", "checksum", "adapter"]
    assert list(record["adapter"]) == ["modules", "whole_modules", "shared", "rslora", "dora"]
