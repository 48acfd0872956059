"""Ordinary mistakes end in a message, with nothing lost and nothing ignored."""

import io
import json
import re
import sys

import numpy as np
import pytest
import torch
import typer
from packaging.version import Version

import lora_kit
import lora_kit_retrieval as retrieval
from lora_kit import LoraKitError
from lora_kit.common import progress
from lora_kit.objectives import Supervised
from lora_kit.settings import flag
from support import base, cli, contents, copy, load, load_adapted, toy_data, write_rows

SHORT = {"steps": 1, "batch_size": 2}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return toy_data(tmp_path_factory.mktemp("data") / "rows.jsonl", 4)


@pytest.fixture
def run(data, tmp_path):
    return lora_kit.train(base("dream"), data, tmp_path / "run", **SHORT).output


@pytest.fixture
def corpus(tmp_path):
    return write_rows(tmp_path / "corpus.jsonl", [{"id": "a", "text": "water"}, {"id": "b", "text": "stone"}])


def test_a_copied_runs_config_leaves_the_original_alone(run, tmp_path):
    before, copied = contents(run), copy(run, tmp_path / "copied")
    command = "train", "--config", copied / "config.toml", "--resume", "--steps", 2
    assert "moved or copied" in cli(*command, succeeds=False).err
    cli(*command, "--output", copied)
    assert contents(run) == before
    assert "is for `lora-kit train`" in cli("eval", "--config", run / "config.toml", succeeds=False).err


def test_a_config_that_cannot_repeat_its_run_is_refused(data, tmp_path):
    class Own(Supervised):
        pass

    lora_kit.train(load_adapted("dream"), data, tmp_path / "adapter", **SHORT)
    lora_kit.train(base("dream"), data, tmp_path / "objective", objective=Own(), **SHORT)
    for name in ("adapter", "objective"):
        assert "from Python" in cli("train", "--config", tmp_path / name / "config.toml", succeeds=False).err
    assert (
        "objective was Own"
        in cli(
            "train", base("dream"), "--data", data, "--output", tmp_path / "objective", "--resume", succeeds=False
        ).err
    )


@pytest.mark.parametrize("plan", [{"dora": True}, {"tie": "A"}, {"modules_to_save": "head"}, {"rank": 2}])
def test_a_starting_adapter_keeps_its_plan(plan, run, data, tmp_path):
    with pytest.raises(LoraKitError, match="keeps its own plan"):
        lora_kit.train(run, data, tmp_path / "next", dry_run=True, **plan)


def test_wrong_arguments_are_refused_before_a_run_is_replaced(run, data):
    before = contents(run)
    for train in (lora_kit.train, lora_kit.dpo, retrieval.train):
        with pytest.raises(LoraKitError, match="<data>, row 1"):
            train(base("dream"), [{"neither": "a", "nor": "b"}], run, overwrite=True)
    with pytest.raises(LoraKitError, match="list of functions"):
        lora_kit.train(base("dream"), data, run, overwrite=True, callbacks=print)
    assert contents(run) == before


def test_a_loaded_model_is_no_name(corpus, tmp_path):
    model = load_adapted("dream")
    for function, *rest in (
        (lora_kit.inspect,),
        (lora_kit.merge, tmp_path / "m"),
        (retrieval.encode, corpus, tmp_path / "i"),
    ):
        with pytest.raises(LoraKitError, match="save_adapter"):
            function(model, *rest)
    with pytest.raises(LoraKitError, match=r"Encoder\.load"):
        retrieval.Encoder(base("dream"))


@pytest.mark.parametrize(
    ("result", "steps"), [(True, 1), (np.True_, 1), (torch.tensor(True), 1), (["text"], 2), (1.5, 2)]
)
def test_only_true_ends_a_run(result, steps, data, tmp_path):
    run = lora_kit.train(base("dream"), data, tmp_path, steps=2, batch_size=1, callbacks=[lambda *_: result])
    assert len(run.metrics) == steps


def test_the_users_files_outlive_a_merge_and_a_longer_run(run, data, tmp_path):
    merged = lora_kit.merge(run, tmp_path / "merged").output
    lora_kit.merge(run, merged, overwrite=True)
    (merged / "notes.md").write_text("mine")
    with pytest.raises(LoraKitError, match=r"notes\.md"):
        lora_kit.merge(run, merged, overwrite=True)
    assert (merged / "notes.md").exists()
    card = run / "README.md"
    lora_kit.train(base("dream"), data, run, resume=True, **SHORT | {"steps": 2})
    assert "took 2 steps" in card.read_text()
    card.write_text(card.read_text() + "Mine.")
    lora_kit.train(base("dream"), data, run, resume=True, **SHORT | {"steps": 3})
    assert card.read_text().endswith("Mine.")


def test_another_tokenizer_is_another_base(run, corpus, tmp_path):
    index, other = retrieval.encode(base("dream"), corpus, tmp_path / "index"), copy(base("dream"), tmp_path / "other")
    vocabulary = json.loads((other / "vocab.json").read_text())
    (other / "vocab.json").write_text(json.dumps(vocabulary | {"a": vocabulary["b"], "b": vocabulary["a"]}))
    with pytest.raises(LoraKitError, match="differs in its tokenizer"):
        load(other, adapter=run)
    with pytest.raises(LoraKitError, match="changed in its tokenizer"):
        retrieval.write_run(index, corpus, tmp_path / "hits", model=other)


def test_a_moved_retriever_finishes_and_searches_its_index(run, corpus, tmp_path):
    index = retrieval.encode(run, corpus, tmp_path / "index", shard_size=1, part="1/2")
    moved = run.rename(tmp_path / "moved")
    with pytest.raises(LoraKitError, match="--shard-size 1"):
        retrieval.encode(moved, corpus, index, resume=True)
    retrieval.encode(moved, corpus, index, shard_size=1, resume=True)
    retrieval.write_run(index, corpus, tmp_path / "hits", model=moved, mode="maxsim")
    (tmp_path / "qrels").mkdir()
    (tmp_path / "qrels/test.tsv").write_text("a 0 b 1\n")
    assert retrieval.measure(tmp_path / "hits", tmp_path)["Recall@100"] == 1


def test_options_with_no_effect_are_named(run, data, tmp_path):
    assert "no effect" in cli("generate", run, "--prompt", "a", "--top-k", 2).err
    assert "no effect" in cli("eval", run, "--data", data, "--loss-only", "--extract", "number").err
    assert (
        "no effect" in cli("train", run, "--data", data, "--output", tmp_path / "b", "--eval-every", 1, "--dry-run").err
    )


def test_a_dry_run_of_self_play_counts_every_round(run, data, tmp_path):
    assert lora_kit.spin(run, data, tmp_path / "spin", steps=5, rounds=3, dry_run=True).steps == 15


def test_no_escape_code_reaches_the_terminal(tmp_path, monkeypatch):
    code, shown = "\x1b]0;title\x07", r"\x1b]0;title\x07"
    rows = write_rows(tmp_path / f"{code}.jsonl", [{"prompt": "a", "completion": "b"}, {"prompt": "a"}])
    error = cli("preview", base("dream"), "--data", rows, succeeds=False).err
    notice = cli("preview", base("dream"), "--data", rows, "--skip-bad-rows").err
    monkeypatch.setattr(sys, "stderr", terminal := io.StringIO())
    terminal.isatty = lambda: True
    with progress(code, 1) as advance:
        advance(note=code)
    assert all(shown in said and code not in said for said in (error, notice, terminal.getvalue()))


OLDER_TYPER = Version(typer.__version__) < Version("0.29")  # whose own message repeats the value


@pytest.mark.parametrize("digits", [20, 400, 5000])
@pytest.mark.parametrize(
    ("command", "option"),
    [("train", "steps"), ("train", "save_every"), ("train", "rank"), ("eval", "steps"), ("eval", "batch_size")],
)
def test_an_absurd_integer_is_refused(command, option, digits, data, tmp_path):
    output = {"output": tmp_path / "run"} if command == "train" else {}
    words = command, base("dream"), "--data", data, *(f"--output={path}" for path in output.values())
    (config := tmp_path / "options.toml").write_text(f"{option} = {'9' * digits}")
    for way in ((flag(option), "9" * digits), ("--config", config)):
        said = cli(*words, *way, succeeds=False).err.partition("Error:")[2]
        is_older_typers = OLDER_TYPER and digits == 5000 and "is not a valid integer" in said
        assert is_older_typers or (re.search("below|less than|maximum size", said) and len(said) < 300)
    with pytest.raises(LoraKitError, match=f"{flag(option)} cannot be"):
        (lora_kit.train if output else lora_kit.evaluate)(base("dream"), data, **output, **{option: 10**digits})


@pytest.mark.parametrize(
    "options",
    [
        {"mix": "5e-324,1e30"},
        {"mix": [1e308, 1e308]},
        {"lr": 5e-324},
        {"block_size": 2**40},
        {"layers": range(10**30)},
        {"layers": "0-99999,0"},
    ],
    ids=str,
)
def test_other_absurd_numbers_are_refused(options, data, tmp_path):
    with pytest.raises(LoraKitError, match=f"{flag(*options)} cannot be"):
        lora_kit.train(base("sdar"), [data, data], tmp_path, **options)


def test_absurd_numbers_in_texts_and_plugins_are_refused(corpus, tmp_path):
    with pytest.raises(LoraKitError, match="gaps of 1 to"):
        load().infill(f"a<mask:1>b<mask:{'9' * 5000}>")
    with pytest.raises(LoraKitError, match="--part cannot be"):
        retrieval.encode(base("dream"), corpus, tmp_path / "index", part=f"1/{'9' * 5000}")
    with pytest.raises(LoraKitError, match="--steps is over the limit"):
        load(lora_kit.init("diffusion-gemma", tmp_path / "toy")).generate(["a"], steps=10**12)


def test_the_length_that_transformers_gives_for_no_limit_is_taken(data, tmp_path):
    assert lora_kit.train(base("dream"), data, tmp_path, max_length=int(1e30), dry_run=True).examples == 4


@pytest.mark.parametrize(
    ("options", "code", "option"),
    [
        ({"top_p": 2}, None, "top_p"),
        ({"cache_refresh": 2}, "unsupported_parameter", "cache_refresh"),
        ({"decoder": "none"}, None, "decoder"),
        ({"system": "word " * 200_000}, "context_length_exceeded", None),
    ],
)
def test_an_error_has_its_code_and_its_option(options, code, option):
    with pytest.raises(LoraKitError) as raised:
        load("llada2").generate(["Hello"], **options)
    assert (raised.value.code, raised.value.option) == (code, option)
