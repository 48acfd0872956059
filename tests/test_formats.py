"""What users stored with each format version still opens. The samples are never rewritten."""

import shutil

import pytest
from safetensors.torch import load_file

from support import ROOT, base, cli, close, copy, load, logits

pytestmark = pytest.mark.parametrize("sample", sorted((ROOT / "tests/formats").iterdir()), ids=lambda path: path.name)


def test_the_adapter_loads_and_the_run_resumes_from_its_config(sample, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)  # the samples' paths start there
    run, wanted = copy(sample / "run", tmp_path / "run"), load_file(sample / "logits.safetensors")
    close(logits(load(run))[:4], wanted["saved"])
    assert "Resuming after step 2" in cli("train", "--config", run / "config.toml", "--output", run, "--resume").err
    close(logits(load(run))[:4], wanted["finished"])


def test_a_merged_models_record(sample, tmp_path):
    shutil.copy(sample / "merged/lora_kit.json", copy(base("dream"), tmp_path / "model"))
    assert load(tmp_path / "model").decoding().max_new_tokens < 20


def test_self_play_takes_another_round(sample, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    run = copy(sample / "self-play", tmp_path / "run")
    done = cli("spin", "--config", run / "config.toml", "--output", run, "--resume", "--rounds", 2)
    assert "Resuming after step 1" in done.err and (run / "round-2/adapter_model.safetensors").exists()


def test_an_index_is_searched(sample, monkeypatch):
    monkeypatch.chdir(ROOT)
    assert "b  stone table" in cli("retrieval", "search", sample / "index", "--query", "table", "--mode", "maxsim").out
