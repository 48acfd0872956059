"""`plan`: a run's memory and hours on GPUs that are not at hand."""

import json
import re
import shutil
from collections import Counter

import pytest
import torch

import lora_kit
from lora_kit import LoraKitError
from lora_kit.builtin.planning import fitting
from lora_kit.builtin.planning.gpus import find_gpu
from lora_kit.commands import ModelSettings
from lora_kit.layers import loading
from support import base, cli, toy_data

GIB = 2**30
SEVEN_B = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "vocab_size": 152064}
SEVEN_B |= {"num_attention_heads": 28, "num_key_value_heads": 4}


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Dream-7B's config and some rows, with no weights."""
    folder = tmp_path_factory.mktemp("large")
    shutil.copytree(base("dream"), folder / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    config = folder / "model/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | SEVEN_B))
    return folder / "model", toy_data(folder / "rows.jsonl", 64)


def test_a_large_gpu_needs_no_change_and_the_figures_are_the_runs(large, tmp_path):
    flags = large[0], "--data", large[1], "--gpu", "H100", "--epochs", 2, "--output", tmp_path / "run"
    found = json.loads(cli("plan", *flags, "--json").out)
    assert found["settings"] == {"dtype": "bfloat16", "token_budget": 16384, "checkpointing": False}
    assert found["memory"]["weights"] == 2 * lora_kit.inspect(large[0])["model"]["parameters"] == 2 * 7_615_616_512
    previewed = [json.loads(line) for line in cli("preview", *flags[:3], "--json").out.splitlines()]
    assert (found["tokens"], found["steps"]) == (2 * sum(len(each["ids"]) for each in previewed), 8)
    low, high = found["hours"]  # by the rule of four operations for each weight and token
    assert low < 4 * 7.07e9 * found["tokens"] / (0.3 * 989e12) / 3600 < high
    assert "estimated hours" in (text := cli("plan", *flags).out) and "989 TFLOPS" in text
    assert not (tmp_path / "run").exists()


def test_its_weights_and_optimiser_are_a_dry_runs(tmp_path):
    given, options = (base("llada2"), toy_data(tmp_path / "d.jsonl")), {"token_budget": 64, "checkpointing": True}
    here = lora_kit.train(*given, tmp_path / "run", dry_run=True, dtype="bf16", **options).estimated_memory
    there = lora_kit.plan(*given, gpu="A100", **options).memory
    assert all(here[part] == there[part] for part in ("weights", "adapter and optimiser"))


def test_a_small_gpu_gets_four_bits_and_several_get_fsdp(large):
    one, four = (lora_kit.plan(*large, gpu="Tesla T4", gpus=count) for count in (1, 4))
    assert (one.needed, one.settings["quantize"], one.settings["dtype"], one.fewest_gpus) == (
        ["quantize"],
        "nf4",
        "float16",
        2,
    )
    assert (four.needed, four.settings["parallel"], four.hours[0] * 4) == (
        ["parallel"],
        "fsdp",
        pytest.approx(one.hours[0]),
    )
    assert all(sum(each.memory.values()) < 0.92 * each.gpu_memory for each in (one, four))


def test_it_fails_if_nothing_fits_and_the_count_that_it_names_does(large):
    said = cli("plan", large[0], "--data", large[1], "--gpu", "80GB", "--full", succeeds=False).err
    count = int(re.search(r"Nothing fits.* It fits on (\d+), with --gpus \1 --device-map auto", said)[1])
    assert lora_kit.plan(*large, gpu=80, gpus=count, full=True).memory["adapter and optimiser"] * count > 120 * GIB
    with pytest.raises(LoraKitError, match="Nothing fits"):
        lora_kit.plan(*large, gpu=80, gpus=count - 1, full=True)
    with pytest.raises(LoraKitError, match=r"Nor would 64 do.*leave out --parallel"):
        lora_kit.plan(*large, gpu="2GB", parallel="ddp")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpu": "T4", "dtype": "bf16"}, "no bfloat16"),
        ({"gpu": "H1000"}, "unknown. Did you mean"),
        ({"gpu": "H100", "gpus": 8, "parallel": "tp"}, "key-value heads"),
        ({"gpu": "H100", "gpus": 2, "parallel": "fsdp", "quantize": "nf4"}, "takes no --quantize"),
        ({"gpu": "H100", "gpus": 2, "parallel": "fsdp", "targets": "qv", "modules_to_save": "down_proj"}, "whole"),
        ({"gpu": "T4", "gpus": 4, "device_map": "cuda:0"}, "--device-map auto"),
        ({"gpu": "8GB", "gpus": 32, "full": True}, "Nothing fits"),  # the embedding is not divided
        ({"gpu": "4 x A100"}, "unknown"),
        ({}, "--gpu is required"),
    ],
)
def test_what_could_not_run_is_refused(options, message, large):
    with pytest.raises(LoraKitError, match=message):
        lora_kit.plan(*large, **options)


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        *[("a100", "A100-40GB"), ("NVIDIA A100-SXM4-80GB", "A100-80GB"), ("A100 80 GB", "A100-80GB"), ("A10", "A10")],
        *[("NVIDIA GeForce RTX 4090", "RTX-4090"), ("4090", "RTX-4090"), ("NVIDIA H100 PCIe", "H100-PCIe")],
        *[("24", "GPU of 24 GiB"), ("7.5 GiB", "GPU of 7.5 GiB"), ("A100 20GB", "GPU of 20 GiB"), ("T4 16GB", "T4")],
        *[("A100-80", "A100-80GB"), ("A100 MIG 1g.10gb", "GPU of 10 GiB")],
    ],
)
def test_gpus_by_their_usual_names(typed, name):
    assert find_gpu(typed).name == name


def test_a_dry_run_gives_one_estimate(tmp_path, monkeypatch):
    monkeypatch.setattr(fitting, "free_memory", lambda _: 1)
    printed = cli(
        "train", base("dream"), "--data", toy_data(tmp_path / "d.jsonl"), "--output", tmp_path / "run", "--dry-run"
    )
    total = re.search(r"estimated memory +(.*)", printed.out)[1]
    assert re.findall(r"about ([\d.]+ \wiB)", printed.err) == [total, total]


def test_who_gave_fsdp_is_not_advised_it(large, tmp_path):
    *_, fit = (each for each in lora_kit.train(*large, tmp_path, dry_run=True).monitors if hasattr(each, "workload"))
    sharded = fit.workload.replace(parallel="fsdp", processes=2)
    assert "--parallel fsdp" in fitting._advice(fit.workload, GIB)
    assert not re.search("fsdp|nf4", fitting._advice(sharded, GIB))


@pytest.mark.parametrize("count", [2, 7, 12])
def test_a_spread_model_has_the_weights_that_loading_puts_on_the_fullest_gpu(count, large, monkeypatch):
    monkeypatch.setattr(loading, "free_memory", lambda _: 1)
    module = lora_kit.LazyModel(large[0], ModelSettings(dtype="bf16")).meta.module
    place, held = loading.placement(module, [torch.device("cuda", n) for n in range(count)], None), Counter()
    for name, each in module.named_parameters():
        held[place(name)] += each.nbytes
    found = lora_kit.plan(*large, gpu="H100", gpus=count, device_map="auto")
    assert found.memory["weights"] == pytest.approx(max(held.values()), rel=1e-3)


def test_gpus_beyond_the_batch_save_no_time(large):
    two, many = (lora_kit.plan(*large, gpu="H100", gpus=count, batch_size=2).hours for count in (2, 64))
    assert two == many


def test_a_run_that_fsdp_would_refuse_is_not_advised_it(large, tmp_path):
    monitors = lora_kit.train(*large, tmp_path, dry_run=True, dora=True).monitors
    (fit,) = (each for each in monitors if isinstance(each, fitting.MemoryFit))
    assert "--device-map auto" in fitting._advice(fit.workload, GIB)
