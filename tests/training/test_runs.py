"""What a run does and leaves behind."""

import json
import runpy
import shutil
import sys
import tomllib

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import lora_kit
from lora_kit import LoraKitError, extractor
from lora_kit.settings import TrainSettings
from lora_kit.training.schedule import Schedule
from support import REFERENCE, ROOT, base, cli, close, load, load_adapted, logits, read_rows, slow, toy_data, write_rows


@pytest.fixture
def data(tmp_path):
    return toy_data(tmp_path / "data.jsonl")


def weights(folder):
    return load_file(folder / "adapter_model.safetensors")


@pytest.mark.parametrize("family", ["dream", *slow("llada", "llada2")])
def test_a_trained_model_answers_with_no_extra_flags(family, tmp_path):
    rows = [{"prompt": "one", "completion": "[b]1"}, {"prompt": "another", "completion": "two 2"}]
    data, run = write_rows(tmp_path / "d.jsonl", rows), tmp_path / "run"
    assert (
        json.loads(cli("eval", base(family), "--data", data, "--json", "--max-new-tokens", 8).out)["exact_match"] == 0
    )
    cli(
        "train",
        base(family),
        "--data",
        data,
        "--output",
        run,
        "--steps",
        120,
        "--lr",
        1e-2,
        "--batch-size",
        8,
        "--dtype",
        "fp32",
    )
    assert cli("generate", run, "--prompt", "one").out == "[b]1\n"
    cli("generate", run, "--data", data, "--output", tmp_path / "answers.jsonl")
    assert [row["prediction"] for row in read_rows(tmp_path / "answers.jsonl")] == ["[b]1", "two 2"]
    write_rows(data, [rows[0], {**rows[1], "completion": "It is 2.0"}])
    assert lora_kit.evaluate(run, data, predictions=tmp_path / "p.jsonl")["exact_match"] == 0.5
    assert [row["correct"] for row in read_rows(tmp_path / "p.jsonl")] == [True, False]
    assert lora_kit.evaluate(run, data, extract="number")["exact_match"] == 1


@pytest.mark.parametrize(
    ("pattern", "text", "wanted"),
    [
        ("number", "So 3 + 4.\n#### 1,200", 1200),
        ("number", "It costs $-3.50.", -3.5),
        ("number", "10-7", None),
        ("number", "1,2,30", None),
        ("number", "no idea", None),
        (r"is (\w+)", "it is red, or is blue", "blue"),
        (r"[A-D]", "B", "B"),
        (r"\d*", "is 12, say", "12"),
        (r"\d*", "none", None),
        ("(.*)", "one\ntwo\n", "two"),
        (r"is( \w+)?", "it is red, it is", "red"),
    ],
)
def test_extraction(pattern, text, wanted):
    assert extractor(pattern)(text) == wanted


def test_the_runs_folder(data, tmp_path):
    run = tmp_path / "run"
    options = (
        "--epochs",
        2,
        "--batch-size",
        10,
        "--eval-every",
        2,
        "--save-every",
        1,
        "--keep-checkpoints",
        2,
        "--profile",
    )
    shown = cli("train", base("dream"), "--data", data, "--eval-data", data, "--output", run, *options)
    lines = read_rows(run / "metrics.jsonl")
    previewed = [json.loads(line) for line in cli("preview", base("dream"), "--data", data, "--json").out.splitlines()]
    assert [line["step"] for line in lines] == [1, 2, 3, 4, 5]
    assert sum(line["tokens"] for line in lines) == 2 * sum(len(row["ids"]) for row in previewed)
    assert [line["step"] for line in lines if "eval_loss" in line] == [2, 4, 5]
    phases = [lines[0][f"{phase}_seconds"] for phase in ("data", "forward", "backward", "optimizer")]
    assert min(phases) > 0 and sum(phases) <= lines[0]["seconds"] and "time in backward" in shown.out
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["step-00000004", "step-00000005"]
    assert (run / "loss.png").read_bytes()[:4] == b"\x89PNG" and "took 5 steps" in (run / "README.md").read_text()
    assert lora_kit.evaluate(run, data, draws=1, loss_only=True)["loss"] == pytest.approx(lines[-1]["eval_loss"])
    assert json.loads((run / "lora_kit.json").read_text())["training"]["batch_size"] == 10


def test_the_best_adapter_and_checkpoint_are_kept(data, tmp_path):
    def spoil(model, line):
        if line["step"] == 3:
            for parameter in model.adapter_parameters().values():
                parameter.data.normal_()

    options = {"steps": 6, "eval_every": 2, "save_every": 1, "keep_checkpoints": 1}
    run = lora_kit.train(base("dream"), data, tmp_path / "run", eval_data=data, callbacks=[spoil], **options)
    assert min(run.metrics[1::2], key=lambda line: line["eval_loss"])["step"] == 2
    assert sorted(path.name for path in (run.output / "checkpoints").iterdir()) == ["step-00000002", "step-00000006"]
    close(weights(run.output / "best"), weights(run.output / "checkpoints/step-00000002"), 0)


def test_configs_flags_win_and_the_resolved_config_repeats_the_run(data, tmp_path):
    config = tmp_path / "c.yaml"
    config.write_text(
        f"model: {base('dream')}\ndata: {data}\noutput: {tmp_path / 'first'}\nepochs: 9\nlr: 1e-3\nbatch-size: 4\n"
        "rank: 3\nselect:\n- {layers: [0], targets: qv}\n- {layers: 1, rank: 2, dropout: 0.1}\n"
    )
    cli("train", "--config", config, "--steps", 2, "--batch-size", 3)
    resolved = tomllib.loads((tmp_path / "first/config.toml").read_text())
    assert (resolved["steps"], resolved["batch_size"], resolved["lr"], resolved["backbone"]) == (2, 3, 1e-3, "dream")
    cli("train", "--config", tmp_path / "first/config.toml", "--output", tmp_path / "second")
    close(weights(tmp_path / "second"), weights(tmp_path / "first"), 0)
    assert "Resuming" in cli("train", "--config", tmp_path / "first/config.toml", "--resume").err
    config.write_text("batchsize: 3\n")
    assert "Did you mean 'batch_size'" in cli("train", "--config", config, succeeds=False).err
    assert "MODEL is required" in cli("train", succeeds=False).err


def test_schedule():
    schedule = Schedule(TrainSettings(epochs=2, batch_size=4, lr=1, warmup=2, schedule="linear"), (11,))
    assert [schedule.learning_rate(step) for step in range(1, 7)] == [0.5, 1, 1, 0.75, 0.5, 0.25]
    order = [index for place in range(0, 22, 4) for index in schedule.indices(place)]
    assert sorted(order[:11]) == sorted(order[11:]) == list(range(11)) and order[:11] != order[11:]


def test_steps_equal_pytorchs_adamw_with_clipping(data, tmp_path):
    class Pull(lora_kit.objectives.Objective):
        def run(self, model, step):
            step.backward(loss := model.logits([[1, 2, 3]])[0].square().mean())
            return {"loss": lora_kit.objectives.Mean().plus(loss, 1)}

    ours, plain = load(), load()
    ours.add_adapter()
    plain.add_adapter()
    options = {"steps": 3, "lr": 1e-3, "warmup": 0, "schedule": "constant", "clip": 0.01, "weight_decay": 0.1}
    lora_kit.train(ours, data, tmp_path / "run", objective=Pull(), **options)
    optimizer = torch.optim.AdamW(
        parameters := list(plain.adapter_parameters().values()), lr=1e-3, weight_decay=0.1, eps=1e-6
    )
    for _ in range(3):
        optimizer.zero_grad()
        plain.logits([[1, 2, 3]])[0].square().mean().backward()
        assert torch.nn.utils.clip_grad_norm_(parameters, 0.01) > 0.01
        optimizer.step()
    close(ours.adapter_parameters(), plain.adapter_parameters(), 1e-6)


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "fp16"},
        {"dtype": "bf16", "adapter_dtype": "bf16"},
        {"dora": True, "dtype": "bf16", "modules_to_save": "head,norm"},
    ],
)
def test_sixteen_bit_training_learns(options, native_bfloat16, data, tmp_path):
    lines = lora_kit.train(base("dream"), data, tmp_path / "run", eval_data=data, steps=8, lr=5e-3, **options).metrics
    assert lines[-1]["eval_loss"] < lines[0]["start_eval_loss"] - 1


def test_training_continues_from_any_adapter(data, tmp_path):
    start = REFERENCE / "llada/adapter"
    lora_kit.train(base("llada"), data, tmp_path / "run", adapter=start, steps=1, lr=1e-5)
    close(weights(tmp_path / "run"), weights(start), 2e-5)
    assert not any(torch.equal(each, weights(start)[key]) for key, each in weights(tmp_path / "run").items())
    with pytest.raises(LoraKitError, match="--rank does not apply"):
        lora_kit.train(base("llada"), data, tmp_path / "other", adapter=start, rank=8)
    with pytest.raises(LoraKitError, match="adapter lies in"):
        lora_kit.train(tmp_path / "run", data, tmp_path / "run", overwrite=True)


def test_trackers(data, tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    run = lora_kit.train(base("dream"), data, tmp_path / "run", steps=2, report_to="tensorboard,wandb")
    logged = EventAccumulator(str(run.output / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in logged] == pytest.approx([line["loss"] for line in run.metrics])
    assert any(run.output.glob("wandb/offline-run-*/*.wandb"))
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(LoraKitError, match="pip install wandb"):
        lora_kit.train(base("dream"), data, tmp_path / "other", report_to="wandb")


def test_the_custom_objective_example(data, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["example", str(base("llada")), str(data), str(tmp_path / "run")])
    found = runpy.run_path(str(ROOT / "examples/custom_objective.py"), run_name="__main__")
    assert found["run"].metrics[-1]["loss"] < found["run"].metrics[0]["loss"] - 2
    close(logits(load(tmp_path / "run", dtype="auto")), logits(found["model"]), 0)


@pytest.mark.parametrize("name", ["gsm8k-test-200.jsonl", "alpaca_en_demo.json", "glaive_toolcall_en_demo.json"])
def test_public_files_train_as_they_are(name, public_data, tmp_path):
    run = lora_kit.train(base("llada2"), public_data(name), tmp_path / "run", steps=1, batch_size=4)
    assert run.examples >= 200 and run.metrics[0]["loss"] > 0


def test_a_run_outlives_stray_files_a_cleared_cache_and_numpy_metrics(data, tmp_path, monkeypatch):
    monkeypatch.setenv("LORA_KIT_CACHE", str(tmp_path / "cache"))

    def meddle(_, line):
        line["mine"] = np.float32(2)
        if line["step"] == 2:
            (tmp_path / "run/best/notes.txt").write_text("mine")
            shutil.rmtree(tmp_path / "cache")

    run = lora_kit.train(
        base("dream"), data, tmp_path / "run", eval_data=data, steps=4, eval_every=1, callbacks=[meddle]
    )
    assert [line["mine"] for line in run.metrics] == [2] * 4 and (run.output / "best/notes.txt").exists()
    (run.output / "README.md").write_text("edited")
    cli("train", "--config", run.output / "config.toml", "--resume", "--alpha", 32)
    assert (run.output / "README.md").read_text() == "edited"
    assert (
        "--lr was"
        in cli("train", "--config", run.output / "config.toml", "--resume", "--dry-run", "--lr", 1, succeeds=False).err
    )
    cli("train", "--config", run.output / "config.toml", "--adapter", run.output, "--output", tmp_path / "next")


def test_a_live_model_can_be_tried_stopped_and_resumed(data, tmp_path):
    model, options = load(), {"rank": 2, "steps": 4}
    lora_kit.train(model, data, tmp_path / "run", dry_run=True, **options)
    assert model.active_adapter is None
    lora_kit.train(model, data, tmp_path / "run", callbacks=[lambda *_: True], **options)
    lora_kit.train(model, data, tmp_path / "run", resume=True, **options)
    close(logits(model), logits(lora_kit.train(load(), data, tmp_path / "whole", **options).model), 0)


def test_an_adapter_that_could_not_be_saved_is_not_trained(data, tmp_path):
    with pytest.raises(LoraKitError, match="only in memory"):
        lora_kit.train(
            load_adapted("dream", merge=True), data, tmp_path / "run", callbacks=[lambda *_: pytest.fail("trained")]
        )
