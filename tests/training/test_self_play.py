"""`spin`, and the rounds that it is built on."""

import math

import pytest

import lora_kit
from lora_kit import LoraKitError
from support import (
    REFERENCE,
    base,
    cli,
    contents,
    copy,
    load,
    load_adapted,
    randomize,
    read_rows,
    slow,
    toy_data,
)

WEIGHTS = "adapter_model.safetensors"


@pytest.mark.parametrize("name", ["llama", *slow("llada2", "t5")])
def test_self_play_resumes_within_and_between_rounds(name, toys, tmp_path):
    model, data = load(toys(name)), toy_data(tmp_path / "d.jsonl", 6)
    model.add_adapter(rank=2)
    randomize(model).save_adapter(tmp_path / "start")
    options = {"steps": 3, "batch_size": 2, "lr": 1e-2, "max_new_tokens": 6, "eval_data": data}
    whole = lora_kit.spin(tmp_path / "start", data, tmp_path / "whole", rounds=3, **options)
    assert [line["round"] for line in whole.metrics if line["loss"] == pytest.approx(math.log(2), abs=1e-9)] == [
        1,
        2,
        3,
    ]
    pairs = read_rows(whole.output / "round-2/generations.jsonl")  # less those that the model answered with nothing
    assert pairs and all(row["chosen"] == f"it is {row['prompt'][0]['content'][4]}" != row["rejected"] for row in pairs)
    arguments = tmp_path / "start", data, tmp_path / "run"
    lora_kit.spin(*arguments, rounds=1, **options)
    lora_kit.spin(*arguments, rounds=3, resume=True, callbacks=[lambda _, line: line["step"] == 2], **options)
    with pytest.raises(LoraKitError, match=r"--temperature was 1\.0, now 2"):
        lora_kit.spin(*arguments, rounds=3, resume=True, temperature=2, **options)
    cli("spin", "--config", tmp_path / "run/config.toml", "--resume")
    for file in (WEIGHTS, f"round-2/{WEIGHTS}", "round-3/generations.jsonl"):
        assert (tmp_path / "run" / file).read_bytes() == (whole.output / file).read_bytes()


def test_self_play_needs_an_adapter_and_answers_that_differ(tmp_path, monkeypatch, caplog):
    data = toy_data(tmp_path / "d.jsonl", 3)
    with pytest.raises(LoraKitError, match="starts from an adapter"):
        lora_kit.spin(base("dream"), data, tmp_path / "run")

    def echo(prompts, *_):
        return ((each, lora_kit.Answer(each.reference, [], 1, "end")) for each in prompts)

    monkeypatch.setattr(lora_kit.Prompts, "answers", echo)
    with pytest.raises(LoraKitError, match="every answer is the same"):
        lora_kit.spin(load_adapted("dream"), data, tmp_path / "run")
    assert "Left out 3 of 3" in caplog.text


def test_self_play_changes_nothing_when_it_refuses_and_replaces_only_its_own(tmp_path):
    arguments = base("dream"), toy_data(tmp_path / "d.jsonl", 3), tmp_path / "run"
    options = {"adapter": REFERENCE / "dream/adapter", "steps": 1, "batch_size": 2, "max_new_tokens": 4}
    run = lora_kit.spin(*arguments, **options).output
    (run / "round-2-notes.txt").write_text("mine")
    randomize(load_adapted("dream")).save_adapter(tmp_path / "other")
    before = contents(run)
    newly_given = {"eval_data": arguments[1]}, {"encoding": "latin-1"}
    for change in ({"steps": 2}, {"lr": 0.5}, {"beta": 1}, {"adapter": tmp_path / "other"}, *newly_given):
        with pytest.raises(LoraKitError, match="Cannot resume"):
            lora_kit.spin(*arguments, resume=True, **options | change)
    with pytest.raises(LoraKitError, match="adapter lies in"):
        lora_kit.spin(run / "round-1", *arguments[1:], overwrite=True)
    assert contents(run) == before
    with pytest.raises(LoraKitError, match="base model lies in"):
        lora_kit.spin(copy(base("dream"), run / "round-1/base"), *arguments[1:], overwrite=True, **options)
    lora_kit.spin(*arguments, rounds=1, overwrite=True, **options)
    assert [path.name for path in run.glob("round-2*")] == ["round-2-notes.txt"]


def test_self_play_checks_memory_and_takes_decoding_options_with_a_prefix(tmp_path, monkeypatch):
    start = (
        "spin",
        base("dream"),
        "--adapter",
        REFERENCE / "dream/adapter",
        "--data",
        toy_data(tmp_path / "d.jsonl", 3),
    )
    options = "--rounds", 1, "--steps", 1, "--max-new-tokens", 6, "--generation-steps", 2, "--generation-seed", 7
    seen, answers = [], lora_kit.Prompts.answers
    monkeypatch.setattr(lora_kit.Prompts, "answers", lambda *given: seen.append(given[2]) or answers(*given))
    cli(*start, "--output", tmp_path / "run", *options)
    assert [(each.steps, each.seed, each.temperature) for each in seen] == [(2, 8, 1)]
    resumed = "spin", "--config", tmp_path / "run/config.toml", "--resume"
    cli(*resumed, "--generation-batch-size", 1)
    assert "--top-k was None, now 2" in cli(*resumed, "--top-k", 2, succeeds=False).err
    monkeypatch.setattr("lora_kit.builtin.planning.fitting.free_memory", lambda _: 1)
    assert "of memory" in cli(*start, "--output", tmp_path / "other", succeeds=False).err


def test_a_round_can_also_be_trained_by_calling_train_with_its_options(tmp_path):
    class Twice(lora_kit.Rounds):
        rounds = 2

        def train_round(self, model, current):
            with current.json_lines("rows.jsonl") as write:
                write({"prompt": "Which round?", "completion": str(current.number)})
            return lora_kit.train(model, current.folder / "rows.jsonl", current.folder, **current.options)

    arguments, options = (base("dream"), toy_data(tmp_path / "d.jsonl", 2), tmp_path / "run"), {"steps": 1, "lr": 0.01}
    run = lora_kit.train(*arguments, objective=Twice(), **options)
    assert [(line["round"], line["lr"]) for line in run.metrics] == [(1, 0.01), (2, 0.01)]
    assert lora_kit.train(*arguments, objective=Twice(), resume=True, **options).metrics == run.metrics
