"""Runs that are killed, damaged, changed or starved."""

import math
import os
import pty
import random
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

import lora_kit
from lora_kit import LoraKitError
from lora_kit.objectives import Supervised
from lora_kit.settings import flag
from lora_kit.training.loop import Loop
from lora_kit.training.run_folder import RunFolder
from support import REFERENCE, base, close, contents, edit_json, read_rows, slow, toy_data

OPTIONS = {"steps": 8, "batch_size": 5, "lr": 1e-2, "dropout": 0.1, "save_every": 2, "eval_every": 3, "rank": 2}


@pytest.fixture
def train(tmp_path):
    data = toy_data(tmp_path / "data.jsonl", 12)

    def run(name="run", stop_at=None, model="dream", **options):
        callbacks = [lambda _, line: line["step"] == stop_at]
        return lora_kit.train(
            base(model), data, tmp_path / name, eval_data=data, callbacks=callbacks, **OPTIONS | options
        )

    run.arguments = ["train", str(base("dream")), "--data", str(data), "--eval-data", str(data)]
    return run


def assert_same_run(folder, wanted):
    for name in ("adapter_model.safetensors", "best/adapter_model.safetensors"):
        assert (folder / name).read_bytes() == (wanted / name).read_bytes()
    timeless = [[{**line, "seconds": 0} for line in read_rows(run / "metrics.jsonl")] for run in (folder, wanted)]
    assert timeless[0] == timeless[1]
    assert not list(folder.rglob(".partial*"))


def start(train, folder, options, signal_number, when, stderr=subprocess.PIPE):
    """A real process that sends itself a signal at a set point of its run, so that no test races it."""
    flags = [str(part) for name, value in (OPTIONS | options).items() for part in (flag(name), value)]
    arguments = [*train.arguments, "--output", str(folder), "--resume", *flags]
    script = Path(__file__).with_name("signalled.py")
    command = [sys.executable, script, str(int(signal_number)), *map(str, when), *arguments]
    return subprocess.Popen(command, stderr=stderr, text=True)


@pytest.mark.parametrize("random_kills", [0, *slow(2)])
def test_kills(random_kills, train, tmp_path):
    options, rng, folder = {"steps": 24, "save_every": 1}, random.Random(0), tmp_path / "run"
    at_random = [(folder, rng.randrange(100, 300)) for _ in range(random_kills)]
    for when in (("metrics.jsonl", 6), ("checkpoints/.partial", 9), *at_random):
        process = start(train, folder, options, signal.SIGKILL, when)
        said = process.communicate()[1]
        assert process.returncode == -signal.SIGKILL, said
    assert_same_run(train(resume=True, **options).output, train("whole", **options).output)


@pytest.mark.parametrize("number", [signal.SIGINT, *slow(signal.SIGTERM, signal.SIGHUP)])
def test_signals_save_and_a_second_run_is_kept_out(number, train, tmp_path):
    options = {"steps": 12, "save_every": 1000}
    process = start(train, tmp_path / "run", options, signal.SIGSTOP, ("metrics.jsonl", 8))
    assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1]), process.stderr.read()
    try:
        with pytest.raises(LoraKitError, match="Another run is using"):
            train(resume=True, **options)
    finally:
        process.send_signal(number)
        process.send_signal(signal.SIGCONT)
    said = process.communicate()[1]
    assert process.returncode == 128 + number and "--resume" in said and "Traceback" not in said
    assert said.index(f"{number.name}: the run will be saved") < said.index("Stopped and saved") and "Error" not in said
    assert RunFolder(tmp_path / "run").checkpoints.latest().step == len(read_rows(tmp_path / "run/metrics.jsonl"))
    assert_same_run(train(resume=True, **options).output, train("whole", **options).output)


@pytest.mark.parametrize("moment", ["_step", "_save"], ids=["in the last step", "after the last check"])
@pytest.mark.parametrize("function", [lora_kit.train, lora_kit.spin])
def test_a_signal_at_the_end_of_a_run_is_not_lost(function, moment, tmp_path, monkeypatch):
    data, usual = toy_data(tmp_path / "data.jsonl", 2), getattr(Loop, moment)
    options = {"steps": 2, "batch_size": 1} | ({"max_new_tokens": 2} if function is lora_kit.spin else {})

    def signalled(loop):
        result = usual(loop)
        if loop.state.step == 2:
            signal.raise_signal(signal.SIGTERM)
        return result

    with monkeypatch.context() as patch, pytest.raises(LoraKitError, match="saved after step 2") as stopped:
        patch.setattr(Loop, moment, signalled)
        function(base("dream"), data, tmp_path / "run", adapter=REFERENCE / "dream/adapter", **options)
    folder = tmp_path / "run" / ("round-1" if function is lora_kit.spin else "")
    assert stopped.value.exit_code == 128 + signal.SIGTERM and not (tmp_path / "run/round-2").exists()
    assert "took 2 steps" in (folder / "README.md").read_text() and (folder / "loss.png").exists()
    resumed, whole = (
        function(base("dream"), data, tmp_path / name, adapter=REFERENCE / "dream/adapter", resume=True, **options)
        for name in ("run", "whole")
    )
    close(*(load_file(run.output / "adapter_model.safetensors") for run in (resumed, whole)), 0)


@pytest.mark.parametrize(
    "options",
    [
        *slow({"model": "llada2", "targets": "all,experts"}),
        {"adapter_dtype": "bf16", "save_dtype": "fp16", "tie": "A"},
        {"dtype": "fp16"},
    ],
)
def test_resuming_is_exact(options, native_bfloat16, train):
    train(stop_at=5, **options)
    assert_same_run(train(resume=True, **options).output, train("whole", **options).output)


@pytest.mark.parametrize("file", ["optimizer.safetensors", "adapter_model.safetensors", "state.json"])
def test_a_damaged_checkpoint_is_passed_over(file, train, caplog):
    path = train(stop_at=5).output / "checkpoints/step-00000005" / file
    edit_json(path, place=3) if file == "state.json" else path.write_bytes(path.read_bytes()[:-1] + b"?")
    assert_same_run(train(resume=True).output, train("whole").output)
    assert "step-00000005 is damaged" in caplog.text and "Resuming after step 4" in caplog.text


def test_refusals_change_no_file(train, tmp_path):
    folder = train(stop_at=4).output
    before = contents(folder)
    changes = {"lr": 1, "batch_size": 2, "seed": 1, "rank": 3, "steps": 9, "weighting": "none", "dtype": "fp16"}
    for name, value in (changes | {"min_noise": 0.5}).items():
        with pytest.raises(LoraKitError, match=f"Cannot resume.*{flag(name)}"):
            train(resume=True, **{name: value})
    with pytest.raises(LoraKitError, match="already holds a run"):
        train()
    with pytest.raises(LoraKitError, match="the base model is different"):
        train(resume=True, model="llada")
    toy_data(tmp_path / "data.jsonl", 13)
    with pytest.raises(LoraKitError, match=r"the data \(--data\) is different"):
        train(resume=True)
    assert contents(folder) == before
    for state in folder.glob("checkpoints/*/state.json"):
        state.unlink()
    with pytest.raises(LoraKitError, match="Every checkpoint"):
        train(resume=True)
    (folder / "notes.txt").write_text("mine")
    assert len(train(overwrite=True, steps=1).metrics) == 1 and (folder / "notes.txt").exists()


def test_the_cures_for_running_out_of_memory_may_change(train):
    train(stop_at=4, dropout=0, lr=1e-4)
    resumed = train(resume=True, dropout=0, lr=1e-4, token_budget=40, checkpointing=True, save_every=1, profile=True)
    whole = train("whole", dropout=0, lr=1e-4)
    close(*(load_file(run.output / "adapter_model.safetensors") for run in (resumed, whole)), 1e-6)


def test_a_finished_run_can_be_extended(train, caplog):
    first = train(steps=3).metrics
    assert train(steps=3, resume=True).metrics == first
    longer = train(steps=6, resume=True).metrics
    assert longer[:3] == first and len(longer) == 6 and "new schedule: 6 steps" in caplog.text


def failing_at(monkeypatch, steps):
    run = Supervised.run

    def spoiled(self, model, step):
        metrics = run(self, model, step)
        if step.training and step.first_place // 5 + 1 in steps:
            next(iter(model.adapter_parameters().values())).grad[0, 0] = math.inf
        return metrics

    monkeypatch.setattr(Supervised, "run", spoiled)


def test_a_bad_step_is_skipped_and_several_stop_the_run(train, monkeypatch, tmp_path):
    good = train("good", steps=20, stop_at=2).output
    failing_at(monkeypatch, [3])
    assert [line["step"] for line in train("once").metrics if line.get("skipped")] == [3]
    failing_at(monkeypatch, range(3, 99))
    with pytest.raises(LoraKitError, match="5 steps in a row"):
        train(steps=20)
    assert (tmp_path / "run/adapter_model.safetensors").read_bytes() == (
        good / "adapter_model.safetensors"
    ).read_bytes()


def test_a_full_disk_loses_no_checkpoint(train, monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", True)  # Python would keep a file that the limit has cut short
    folder = train(stop_at=4).output
    before, limits = contents(folder / "checkpoints"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, limits[1]))  # room for an adapter, but not for its optimiser
    try:
        with pytest.raises(LoraKitError, match=r"Cannot write.*step-00000006"):
            train(resume=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(folder / "checkpoints") == before
    assert_same_run(train(resume=True).output, train("whole").output)


@pytest.mark.slow
def test_a_closed_terminal_saves_a_checkpoint(train, tmp_path):
    terminal, side = pty.openpty()
    process = start(train, tmp_path / "run", {"save_every": 1000}, signal.SIGSTOP, ("metrics.jsonl", 8), stderr=side)
    os.close(side)
    assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])
    os.close(terminal)
    process.send_signal(signal.SIGHUP)
    process.send_signal(signal.SIGCONT)
    assert process.wait()
    folder = RunFolder(tmp_path / "run")
    assert 0 < folder.checkpoints.latest().step == len(list(folder.metrics())) < OPTIONS["steps"]


def test_foreign_lines_in_the_metrics_are_kept_and_ignored(train):
    metrics, foreign = (
        train(stop_at=4).output / "metrics.jsonl",
        ['{"note": "mine"}', "[1]", "# remark", '{"step": "a"}'],
    )
    metrics.write_text(metrics.read_text() + "\n".join(foreign) + '\n{"step": 5, "lo')
    for option in ("resume", "overwrite"):
        assert [line["step"] for line in train(**{option: True}).metrics] == list(range(1, 9))
        assert metrics.read_text().splitlines()[:-8] == foreign


def test_a_damaged_checkpoint_that_is_in_the_way_is_set_aside(train):
    path = train(stop_at=4).output / "checkpoints/step-00000004/optimizer.safetensors"
    path.write_bytes(b"damaged")
    assert_same_run(train(resume=True).output, train("whole").output)
    assert path.with_name("optimizer.safetensors.kept-1").read_bytes() == b"damaged"
