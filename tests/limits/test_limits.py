"""Absurd input gets a quick, clear refusal, in bounded time and memory."""

import gzip
import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

import lora_kit
import lora_kit_retrieval as retrieval
from lora_kit.network.padding import group_by_budget
from support import base, cli, copy, edit_json, toy_data, write_rows

pytestmark = pytest.mark.xdist_group("limits")
BOMB = "a0: &a0 {k: v}\n" + "".join(f"a{n}: &a{n} {{<<: [{f'*a{n - 1}, ' * 9}]}}\n" for n in range(1, 12))
CONFIGS = {
    "bomb.yaml": (BOMB, "aliases expanded"),
    "cycle.yaml": ("select: &a [*a]", "aliases expanded"),
    "deep.yaml": ("select: " + "[" * 50_000, "nested too deeply"),
    "deep.toml": ("select = " + "[" * 50_000, "nested too deeply"),
    "dotted.toml": ("a." * 200_000 + "a = 1", "nested too deeply"),
    "long.yaml": ("# remark\n" * 200_000, "over the limit"),
    "truth.yaml": ("lr: true", "--lr cannot be True"),
    "octal.yaml": ("layers: 010", "010 in base 8"),
    "sexagesimal.yaml": ("layers: 2:10", "2:10 in base 8 or 60"),
    "twice.yaml": ("lr: 1\nlr: 2", "'lr' twice"),
    "nested twice.yaml": ("select:\n- {rank: 1, rank: 2}", "'rank' twice"),
    "spellings.toml": ("batch-size = 1\nbatch_size = 2", "twice"),
}
SIZES = [
    ("dream", "num_hidden_layers", 10**9, "over the limit"),
    ("dream", "num_hidden_layers", 1e9, "over the limit"),
    ("dream", "vocab_size", 10**12, "over the limit"),
    ("dream", "hidden_size", 1 << 23, "than the free disk or memory"),
    ("dream", "rms_norm_eps", True, "needs rms_norm_eps"),
    ("dream", "layer_types", ["sliding_attention"], "layer_types"),
    ("causal-lm", "num_hidden_layers", 10**9, "over the limit"),
    ("llada1", "n_layers", 10**9, "over the limit"),
    ("llada2", "num_experts", 10**9, "over the limit"),
    ("llada2", "num_experts_per_tok", 9, "num_experts_per_tok=9"),
    ("llada2", "topk_group", 3, "topk_group=3"),
    ("llada2", "expert_capacity", 4, "needs block_size"),
]
OTHERS = {
    "masks": "--passage-masks cannot be",
    "temperature": "--temperature cannot be",
    "penalty": "--end-penalty cannot be",
    "canvas": "--max-new-tokens is over",
    "epochs": "--epochs cannot be",
    "adapters": "--adapter is given 2 times",
    "huge output": "something other than earlier answers",
    "full disk in init": "Cannot write",
    "full disk in faiss": "Cannot write",
    **{f"blank {ending}": "of blank lines" for ending in ("jsonl", "csv", "txt", "tsv corpus")},
    **{f"bad name of {what}": "not valid UTF-8" for what in ("data", "output", "model", "corpus")},
}
WANTED = {name: wanted for name, (_, wanted) in CONFIGS.items()} | {str(case[:3]): case[3] for case in SIZES} | OTHERS


@pytest.fixture(scope="module")
def said(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    data, model, out, bad = toy_data(folder / "d.jsonl", 3), base("dream"), folder / "out", os.fsdecode(b"\xff")
    corpus = write_rows(folder / "corpus.jsonl", [{"id": str(n), "text": f"text {n}"} for n in range(20)])
    train, generate = ["train", model, "--data", data, "--output", out], ["generate", model, "--prompt", "a"]
    cases = {}
    for name, (text, _) in CONFIGS.items():
        (folder / name).write_text(text)
        cases[name] = [*train, "--config", folder / name]
    for number, (backbone, key, value, _) in enumerate(SIZES):
        config = write_rows(folder / f"config-{number}.json", [{key: value}])
        cases[str((backbone, key, value))] = ["init", backbone, "--output", out, "--model-config", config]
    for ending in ("jsonl", "csv", "txt", "tsv"):
        (folder / f"blank.{ending}.gz").write_bytes(gzip.compress(b"\n" * 10**7) * 1000)
        cases[f"blank {ending}"] = ["preview", model, "--data", folder / f"blank.{ending}.gz"]
    with (folder / "huge").open("wb") as file:
        file.truncate(1 << 40)
    index = retrieval.encode(model, corpus, folder / "index").folder
    encode = ["retrieval", "encode", model, "--output", out, "--data"]
    cases |= {
        "blank tsv corpus": [*encode, cases.pop("blank tsv")[-1]],
        "masks": [*encode, corpus, "--passage-masks", 100_000],
        "temperature": [*generate, "--temperature", 1e39],
        "penalty": [*generate, "--end-penalty", -1e39],
        "canvas": ["generate", lora_kit.init("dream", folder / "toy"), "--prompt", "a", "--max-new-tokens", 10**12],
        "epochs": [*train, "--epochs", 1e308],
        "adapters": [*generate, "--adapter", "a", "--adapter=b"],
        "huge output": ["generate", model, "--data", data, "--output", folder / "huge"],
        "full disk in init": ["init", "dream", "--output", out],
        "full disk in faiss": ["retrieval", "search", index, "--query", "text", "--faiss"],
        "bad name of data": ["train", model, "--data", toy_data(folder / f"{bad}.jsonl", 3), "--output", out],
        "bad name of output": [*train[:-1], folder / bad],
        "bad name of model": ["generate", copy(model, folder / f"model{bad}"), "--prompt", "a"],
        "bad name of corpus": [*encode, write_rows(folder / f"c{bad}.jsonl", [{"id": "a", "text": "b"}])],
    }
    listed = {name: [list(map(str, words)), 2000 * name.startswith("full disk")] for name, words in cases.items()}
    (folder / "cases.json").write_text(json.dumps(listed))
    command = [sys.executable, Path(__file__).with_name("capped.py"), folder / "cases.json"]
    done = subprocess.run(command, capture_output=True, text=True)
    (folder / "huge").unlink()
    return {name: (status, text) for name, status, text in map(json.loads, done.stdout.splitlines())}


@pytest.mark.parametrize("name", WANTED)
def test_it_is_refused(name, said):
    assert name in said, "This case, or one before it, ran into the cap."
    assert said[name][0] == 1 and WANTED[name] in said[name][1]


def test_a_repeated_flag_and_an_unread_config_key_are_announced(tmp_path):
    edit_json(copy(base("dream"), tmp_path / "m") / "config.json", embedding_multiplier=12, unsloth_version="1")
    told = cli("generate", tmp_path / "m", "--prompt", "a", "--max-new-tokens", 9, "--max-new-tokens", 1).err
    assert "--max-new-tokens is given 2 times" in told and told.count("has embedding_multiplier, which") == 1
    assert not any("does not read" in cli("inspect", base(family)).err for family in ("dream", "llada", "llada2"))


def test_grouping_is_first_fit_and_reads_each_length_a_few_times():
    class Counted(list):
        reads = 0

        def __getitem__(self, index):
            self.reads += 1
            return super().__getitem__(index)

    rng, wanted = random.Random(0), []
    lengths = Counted(rng.randrange(120) for _ in range(600))
    passes = group_by_budget(lengths, 100, is_packed=True)
    assert lengths.reads < 6 * len(lengths)
    for index in sorted(range(600), key=lambda index: -lengths[index]):
        room = next((each for each in wanted if sum(lengths[n] for n in each) + lengths[index] <= 100), None)
        wanted.append([index]) if room is None else room.append(index)
    assert passes == wanted


@pytest.mark.slow
def test_quantising_never_asks_the_hub_for_a_kernel(tmp_path):
    """On some processors bitsandbytes does so as it is imported. This stand-in does on all."""
    (tmp_path / "kernels.py").write_text("def get_kernel(): print('fetched')")
    (tmp_path / "bitsandbytes.py").write_text(
        "import contextlib\nfunctional = 1\nwith contextlib.suppress(Exception):\n"
        "    from kernels import get_kernel\n    get_kernel()"
    )
    code = (
        "from lora_kit.layers import NF4Weight; import sys; sys.path.insert(0, sys.argv[1])\n"
        "assert NF4Weight.require() == 1; import kernels"
    )
    done = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
