"""A run fits itself into the free memory."""

import tomllib

import pytest
import torch

import lora_kit
from lora_kit import LoraKitError
from lora_kit.builtin.planning import fitting
from lora_kit.builtin.planning.memory import Workload
from lora_kit.builtin.preference.spin import spin
from lora_kit.parts import parts_of
from support import REFERENCE, base, close, toy_data

LARGE = {"batch_size": 4096, "dtype": "fp32"}


@pytest.fixture
def data(tmp_path):
    return toy_data(tmp_path / "d.jsonl")


def estimate(data, family="dream", **options):
    parts = lora_kit.train(base(family), data, data.parent / "dry", dry_run=True, **LARGE | options).estimated_memory
    return sum(parts.values()) - parts["program"]


def taken(caplog):
    return [line for line in caplog.messages if line.startswith("Taking")][-1].split(",")[0]


def test_small_passes_come_before_checkpointing_and_the_users_choice_stands(data, monkeypatch, caplog):
    caplog.set_level("INFO", "lora_kit")
    needs = {n: estimate(data, token_budget=n, checkpointing=False) for n in (512, 1024)}
    for free, options, wanted in (
        (1e12, {}, "2048 and --no-checkpointing"),
        (needs[1024] * 1.2, {}, "1024 and --no-checkpointing"),
        (needs[512] * 1.1, {}, "512 and --checkpointing"),
        (needs[1024] * 1.1, {"token_budget": 1024}, "1024 and --checkpointing"),
        (needs[512] * 1.1, {"checkpointing": False}, "512 and --no-checkpointing"),
    ):
        monkeypatch.setattr(fitting, "free_memory", lambda _, free=free: int(free))
        assert estimate(data, **options) <= free and taken(caplog) == f"Taking --token-budget {wanted}"


def test_passes_get_no_smaller_than_saves_memory(data, monkeypatch, caplog):
    caplog.set_level("INFO", "lora_kit")
    monkeypatch.setattr(fitting, "Workload", lambda **given: Workload(**given | {"longest": 1024}))
    monkeypatch.setattr(fitting, "free_memory", lambda _: 1)
    estimate(data)
    assert taken(caplog) == "Taking --token-budget 1024 and --checkpointing"


def test_resumed_self_play_keeps_what_its_last_round_took(tmp_path, caplog):
    caplog.set_level("INFO", "lora_kit")
    given = base("dream"), toy_data(tmp_path / "d.jsonl", 2), tmp_path / "run"
    options = {"adapter": REFERENCE / "dream/adapter", "steps": 1, "max_new_tokens": 2, "rounds": 1}
    spin(*given, token_budget=64, checkpointing=True, **options)
    spin(*given, resume=True, dry_run=True, **options)
    assert taken(caplog) == "Taking --token-budget 64 and --checkpointing"


def test_a_large_gpu_gets_larger_passes(data, monkeypatch, caplog):
    caplog.set_level("INFO", "lora_kit")
    monkeypatch.setattr(fitting, "Workload", lambda **given: Workload(**given | {"device": torch.device("cuda")}))
    monkeypatch.setattr(fitting, "free_memory", lambda _: 80 << 30)
    estimate(data)
    assert taken(caplog) == "Taking --token-budget 16384 and --no-checkpointing"


def test_a_run_that_cannot_fit_stops_before_loading(data, tmp_path, monkeypatch):
    options = {"token_budget": 10**6, "checkpointing": False, **LARGE}
    parts = lora_kit.train(base("dream"), data, tmp_path / "run", dry_run=True, **options).estimated_memory
    assert parts["weights"] == 4 * lora_kit.inspect(base("dream"))["model"]["parameters"]
    for free, advice in ((0.98 * estimate(data, **options), ""), (parts["activations"] / 10, r" --token-budget \d+")):
        monkeypatch.setattr(fitting, "free_memory", lambda _, free=free: int(free))
        with pytest.raises(LoraKitError, match=f"With --checkpointing{advice} it would need"):
            lora_kit.train(base("dream"), data, tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()
    monkeypatch.setattr(fitting, "free_memory", lambda _: 1)
    assert lora_kit.train(base("dream"), data, tmp_path / "run", steps=1, skip_memory_check=True).metrics


def test_dora_is_counted(data):
    assert estimate(data, dora=True) > 1.5 * estimate(data)


def test_a_step_that_runs_out_of_memory_is_done_again_and_the_cure_is_kept(data, tmp_path, monkeypatch, caplog):
    options, states, passes = {"steps": 3, "batch_size": 8, "lr": 1e-2}, lora_kit.Model.states, []
    wanted = lora_kit.train(base("dream"), data, tmp_path / "roomy", **options).model.adapter_tensors()

    def cramped(model, segments, cache=None):
        passes.append(len(segments))
        if len(passes) > 1 and (
            len(segments) > 1 or not parts_of(model).network._is_checkpointed
        ):  # the first leaves gradients behind
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return states(model, segments, cache)

    monkeypatch.setattr(lora_kit.Model, "states", cramped)
    run = tmp_path / "run"
    lora_kit.train(base("dream"), data, run, token_budget=100, callbacks=[lambda *_: True], **options)
    assert tomllib.loads((run / "config.toml").read_text())["token_budget"] == 100
    assert "ran out of memory" in caplog.text and "--checkpointing" in caplog.text
    caplog.clear()
    close(lora_kit.train(base("dream"), data, run, resume=True, **options).model.adapter_tensors(), wanted)
    assert "ran out of memory" not in caplog.text

    def always(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(lora_kit.Model, "states", always)
    with pytest.raises(torch.OutOfMemoryError):
        lora_kit.train(base("dream"), data, tmp_path / "never", **options)
