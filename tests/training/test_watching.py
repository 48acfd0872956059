"""What a run says and measures as it goes, stopping early, and `compare`."""

import json
import re

import pytest
import tomli_w
import torch

import lora_kit
import lora_kit_retrieval
from lora_kit import LoraKitError
from lora_kit.builtin.reports.curves import smoothed
from lora_kit.objectives import Mean, Supervised
from support import base, cli, close, example, load, read_rows, toy_data, write_rows

QUICK = {"batch_size": 2, "rank": 2, "eval_every": 1}


@pytest.fixture
def data(tmp_path):
    return toy_data(tmp_path / "rows.jsonl", 6)


def test_a_run_says_what_it_does_in_order(data, tmp_path):
    told = cli("train", base("dream"), "--data", data, "--eval-split", 2, "--output", tmp_path / "run", "--steps", 2)
    order = [
        "Opening",
        "Holding out 2",
        "Loading the weights",
        "cross entropy is",
        "At the start: eval loss",
        "Step 1:",
    ]
    assert re.search(".*".join(order), told.err, re.S) and told.err.startswith("Opening")
    assert re.search(r"best adapter +\S+/best \(step \d\)", told.out)


class Scripted(Supervised):
    """Its held-out loss follows a script, by the step."""

    def __init__(self, *losses):
        super().__init__()
        self.losses, self.step = losses, 0

    def run(self, model, step):
        if step.training:
            self.step = step.number + 1
            return super().run(model, step)
        return {"loss": Mean(self.losses[self.step], 1)}


def test_patience_stops_a_run_also_across_a_resume(data, tmp_path):
    def train(**options):
        objective = Scripted(9, 5, 6, 4, 4, 7, 8, 3, 3)
        options |= QUICK | {"steps": 8, "eval_data": data, "objective": objective}
        run = lora_kit.train(base("dream"), data, tmp_path / "run", resume=True, **options)
        return len(run.metrics), run.best_step

    assert train(patience=2, callbacks=[lambda _, line: line["step"] == 4]) == (4, 3)
    assert train(patience=2) == (5, 3)
    assert train(patience=2) == (5, 3)
    assert train(patience=4) == (8, 7)


def test_answers_are_shown_and_kept_and_change_no_weight(data, tmp_path):
    options = ["--data", data, "--steps", 2, "--rank", 2, "--dropout", 0.2]
    shown = cli("train", base("dream"), *options, "--output", tmp_path / "a", "--show-answers", 2)
    cli("train", base("dream"), *options, "--output", tmp_path / "b")
    model, last = load(tmp_path / "a"), read_rows(tmp_path / "a/metrics.jsonl")[-1]["eval_answers"]
    assert [each["answer"] for each in last] == model.generate(["say 0", "say 1 now"])
    assert f"'say 0' -> {last[0]['answer']!r}, where the data has 'it is 0'" in shown.err
    close(model.adapter_tensors(), load(tmp_path / "b").adapter_tensors(), 0)


def test_exact_match_picks_the_best_adapter_and_the_loss_breaks_ties(tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "Which?", "completion": "abc"}] * 2)
    losses = [0.0, *range(20, 0, -1)]
    losses[1], losses[-2] = 0.1, 0.5
    options = {"steps": 20, "batch_size": 2, "lr": 0.01, "eval_every": 1, "eval_data": data, "best": "exact-match"}
    run = lora_kit.train(base("dream"), data, tmp_path / "run", objective=Scripted(*losses), **options)
    matches = [line["eval_exact_match"] for line in run.metrics]
    assert (matches[0], matches[-2:], run.best_step) == (0, [1, 1], 19)
    assert lora_kit.evaluate(tmp_path / "run/best", data)["exact_match"] == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"patience": 1}, "go by held-out data"),
        ({"best": "exact-match"}, "go by held-out data"),
        ({"best": "exact-match", "eval_data": [example(2, 2)]}, "need held-out rows"),
        ({"best": "exact-match", "eval_data": [{"text": "alone"}]}, "row 1"),
        ({"best": "exact-match", "eval_split": 1, "extract": "zebra"}, "nothing that --extract finds"),
    ],
)
def test_a_measure_that_cannot_be_taken_is_refused_before_loading(options, message, data, tmp_path):
    with pytest.raises(LoraKitError, match=message):
        lora_kit.train(base("dream"), data, tmp_path / "run", dry_run=True, **options)


def test_smoothing_removes_noise_and_does_not_lag():
    line = torch.arange(200.0)
    noisy = line + torch.tensor([5.0, -5.0]).repeat(100)
    close(torch.tensor(smoothed(noisy.tolist()))[10:-10], line[10:-10], 0.25)


def test_compare_shows_what_differs(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    slow = lora_kit.train(base("dream"), data, "$a_$", steps=2, eval_data=data, **QUICK)
    lora_kit.train(base("dream"), data, "b", steps=3, lr=0.01, **QUICK)
    found = json.loads(cli("compare", "$a_$", "b", "--json").out)
    assert found["settings"] == {"eval_data": [[str(data)], None], "steps": [2, 3], "lr": [0.0002, 0.01]}
    assert found["results"]["best_eval_loss"] == [min(line["eval_loss"] for line in slow.metrics), None]
    told = cli("compare", "$a_$", "b")  # which replaces its own plot
    assert re.search(r"eval_data +rows.jsonl +-\n", told.out) and "different held-out" in told.err
    assert (tmp_path / "comparison.png").read_bytes().startswith(b"\x89PNG")
    assert (
        "other than a plot that `compare` drew"
        in cli("compare", "$a_$", "b", "--plot", "b/loss.png", succeeds=False).err
    )
    assert "two or more" in cli("compare", "b", "b", succeeds=False).err
    assert "Cannot read the run in c" in cli("compare", "b", "c", succeeds=False).err


@pytest.mark.parametrize(
    ("shared", "other", "warns"),
    [
        ({"eval_split": 2}, {"data": "b.jsonl"}, True),
        ({"eval_data": "test.jsonl"}, {"max_length": 9}, True),
        ({"eval_data": "test.jsonl"}, {"data": "b.jsonl"}, False),
        ({}, {"end_tail": 1}, False),
    ],
)
def test_compare_warns_when_the_held_out_examples_can_differ(shared, other, warns, tmp_path, caplog):
    for name, own in (("a", {}), ("b", other)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.toml").write_text(tomli_w.dumps({"data": "a.jsonl"} | shared | own))
        write_rows(tmp_path / name / "metrics.jsonl", [{"step": 1, "tokens": 1, "seconds": 1}])
    lora_kit.compare([tmp_path / "a", tmp_path / "b"])
    assert (f"differ in {next(iter(other))}, so" in caplog.text) == warns


def test_options_for_answers_are_refused_by_name_where_there_are_none(tmp_path):
    pairs = [{"prompt": "a", "chosen": "b", "rejected": "c"}] * 2
    with pytest.raises(LoraKitError, match="Preference pairs and plain text have none"):
        lora_kit.dpo(base("dream"), pairs, tmp_path, eval_split=1, best="exact-match")
    for option in ({"show_answers": 1}, {"best": "exact-match"}):
        with pytest.raises(LoraKitError, match="a retriever writes no answers"):
            lora_kit_retrieval.train(base("dream"), [{"query": "a", "positive": "b"}], tmp_path, **option)
