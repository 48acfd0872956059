"""What `export` writes and what it refuses. None of this needs llama.cpp."""

import dataclasses
import json
import shlex
import subprocess
import sys
from unittest import mock

import gguf
import pytest
import torch
from safetensors.torch import load_file

import lora_kit
import lora_kit_dream
from lora_kit import LoraKitError, MergedWeights
from lora_kit.plugin import register
from lora_kit.sources.folder import FolderSource
from lora_kit_gguf import export
from support import REFERENCE, base, cli, contents, copy, edit_json, editing, load, plugin_of, randomize, slow


def read(path):
    reader = gguf.GGUFReader(path)
    return {name: field.contents() for name, field in reader.fields.items()}, {t.name: t for t in reader.tensors}


def values(tensor):
    return torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))


@pytest.mark.parametrize("family", ["llada", "llada_moe", *slow("dream", "llada2")])
def test_merged_weights_are_those_that_merge_writes(family, tmp_path):
    options = {"adapter": REFERENCE / family / "adapter"}
    merged, result = MergedWeights(base(family), **options), lora_kit.merge(base(family), tmp_path / "m", **options)
    written = {name: value for file in result.output.glob("*.safetensors") for name, value in load_file(file).items()}
    assert merged.weights.keys() == {name for name in written if not name.endswith("expert_bias")}
    for name, weight in merged.weights.items():
        assert torch.equal(merged.read(name), written[name]) and weight.shape == written[name].shape
    assert merged.report_kept() == pytest.approx(result.kept)


def test_the_file_holds_the_merged_model(tmp_path):
    adapter, path = REFERENCE / "dream/adapter", tmp_path / "new folder/toy.gguf"
    printed = cli("export", base("dream"), "--adapter", adapter, "--output", path, "--dtype", "fp32").out
    assert shlex.split(printed.splitlines()[-1])[:3] == ["llama-diffusion-cli", "-m", str(path)]
    keys, tensors = read(path)
    model = load(adapter=adapter, merge=True)
    ours = model.module.state_dict()
    theirs = gguf.get_tensor_name_map(gguf.MODEL_ARCH.DREAM, 2)
    assert len(tensors) == len(ours)
    for name, value in ours.items():
        assert torch.equal(values(tensors[theirs.get_name(name, (".weight", ".bias"))]), value)
    assert keys["diffusion.shift_logits"] and not keys["dream.attention.causal"]
    assert keys["tokenizer.ggml.mask_token_id"] == model.mask_id and keys["tokenizer.ggml.pre"] == "qwen2"
    assert {keys["tokenizer.ggml.eos_token_id"], keys["tokenizer.ggml.eot_token_id"]} == model.stop_ids
    assert len(keys["tokenizer.ggml.tokens"]) == model.vocabulary_size
    assert keys["tokenizer.ggml.token_type"][-1] == gguf.TokenType.UNUSED


@pytest.mark.parametrize(
    ("options", "kind", "odd"),
    [({}, "BF16", "BF16"), ({"dtype": torch.float16}, "F16", "F16"), ({"quantize": "Q8_0"}, "Q8_0", "BF16")],
)
def test_precisions(options, kind, odd, tmp_path, caplog):
    folder = lora_kit.init("llada-moe", tmp_path / "toy", model_config=config(tmp_path, expert_intermediate_size=24))
    exact = read(export(folder, tmp_path / "exact.gguf", dtype="fp32").output)[1]
    keys, tensors = read(export(folder, tmp_path / "toy.gguf", **options).output)
    assert keys["general.file_type"] == gguf.LlamaFileType[f"MOSTLY_{kind}"]
    for name, tensor in tensors.items():
        wanted = "F32" if "norm" in name or "gate_inp" in name else odd if "down_exps" in name else kind
        assert tensor.tensor_type.name == wanted
        share = {"F16": 1 / 2000, "Q8_0": 1 / 240}.get(wanted, 0)  # the toy is stored in bfloat16
        assert (values(tensor) - values(exact[name])).abs().max() <= share * values(exact[name]).abs().max()
    assert ("not whole blocks" in caplog.text) == (kind == "Q8_0")


def config(folder, **changes):
    (folder / "changes.json").write_text(json.dumps(changes))
    return folder / "changes.json"


@pytest.mark.parametrize(("targets", "is_tied"), [("all", True), ("all,head", False)])
def test_a_tied_head_is_written_only_if_the_adapter_unties_it(targets, is_tied, toys, tmp_path):
    model = load(toys("llama"), backbone="diffusion")
    model.add_adapter(targets=targets)
    randomize(model).save_adapter(tmp_path / "adapter")
    assert ("output.weight" not in read(export(tmp_path / "adapter", tmp_path / "toy.gguf").output)[1]) == is_tied


@pytest.mark.parametrize(
    ("decoding", "limit", "flags"),
    [
        ({}, 4096, "-ub 320 --diffusion-steps 320 --diffusion-block-length 32 --top-k 1"),
        ({}, 100, "-ub 96 --diffusion-steps 96"),
        ({"max_new_tokens": 3000}, 4096, "-ub 3072 -b 3072"),
        ({"temperature": 0.5}, 4096, "--temp 0.5 --top-k 0 --top-p 1"),
    ],
)
def test_the_command_follows_the_adapters_decoding(decoding, limit, flags, tmp_path):
    model = load(model_config=config(tmp_path, max_position_embeddings=limit))
    model.add_adapter()
    model.notes["default"].decoding = decoding
    model.save_adapter(tmp_path / "adapter")
    assert flags in " ".join(export(tmp_path / "adapter", tmp_path / "toy.gguf").command)


def refused(model, folder, match, **options):
    """Before any weight is downloaded, and with nothing left behind."""
    absent = mock.patch.multiple(FolderSource, is_downloaded=False, tensors=mock.Mock(side_effect=AssertionError))
    with absent, pytest.raises(LoraKitError) as error:
        export(model, folder / "out/toy.gguf", **options)
    assert match in str(error.value) and not (folder / "out").exists()


LLAMA3 = {"factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 64}


@pytest.mark.parametrize(
    ("toy", "backbone", "changes", "match"),
    [
        ("llama", "diffusion", {"rope_parameters": {"rope_type": "llama3", **LLAMA3}}, "rope scaling"),
        ("llama", "diffusion", {"attention_bias": True}, "o_proj.bias"),
        ("llama", "dream", {"mlp_bias": True}, "gate_proj.bias"),
        ("llama", "diffusion", {"head_dim": 32}, "head_dim"),
        ("llama", "block-diffusion", {}, "block-causal attention"),
        ("llama", None, {}, "convert_hf_to_gguf.py"),
        ("qwen3", "diffusion", {}, "query and key norms"),
        ("llada_moe", None, {"qk_layernorm": False}, "without query and key norms"),
        ("llada2", None, {}, "block-causal attention"),
        ("bert", None, {}, "none of the architectures"),
    ],
)
def test_what_llama_cpp_would_compute_differently_is_refused(toy, backbone, changes, match, toys, tmp_path):
    refused(toys(toy), tmp_path, match, backbone=backbone, model_config=config(tmp_path, **changes))


def test_a_backbone_must_say_that_it_fits(plugins, tmp_path):
    mine = dataclasses.replace(lora_kit_dream.DREAM, name="mine", model_types=(), gguf_architecture=None)
    register(plugin_of(mine, like=lora_kit_dream), "mine")
    refused(base("dream"), tmp_path, "none of the architectures", backbone="mine")


@pytest.mark.parametrize(
    ("edit", "match"),
    [
        (lambda t: t.update(normalizer={"type": "Lowercase"}), "normalizer Lowercase"),
        (lambda t: t["pre_tokenizer"].update(add_prefix_space=True), "add_prefix_space"),
        (lambda t: t["pre_tokenizer"].update(use_regex=False), "none of the pre-tokenizers"),
        (lambda t: t["model"].update(ignore_merges=True), "ignore_merges"),
        (lambda t: t["model"].update(dropout=0.1), "dropout"),
        (lambda t: t.update(pre_tokenizer=None) or t["model"].update(byte_fallback=True), "SentencePiece"),
        (lambda t: t["added_tokens"][3].update(rstrip=True), "rstrip on the token '<|start_header_id|>'"),
    ],
)
def test_what_llama_cpp_would_tokenise_differently_is_refused(edit, match, tmp_path):
    stored = json.loads((base("llada") / "tokenizer.json").read_text())
    edit(stored)
    folder = copy(base("llada"), tmp_path / "toy")
    (folder / "tokenizer.json").write_text(json.dumps(stored))
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder={})
    refused(folder, tmp_path, match)


@pytest.mark.parametrize(
    ("options", "match"),
    [
        ({"quantize": "Q4_K_M"}, "run llama-quantize"),
        ({"dtype": "q8_0"}, "--dtype"),
        ({"verify": True}, "Unknown option"),
    ],
)
def test_wrong_options(options, match, tmp_path):
    refused(base("dream"), tmp_path, match, **options)


def test_only_an_unchanged_export_is_replaced(tmp_path):
    path = export(base("dream"), tmp_path / "toy.gguf").output
    export(base("llada"), path)
    assert read(path)[0]["general.architecture"] == "llada"
    path.write_bytes(path.read_bytes() + b"mine")
    (tmp_path / "other.gguf").write_bytes(b"GGUF from elsewhere")
    (tmp_path / "folder.gguf").mkdir()
    before = contents(tmp_path)
    for name, match in (("toy", "was changed"), ("other", "something other"), ("folder", "Name a file")):
        assert match in cli("export", base("dream"), "--output", tmp_path / f"{name}.gguf", succeeds=False).err
    assert "ends in .gguf" in cli("export", base("dream"), "--output", tmp_path / "toy.bin", succeeds=False).err
    assert contents(tmp_path) == before


LAST = "model.layers.1.mlp.down_proj.weight"


@pytest.mark.parametrize(
    ("edit", "options", "match"),
    [
        (lambda t: t[LAST].fill_(1e6), {"dtype": "fp16"}, "not finite in F16. Export with --dtype fp32"),
        (lambda t: t[LAST][0].fill_(torch.nan), {"quantize": "q8_0"}, "not finite in Q8_0. Download"),
        (lambda t: t.pop(LAST), {}, "missing tensors"),
        (lambda t: t.update({"lm_head.bias": torch.ones(320)}), {}, "surplus tensors"),
        (lambda t: t.update({LAST: t[LAST].T.contiguous()}), {}, "misshapen tensors"),
    ],
)
def test_a_failure_leaves_the_earlier_file_and_no_other(edit, options, match, tmp_path):
    folder, path = copy(base("dream"), tmp_path / "toy"), export(base("dream"), tmp_path / "out/toy.gguf").output
    before = contents(path.parent)
    with editing(folder / "model.safetensors") as tensors:
        edit(tensors)
    with pytest.raises(LoraKitError, match=match):
        export(folder, path, **options)
    assert contents(path.parent) == before


def test_a_full_disk_is_noticed_first(tmp_path):
    with mock.patch("shutil.disk_usage", return_value=mock.Mock(free=9)), pytest.raises(LoraKitError, match="MiB free"):
        export(base("dream"), tmp_path / "toy.gguf")
    assert not contents(tmp_path)


def test_an_adapter_of_another_base_is_refused(tmp_path):
    model = load(folder := copy(base("dream"), tmp_path / "toy"))
    model.add_adapter()
    model.save_adapter(tmp_path / "adapter")
    with editing(folder / "model.safetensors") as tensors:
        tensors[LAST] += 1
    with pytest.raises(LoraKitError, match="different base"):
        export(tmp_path / "adapter", tmp_path / "toy.gguf")


PEAK = """
import re, sys, lora_kit_gguf
def size(key):
    return 1024 * int(re.search(key + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
small, large, folder = sys.argv[1:]
lora_kit_gguf.export(small, f"{folder}/small.gguf", quantize="q8_0")
open("/proc/self/clear_refs", "w").write("5")
before = size("VmRSS")
lora_kit_gguf.export(large, f"{folder}/large.gguf", quantize="q8_0")
print(size("VmHWM") - before)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_stays_near_one_tensor(tmp_path):
    sizes = config(tmp_path, vocab_size=65536, hidden_size=1024, intermediate_size=4096, num_hidden_layers=8)
    model = load(lora_kit.init("dream", tmp_path / "large", model_config=sizes), dtype="bf16")
    model.add_adapter()
    randomize(model).save_adapter(tmp_path / "adapter")
    arguments = base("dream"), tmp_path / "adapter", tmp_path
    growth = int(subprocess.run([sys.executable, "-c", PEAK, *arguments], capture_output=True, check=True).stdout)
    assert growth < 2 * model.module.get_input_embeddings().weight.nbytes
