"""GPUs that cannot be used, and several of unequal size."""

import logging
import shutil

import pytest
import torch

import lora_kit
from lora_kit import LoraKitError
from lora_kit.common import devices, logs
from lora_kit.layers.loading import placement
from support import base, load, toy_data

SMALL, LARGE = torch.device("cuda:0"), torch.device("cuda:1")


@pytest.fixture
def old_driver(monkeypatch):
    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 11040). Please update it.")

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(shutil, "which", lambda name: name)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", init)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(devices, "warn_once", logs.WarnOnce())


def test_the_cpu_is_named_with_the_cause_before_any_weight_is_read(old_driver, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "lora_kit")
    monkeypatch.setattr("lora_kit.sources.folder.FolderSource.tensors", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        lora_kit.load(base("dream"))
    assert "too old (found version 11040)" in caplog.text and "CUDA 13.0" in caplog.text
    assert "onto cpu" in caplog.records[-1].message


def test_a_build_without_cuda_is_named_unless_the_cpu_was_asked_for(old_driver, monkeypatch, caplog):
    monkeypatch.setattr(torch.version, "cuda", None)
    with pytest.raises(LoraKitError, match="built without CUDA"):
        devices.choose_device("cuda")
    devices.choose_device("cpu")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert devices.choose_device("auto").type == "cpu" and not caplog.text


def test_a_gpu_without_kernels_is_refused_before_the_download(monkeypatch):
    def ones(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available\nCUDA kernel errors might be reported later")

    monkeypatch.setattr(torch, "ones", ones)
    monkeypatch.setattr("lora_kit.sources.folder.FolderSource.tensors", lambda _: 1 / 0)
    with pytest.raises(LoraKitError, match=r"cannot run on cpu \(CUDA error: no kernel image is available\)"):
        load()


def with_free_memory(monkeypatch, small, large):
    for module in ("layers.loading", "builtin.planning.fitting", "training.spec"):
        monkeypatch.setattr(f"lora_kit.{module}.free_memory", {SMALL: small, LARGE: large}.get)


@pytest.mark.parametrize(("small", "blocks"), [(100, [SMALL, LARGE]), (25, [LARGE, LARGE])])
def test_devices_take_weights_by_their_free_memory(small, blocks, monkeypatch):
    with_free_memory(monkeypatch, small, 100)
    device_of = placement(load().module, (SMALL, LARGE), SMALL)
    assert [device_of(f"model.layers.{n}.mlp") for n in range(2)] == blocks
    assert (device_of("model.embed_tokens"), device_of("lm_head")) == (SMALL, LARGE)


def test_a_run_that_overfills_one_device_is_refused_though_the_sum_would_do(monkeypatch, tmp_path):
    with_free_memory(monkeypatch, 1 << 16, 1 << 40)
    monkeypatch.setattr("lora_kit.model.loading.choose_device_map", lambda _: {"": SMALL, "lm_head": LARGE})
    with pytest.raises(LoraKitError, match=r"of it on cuda:0, and 0.1 MiB is free on cuda:0"):
        lora_kit.train(
            base("dream"), toy_data(tmp_path / "rows.jsonl"), tmp_path / "run", device_map="auto", dtype="fp32"
        )


def test_hashing_shows_its_progress(monkeypatch, tmp_path, caplog):
    caplog.set_level(logging.INFO, "lora_kit")
    monkeypatch.setenv("LORA_KIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(logs, "_SECONDS_BETWEEN_LINES", 0)
    (model := load()).add_adapter()
    model.save_adapter(tmp_path / "adapter")
    assert "Hashing the weights, once 27/27" in caplog.text
