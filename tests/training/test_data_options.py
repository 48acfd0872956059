"""Rows from Python, --eval-split, --mix and --overlong split."""

import collections
import itertools
import json
from pathlib import Path

import datasets
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lora_kit
import lora_kit_retrieval
import lora_kit_rl
from lora_kit import LoraKitError
from lora_kit.commands import DataSettings, OutputFolder, ReadSettings, TrainSettings
from lora_kit.objectives import Supervised
from lora_kit.training.schedule import Schedule
from support import REFERENCE, base, cli, edit_json, example, load, read_rows, toy_data, untimed, write_rows

ROWS = [{"prompt": f"say {n}", "completion": f"it is {n}"} for n in range(10)]
QUICK = {"steps": 2, "batch_size": 4}


class Spy(Supervised):
    def __init__(self):
        super().__init__()
        self.seen = {True: [], False: []}

    def run(self, model, step):
        self.seen[step.training] += [model.tokenizer.decode(each.ids) for each in step.examples]
        return super().run(model, step)


def seen(data, output, **options):
    """The examples that were trained on, and those held out."""
    lora_kit.train(base("dream"), data, output, objective=(spy := Spy()), rank=2, overwrite=True, **options)
    return spy.seen[True], set(spy.seen[False])


def saved(folder):
    datasets.Dataset.from_list(ROWS).save_to_disk(folder / "saved", num_shards=2)
    return folder / "saved"


@pytest.mark.parametrize(
    "make",
    [
        lambda _: ROWS,
        lambda _: datasets.Dataset.from_list(ROWS).with_format("numpy"),
        saved,
        lambda folder: [datasets.Dataset.from_list(ROWS[:3]), write_rows(folder / "b.jsonl", ROWS[3:6]), ROWS[6:]],
    ],
    ids=["dicts", "Dataset", "saved", "several"],
)
def test_rows_from_python_are_read_as_a_file_is(make, tmp_path):
    file, data = write_rows(tmp_path / "rows.jsonl", ROWS), make(tmp_path)
    assert seen(data, tmp_path / "a", eval_data=data, **QUICK) == seen(file, tmp_path / "b", eval_data=file, **QUICK)
    model = load()
    found, wanted = (untimed(lora_kit.evaluate(model, rows, max_new_tokens=2)) for rows in (data, file))
    assert found == wanted


def test_every_training_function_takes_rows(tmp_path):
    pairs = [{"prompt": "1 + 1?", "chosen": "2", "rejected": "3"}]
    queries = datasets.Dataset.from_list([{"query": f"q{n}", "positive": f"p{n}"} for n in range(3)])
    one, short = {"steps": 1, "batch_size": 2}, {"max_new_tokens": 2, "eval_split": 2}
    given_columns = []

    def reward(completions, checker, **_):
        given_columns.extend(checker)
        return [0.0] * len(completions)

    runs = [
        lora_kit.dpo(base("dream"), pairs, tmp_path / "dpo", eval_data=pairs, **one),
        lora_kit_retrieval.train(base("dream"), queries, tmp_path / "retriever", eval_data=queries, **one),
        lora_kit.spin(tmp_path / "dpo", ROWS, tmp_path / "spin", rounds=1, **one, **short),
        lora_kit_rl.distill(base("dream"), ROWS, tmp_path / "distill", **one, **short),
        lora_kit_rl.grpo(
            base("dream"), [row | {"checker": len} for row in ROWS], tmp_path / "grpo", reward=reward, **one, **short
        ),
    ]
    assert [run.examples for run in runs] == [1, 3, 8, 8, 8] and set(given_columns) == {len}
    assert all("eval_loss" in run.metrics[-1] or "eval_reward" in run.metrics[-1] for run in runs)


def test_a_run_on_rows_resumes_only_on_the_same_rows(tmp_path):
    lora_kit.train(base("dream"), ROWS, tmp_path, **QUICK)
    assert len(lora_kit.train(base("dream"), list(ROWS), tmp_path, **QUICK | {"steps": 3}, resume=True).metrics) == 3
    with pytest.raises(LoraKitError, match=r"the data \(--data\) is different"):
        lora_kit.train(base("dream"), ROWS[::-1], tmp_path, **QUICK | {"steps": 4}, resume=True)
    assert "from Python" in cli("train", "--config", tmp_path / "config.toml", succeeds=False).err


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (
            datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)),
            r"splits train. Give one, as in data\['train'\]",
        ),
        (datasets.Dataset.from_list(ROWS).to_iterable_dataset(), "read more than once"),
        (datasets.Dataset.from_list(ROWS).to_pandas(), "to_dict"),
        ([*ROWS, {"prompt": "alone"}], "<data>, row 11"),
        ([*ROWS, 7], "row 11: a row must be an object"),
        ([], "no examples"),
    ],
)
def test_other_data_gets_the_next_step(data, message, tmp_path):
    with pytest.raises(LoraKitError, match=message):
        lora_kit.train(base("dream"), data, tmp_path / "run")


def test_a_saved_dict_of_splits_names_them(tmp_path):
    splits = datasets.DatasetDict(dict.fromkeys(("test", "train"), datasets.Dataset.from_list(ROWS)))
    splits.save_to_disk(tmp_path)
    assert f"such as {tmp_path / 'train'}" in cli("preview", base("dream"), "--data", tmp_path, succeeds=False).err


def chats(count):
    roles = itertools.cycle(["user", "assistant"])
    return [{"messages": [{"role": next(roles), "content": f"#{n}#{turn}"} for turn in range(4)]} for n in range(count)]


def trees(count):
    replies = [{"role": "assistant", "text": f"reply {n}", "replies": []} for n in range(2)]
    return [{"prompt": {"role": "prompter", "text": f"#{n}#", "replies": replies}} for n in range(count)]


@pytest.mark.parametrize(("make", "size"), [(chats, 0.3), (trees, 3)])
def test_a_split_keeps_each_conversation_on_one_side(make, size, tmp_path):
    def sides(**options):
        both = seen(write_rows(tmp_path / "rows.jsonl", make(10)), tmp_path / "run", eval_split=size, **options)
        return [collections.Counter(text.split("#")[1] for text in side) for side in both]

    trained, held_out = sides()
    assert (len(trained), len(held_out)) == (7, 3) and not trained & held_out
    assert {*trained.values(), *held_out.values()} == {2}
    assert sides(seed=1)[1] == held_out != sides(split_seed=1)[1]


def test_eval_and_the_config_find_the_same_held_out_rows(tmp_path):
    data, options = toy_data(tmp_path / "rows.jsonl"), {"eval_split": 5, "split_seed": 3}
    run = lora_kit.train(base("dream"), data, tmp_path / "run", **options, **QUICK)
    found = lora_kit.evaluate(run.model, data, draws=1, loss_only=True, **options)
    assert found == {"examples": 5, "loss": pytest.approx(run.metrics[-1]["eval_loss"]), "loss_kind": "bound"}
    cli("train", "--config", tmp_path / "run/config.toml", "--output", tmp_path / "again")
    assert read_rows(tmp_path / "again/metrics.jsonl")[-1]["eval_loss"] == run.metrics[-1]["eval_loss"]


def test_another_split_than_the_runs_is_named(tmp_path, caplog):
    data = toy_data(tmp_path / "rows.jsonl")
    run = lora_kit.train(base("dream"), data, tmp_path / "run", eval_split=5, split_seed=3, **QUICK).output
    for seed in (3, 0):
        lora_kit.evaluate(run, data, draws=1, loss_only=True, eval_split=5, split_seed=seed)
        assert ("of 5 rows are not held out" in caplog.text) == (seed == 0)
    with pytest.raises(LoraKitError, match="--split-seed was 3, now 0") as refusal:
        lora_kit.train(base("dream"), data, run, eval_split=5, resume=True, **QUICK)
    assert "--legacy-reading" not in str(refusal.value)
    with pytest.raises(LoraKitError, match="Give --eval-split too"):
        lora_kit.evaluate(run, data, split_seed=3)
    rounds = {"rounds": 1, "max_new_tokens": 2, "eval_split": 2, "split_seed": 3}
    assert "eval_loss" in lora_kit.spin(run, ROWS, tmp_path / "spin", **rounds, **QUICK).metrics[-1]


def test_a_dict_of_columns_gets_the_next_step(tmp_path):
    with pytest.raises(LoraKitError, match=r"Dataset\.from_dict"):
        lora_kit.train(base("dream"), {"prompt": ["a"], "completion": ["b"]}, tmp_path)


def test_ready_examples_are_split_too(tmp_path):
    trained, held_out = seen([example(3, 3, seed) for seed in range(8)], tmp_path, eval_split=0.25)
    assert len(set(trained) - held_out) == 6 and len(held_out) == 2


class OpensItself(Supervised):
    def read(self, model, sources, settings):
        return [example(3, 3) for _ in read_rows(Path(sources[0]))]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eval_split": 10}, "leaves nothing of rows.jsonl to train on: it has 10"),
        ({"eval_split": 2.5}, "whole number"),
        ({"eval_split": 2, "eval_data": "rows.jsonl"}, "not both"),
        ({"eval_split": 2, "objective": OpensItself()}, "not read as rows"),
        ({"mix": "1,2"}, "2 weights for 1 sources"),
        ({"mix": [0]}, "above 0"),
    ],
)
def test_options_that_cannot_hold_are_refused(options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(LoraKitError, match=message):
        lora_kit.train(base("dream"), write_rows(tmp_path / "rows.jsonl", ROWS).name, "run", **options)


def test_sources_are_mixed_by_weight_and_resume(tmp_path):
    data, options = [ROWS, [{"prompt": "other", "completion": "one"}]], {"mix": (1, 3), "batch_size": 4}
    trained, _ = seen(data, tmp_path / "run", steps=5, **options)
    assert [sum("other" in text for text in trained[at : at + 4]) for at in range(0, 20, 4)] == [3] * 5
    with pytest.raises(LoraKitError, match="--mix was"):
        lora_kit.train(
            base("dream"),
            data,
            tmp_path / "run",
            objective=Spy(),
            rank=2,
            steps=6,
            resume=True,
            **options | {"mix": (1, 1)},
        )


@given(st.lists(st.tuples(st.integers(1, 9), st.floats(0.01, 10)), min_size=1, max_size=4), st.integers(0, 9))
def test_a_mix_keeps_its_shares_and_shows_every_example_before_repeating_one(sources, seed):
    sizes, weights = zip(*sources, strict=True)
    schedule = Schedule(TrainSettings(steps=1, batch_size=100, mix=weights, seed=seed), sizes)
    order, ends = np.array(schedule.indices(0)), np.cumsum(sizes)
    for size, end, share in zip(sizes, ends, schedule.shares, strict=True):
        own = order[(order >= end - size) & (order < end)]
        assert abs(len(own) - 100 * share) < len(sizes) / 2 + 0.01
        assert all(len(set(lap := own[at : at + size])) == len(lap) for at in range(0, len(own), size))


@pytest.mark.parametrize("family", ["dream", "llada2", "llama"])
def test_long_text_is_split_with_no_token_lost(family, toys, tmp_path, caplog):
    model, text = load(toys(family)), " ".join(f"word {n}" for n in range(1000))
    data = [str(write_rows(tmp_path / "rows.jsonl", [{"text": text}, {"prompt": text, "completion": "x"}]))]
    pieces = Supervised().read(model, data, DataSettings(max_length=64, overlong="split"))
    assert "Split 1 texts over 64" in caplog.text and "Dropped 1 examples over 64 tokens, which are not" in caplog.text
    assert 32 < min(map(len, pieces)) <= max(map(len, pieces)) <= 64
    opening = len(model.chat.vocabulary.encode(model.chat.opening))
    ids = [token for piece in pieces for token in piece.ids[opening:].tolist()]
    end = ids.index(model.chat.end_id)
    assert ids[:end] == model.chat.vocabulary.encode_text(text) and set(ids[end:]) == {model.chat.end_id}


def test_prompts_take_rows():
    assert [each.reference for each in lora_kit.Prompts(load(), ROWS[:2], ReadSettings())] == ["it is 0", "it is 1"]


@pytest.mark.parametrize("plain_rows", [0, 300])
def test_a_run_is_told_the_encoding_that_an_earlier_release_took(plain_rows, tmp_path):
    """With plain rows first, no encoding is detected. Without them, another is."""
    rows = f"Say it,Yes,{'x' * 1000}\n" * plain_rows + "Where is the café?,It’s à côté,\n"
    (data := tmp_path / "rows.csv").write_bytes(f"prompt,completion,id\n{rows}".encode("cp1252"))
    arguments = base("dream"), data, tmp_path / "run"
    lora_kit.train(*arguments, steps=1, encoding="cp1251")
    with pytest.raises(LoraKitError, match="--encoding cp1251 gives the examples"):
        lora_kit.train(*arguments, steps=2, resume=True)
    assert lora_kit.train(*arguments, steps=2, resume=True, encoding="cp1251").metrics[-1]["step"] == 2


def test_a_run_on_files_of_several_encodings_is_told_to_save_them_alike(tmp_path):
    rows = "prompt,completion,id\n" + f"Say it,Yes,{'x' * 1000}\n" * 300 + "Where is the café?,Next door,\n"
    files = [tmp_path / "first.csv", tmp_path / "second.csv"]
    for file in files:
        file.write_text(rows, encoding="utf-8")
    lora_kit.train(base("dream"), files, tmp_path / "run", steps=1)
    files[1].write_text(rows, encoding="cp1252")
    with pytest.raises(LoraKitError, match="save all as UTF-8"):
        lora_kit.train(base("dream"), files, tmp_path / "run", steps=2, resume=True)


@pytest.mark.parametrize(("plain_rows", "skips"), [(0, False), (4, False), (4, True)])
def test_self_play_is_told_the_encoding_that_an_earlier_release_took(plain_rows, skips, tmp_path):
    rows = "A bad row\n" * skips + f"Say it,Yes,{'x' * 70_000}\n" * plain_rows + "Where is the café?,Next door,\n"
    (data := tmp_path / "rows.csv").write_bytes(f"prompt,completion,id\n{rows}".encode("cp1252"))
    arguments = base("dream"), data, tmp_path / "run"
    options = {"adapter": REFERENCE / "dream/adapter", "steps": 1, "max_new_tokens": 2, "skip_bad_rows": skips}
    state = lora_kit.spin(*arguments, rounds=1, encoding="cp1251", **options).output / "self-play.json"
    edit_json(state, fixed=json.loads(state.read_text())["fixed"] | {"encoding": None})  # as if it was detected
    OutputFolder(state.parent, "run").write_text(state.name, state.read_text())
    with pytest.raises(LoraKitError, match="--encoding cp1251 gives the examples"):
        lora_kit.spin(*arguments, rounds=2, resume=True, **options)
    assert lora_kit.spin(*arguments, rounds=2, resume=True, encoding="cp1251", **options).steps == 2
