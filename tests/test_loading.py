import json
import shutil

import pytest
import torch
import transformers

import lora_kit
from lora_kit import LoraKitError
from lora_kit.layers.loading import placement
from lora_kit.model.loading import resolve
from lora_kit.parts import parts_of
from lora_kit.settings import ModelSettings
from model_variants import write_variant
from support import (
    FAMILIES,
    IDS,
    base,
    cli,
    close,
    copy,
    edit_json,
    editing,
    load,
    load_adapted,
    logits,
    perturb,
    randomize,
    shared,
    toy_data,
)

REAL = {
    "Dream-v0-Instruct-7B": ("dream", 7_615_616_512, 339),
    "LLaDA-8B-Instruct": ("llada", 8_015_581_184, 291),
    "LLaDA-8B-Base": ("llada", 8_015_581_184, 291),
    "LLaDA-1.5": ("llada", 8_015_581_184, 291),
    "LLaDA2.0-mini": ("llada2", 16_255_638_528, 14_813),
}


REAL_SIZES = {
    "dream": {
        **{"vocab_size": 152_064, "hidden_size": 3584, "intermediate_size": 18_944, "num_hidden_layers": 28},
        **{"num_attention_heads": 28, "num_key_value_heads": 4},
    },
    "llada": {
        **{"vocab_size": 126_464, "embedding_size": 126_464, "d_model": 4096, "mlp_hidden_size": 12_288},
        **{"n_layers": 32, "n_heads": 32, "n_kv_heads": 32},
    },
    "llada2": {
        **{"vocab_size": 157_184, "hidden_size": 2048, "intermediate_size": 5120, "num_hidden_layers": 20},
        **{"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 128, "rotary_dim": 64},
        **{"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512, "n_group": 8, "topk_group": 4},
    },
}


@pytest.mark.parametrize(("family", "parameters", "tensors"), sorted(set(REAL.values())))
def test_real_sizes_give_the_real_counts(family, parameters, tensors, tmp_path):
    """The toy checkpoints have the real ones' config keys and tensor names, so only the sizes are needed."""
    edit_json(copy(base(family), tmp_path / "model") / "config.json", **REAL_SIZES[family])
    module = resolve(tmp_path / "model", ModelSettings()).meta_model().module
    assert len(module.state_dict()) == tensors
    assert sum(parameter.numel() for parameter in module.parameters()) == parameters


@pytest.mark.parametrize("name", REAL)
def test_real_configs_give_the_real_tensors(name, tmp_path):
    family, parameters, tensors = REAL[name]
    folder = copy(base(family), tmp_path / "model")
    shutil.copyfile(shared(f"hub/{name}/config.json"), folder / "config.json")
    module = resolve(folder, ModelSettings()).meta_model().module
    index = json.loads(shared(f"hub/{name}/model.safetensors.index.json").read_text())["weight_map"]
    assert module.state_dict().keys() == index.keys() and len(index) == tensors
    assert sum(parameter.numel() for parameter in module.parameters()) == parameters


def test_state_dict_round_trips_under_the_checkpoints_names():
    model, other = load("llada2"), load("llada2")
    state = model.module.state_dict()
    close(state, {name: model.source.read(name).float() for name in model.source.tensors()}, 0)
    for parameter in other.module.parameters():
        parameter.zero_()
    other.module.load_state_dict(state)
    close(logits(other), logits(model), 0)


def test_wrong_tensors_are_named(tmp_path):
    folder = copy(base("dream"), tmp_path / "model")
    with editing(folder / "model.safetensors") as tensors:
        tensors["model.extra"] = tensors.pop("model.norm.weight")
        tensors["lm_head.weight"] = tensors["lm_head.weight"][:7]
    wanted = (
        r"missing tensors: model.norm.weight; surplus tensors: model.extra; misshapen tensors: lm_head.weight is \[7"
    )
    with pytest.raises(LoraKitError, match=wanted):
        load(folder)


def test_a_misnumbered_expert_is_named(tmp_path):
    folder = copy(base("llada2"), tmp_path / "model")
    index = folder / "model.safetensors.index.json"
    old, new = (f"model.layers.1.mlp.experts.{expert}.up_proj.weight" for expert in (3, 16))
    with editing(folder / json.loads(index.read_text())["weight_map"][old]) as tensors:
        tensors[new] = tensors.pop(old)
    index.write_text(index.read_text().replace(old, new))
    with pytest.raises(LoraKitError, match=f"missing tensors: {old}; surplus tensors: {new}"):
        load(folder)


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("model-00002-of-00002.safetensors", None, "lacks model-00002"),
        ("model-00001-of-00002.safetensors", b"cut short", "Cannot read"),
        ("tokenizer.json", None, "no tokenizer"),
        ("tokenizer.json", b"{}", "Cannot load the tokenizer"),
        ("config.json", None, "no config.json"),
        ("config.json", b"{", "Cannot read"),
    ],
)
def test_damaged_folders(file, damage, message, tmp_path):
    path = copy(base("llada2"), tmp_path / "model") / file
    path.write_bytes(damage) if damage else path.unlink()
    with pytest.raises(LoraKitError, match=message):
        load(path.parent)


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("dream", "rope_scaling", {"type": "yarn", "factor": 4}),
        ("dream", "use_sliding_window", True),
        ("dream", "hidden_act", "gelu"),
        ("dream", "hidden_size", "wide"),
        ("dream", "num_key_value_heads", 3),
        ("llada", "alibi", True),
        ("llada", "block_type", "sequential"),
        ("llada", "scale_logits", True),
        ("llada2", "rope_scaling", {"rope_type": "linear", "factor": 2}),
        ("llada2", "score_function", "softmax"),
        ("llada2", "norm_head", True),
    ],
)
def test_unbuilt_configs_are_refused_by_name(family, key, value, tmp_path):
    edit_json(copy(base(family), tmp_path / "model") / "config.json", **{key: value})
    with pytest.raises(LoraKitError, match=key):
        load(tmp_path / "model")


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("BF16", torch.bfloat16),
        ("bfloat16", torch.bfloat16),
        ("Half", torch.half),
        ("fp16", torch.half),
        ("float16", torch.half),
        ("FP32", torch.float32),
        (torch.float32, torch.float32),
    ],
)
def test_dtype_names(name, dtype):
    assert logits(load(dtype=name)).dtype == dtype


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "int8"}, "bfloat16"),
        ({"device": "cuda:99"}, "not available"),
        ({"device": "toaster"}, "not a device"),
        ({"attention": "flash2"}, "needs a CUDA device"),
        ({"mask_token": "<nope>"}, "no token '<nope>'"),
        ({"mask_token": "<|im_end|>"}, "ends answers"),
        ({"revision": "main"}, "local folder"),
        ({"block_size": 8}, "block-causal"),
        ({"revison": "main"}, "Did you mean 'revision'"),
        ({"merge": True}, "no adapter"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(LoraKitError, match=message):
        load(**options)


@pytest.mark.parametrize("sequences", [[[]], [[320]], [[-1]], [1, 2], [[1.5]]])
def test_bad_sequences(sequences):
    with pytest.raises(LoraKitError, match="ids"):
        load().logits(sequences)


def test_the_end_token_stands_in_for_a_missing_pad_token(tmp_path):
    edit_json(copy(base("llada"), tmp_path / "model") / "tokenizer_config.json", pad_token=None)
    assert load(tmp_path / "model").tokenizer.pad_token == "<|endoftext|>"


LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 1e4,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("qwen2", {}),
        ("llama", {"tie_word_embeddings": True, "head_dim": 32}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "rope_parameters": LLAMA3}),
    ],
)
def test_llama_and_qwen_run_as_dream(kind, options, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(kind, vocab_size=320, num_hidden_layers=2, **sizes, **options)
    theirs = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    perturb(theirs.parameters())
    theirs.save_pretrained(tmp_path)
    load("llada").tokenizer.save_pretrained(tmp_path)
    with pytest.raises(LoraKitError, match="--mask-token"):
        load(tmp_path, backbone="dream")
    ours = load(tmp_path, backbone="dream", mask_token="<|mdm_mask|>")
    everything = torch.zeros(1, 1, len(IDS[1]), len(IDS[1]))
    close(ours.logits(IDS)[1], theirs(torch.tensor(IDS[1:]), attention_mask=everything).logits[0])


@pytest.mark.parametrize("family", FAMILIES)
def test_device_maps(family, monkeypatch):
    monkeypatch.setattr("lora_kit.layers.loading.free_memory", lambda _: 1 << 30)
    model = load(family)
    close(logits(load(family, device_map="cpu,cpu")), logits(model), 0)
    first, second = torch.device("cuda:0"), torch.device("cuda:1")
    blocks = list(parts_of(model).network.targets.blocks)

    def places(device_map):
        return list(
            map(
                placement(model.module, device_map, first),
                [
                    parts_of(model).network.targets.embedding,
                    blocks[0],
                    blocks[-1],
                    parts_of(model).network.targets.head,
                ],
            )
        )

    assert places((first, second)) == [first, first, second, second]
    assert places({"": first, blocks[-1]: second}) == [first, first, second, first]
    with pytest.raises(LoraKitError, match="no place for"):
        places({blocks[0]: first})


@pytest.mark.parametrize("command", ["inspect", "merge", "preview"])
def test_commands_that_do_not_run_the_model_take_no_options_for_that(command):
    assert "--parallel: This option is unknown" in cli(command, base("dream"), "--parallel", "fsdp", succeeds=False).err


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    toy_data(tmp_path / "rows.jsonl", 2)
    load_adapted("dream").save_adapter("~/start")
    lora_kit.train("~/start", "~/rows.jsonl", "~/run", steps=1)
    assert str(tmp_path / "rows.jsonl") in (tmp_path / "run/config.toml").read_text()
    assert (
        "is the data"
        in cli("generate", "~/run", "--data", "rows.jsonl", "--output", "~/rows.jsonl", succeeds=False).err
    )
    (tmp_path / "texts.tsv").write_text("a\tlift\n")
    cli("retrieval", "encode", "~/run", "--data", "~/texts.tsv", "--output", "~/index")
    cli("retrieval", "search", "~/index", "--queries", "~/texts.tsv", "--output", "~/hits.txt")
    (tmp_path / "qrels").write_text("a 0 a 1\n")
    assert "1.0000" in cli("retrieval", "eval", "~/hits.txt", "--qrels", "~/qrels").out
    assert not (tmp_path / "~").exists()


@pytest.mark.parametrize("name", [*FAMILIES, "tied", "untied by the merge"])
def test_a_merged_module_saves_itself_as_a_checkpoint(name, toys, tmp_path):
    options = {} if name in FAMILIES else {"backbone": "dream", "mask_token": "<|mask|>"}
    model = load(toys(name if name in FAMILIES else "llama"), **options)
    model.add_adapter(targets="all,head" if name.startswith("untied") else "all")
    randomize(model).merge_adapter()
    model.module.save_pretrained(tmp_path)
    close(logits(load(tmp_path, tokenizer=model.source.name, **options)), logits(model), 0)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int64, torch.bool])
@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("dream", "model.layers.0.mlp.up_proj.weight"),
        ("llada2", "model.layers.1.mlp.experts.3.up_proj.weight"),
        ("gpt2", "transformer.h.0.attn.c_attn.bias"),
        ("mixtral", "model.layers.0.block_sparse_moe.experts.1.w2.weight"),
    ],
)
def test_integer_weights_are_refused_by_name(name, tensor, dtype, toys, tmp_path):
    folder = copy(toys(name) if name != "mixtral" else write_variant(name, tmp_path / "moe"), tmp_path / "model")
    model = load(folder)
    model.add_adapter()
    model.save_adapter(tmp_path / "adapter")
    with editing(model.source.tensors()[tensor].file) as tensors:
        tensors[tensor] = tensors[tensor].to(dtype)
    for attempt in (
        lambda: load(folder),
        lambda: load(folder, quantize="nf4"),
        lambda: lora_kit.merge(tmp_path / "adapter", tmp_path / "merged", allow_different_base=True),
    ):
        with pytest.raises(LoraKitError, match=f"stores {tensor} as integers"):
            attempt()


def test_integer_constants_are_no_weights(toys, tmp_path):
    with editing(copy(toys("gpt2"), tmp_path / "model") / "model.safetensors") as tensors:
        tensors["transformer.h.0.attn.bias"] = torch.ones(1, 1, 8, 8, dtype=torch.uint8)
    close(logits(load(tmp_path / "model")), logits(load(toys("gpt2"))), 0)


@pytest.mark.parametrize("listed", [None, [], {}, "a", 3, ["a"], {"a": None}, {"a": ["b"]}, {"a": 1, "b": "c"}])
def test_a_malformed_weight_map(listed, tmp_path):
    edit_json(copy(base("llada2"), tmp_path / "model") / "model.safetensors.index.json", weight_map=listed)
    with pytest.raises(LoraKitError, match=r"weight_map in .*index\.json"):
        load(tmp_path / "model")


@pytest.mark.parametrize("file", ["", "..", "a\0b", "x" * 300, "../model/config.json"], ids=range(5))
def test_a_weight_map_that_names_no_file_of_the_folder(file, tmp_path):
    edit_json(copy(base("llada2"), tmp_path / "model") / "model.safetensors.index.json", weight_map={"a": file})
    with pytest.raises(LoraKitError, match="lacks"):
        load(tmp_path / "model")
