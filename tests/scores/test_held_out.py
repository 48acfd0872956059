"""Held-out rows are held out, and a run begins where its user thinks it does."""

import json
import shutil

import numpy as np
import pytest

import lora_kit
from lora_kit import LoraKitError
from lora_kit.commands import Reader, ReadSettings, Row
from lora_kit.data.reading.sources import side_of
from lora_kit.settings import SplitSettings, TrainSettings
from lora_kit_rl import distill
from lora_kit_rl.certainty import CertaintyForcing
from standard_rows import LAYOUTS
from support import base, cli, copy, load, randomize, read_rows, toy_data, write_rows

SHORT = {"steps": 1, "batch_size": 2}
SPLIT = {"eval_split": 6}


def trained_rows(model, data, **options):
    return lora_kit.evaluate(model, data, loss_only=True, draws=1, **options).get("trained_examples", 0)


def held_out(data, **options):
    sides = side_of([str(data)], SplitSettings(**options), is_held_out=True)
    return list(Reader(sides, ReadSettings()).read(lambda row: row.fields))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("held-out")
    (folder / "data").mkdir()
    data = toy_data(folder / "data/rows.jsonl")
    return lora_kit.train(base("dream"), data, folder / "run", **SHORT | SPLIT).output, data


def test_trained_rows_are_told_by_their_content(run, tmp_path, caplog):
    adapter, data = run
    for same in (data, data.parent, shutil.copy(data, tmp_path / "copy.jsonl")):
        assert trained_rows(adapter, same, **SPLIT) == 0 and "held out" not in caplog.text
    rows, unseen = read_rows(data), held_out(data, **SPLIT)
    for changed in (rows[1:], [{"prompt": "new", "completion": "row"}, *rows]):
        file = write_rows(tmp_path / "changed.jsonl", changed)
        wanted = sum(row in rows and row not in unseen for row in held_out(file, **SPLIT))
        assert trained_rows(adapter, file, **SPLIT) == wanted > 0 and f"{wanted} of 6 rows are not held" in caplog.text
    chats = [
        {"messages": [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": "?"}]}
        for row in rows
    ]
    assert trained_rows(adapter, chats) == 18


def test_through_all_of_an_adapters_ancestry(run, tmp_path, caplog):
    adapter, data = run
    first = lora_kit.train(base("dream"), data, tmp_path / "all", **SHORT).output
    second = lora_kit.train(first, data, tmp_path / "second", **SHORT | SPLIT).output
    assert "6 of 6 rows are not held out" in caplog.text
    merged = lora_kit.merge(second, tmp_path / "merged").output
    other = [{"prompt": "other", "completion": "rows"}]
    on_merged = lora_kit.train(merged, other, tmp_path / "on-merged", **SHORT).output
    distilled = distill(adapter, data, tmp_path / "distilled", max_new_tokens=1, **SHORT).output
    combined = lora_kit.combine([adapter, first], tmp_path / "combined").output
    shutil.rmtree(first)
    assert [trained_rows(each, data, **SPLIT) for each in (second, merged, on_merged, distilled, combined)] == [6] * 5
    assert (
        trained_rows(on_merged, data, no_adapter=True, **SPLIT) == 6
        and trained_rows(second, data, no_adapter=True) == 0
    )


def test_keys_are_as_records_store_them():
    pair = {"prompt": "a ", "chosen": "b", "rejected": "c"}
    assert {
        LAYOUTS.prompt_keys(Row("", each))[0] for each in ({"question": "a", "answer": "b"}, {"prompt": "a"}, pair)
    } == {0x5A2203553D04}


def test_rows_that_share_a_prompt_stay_together(tmp_path):
    rows = [{"prompt": f"say {n % 10}", "completion": str(n)} for n in range(30)]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    for seed in range(5):
        held = held_out(data, eval_split=7, split_seed=seed)
        assert len(held) == 6 and len({row["prompt"] for row in held}) == 2
    released = [rows[n] for n in sorted(np.random.default_rng(0).permutation(30)[:7])]
    assert held_out(data, eval_split=7, split_by="row") == released
    distinct = toy_data(tmp_path / "distinct.jsonl", 30)
    assert held_out(distinct, eval_split=7) == held_out(distinct, eval_split=7, split_by="row")


def test_a_released_run_keeps_its_split(tmp_path, caplog, monkeypatch):
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": f"say {n % 5}", "completion": str(n)} for n in range(20)])
    out, fixed = tmp_path / "run", TrainSettings.fixed
    with monkeypatch.context() as patch:  # its checkpoints do not name the option
        patch.setattr(TrainSettings, "fixed", lambda own: {k: v for k, v in fixed(own).items() if k != "split_by"})
        run = lora_kit.train(base("dream"), data, out, split_by="row", **SHORT | SPLIT)
    released = copy(out / "best", tmp_path / "released")
    record = json.loads((released / "lora_kit.json").read_text())
    del record["trained_prompts"], record["training"]["split_by"]
    (released / "lora_kit.json").write_text(json.dumps(record))
    caplog.clear()
    found = lora_kit.evaluate(released, data, loss_only=True, draws=1, **SPLIT)
    assert found["loss"] == pytest.approx(run.metrics[0]["eval_loss"]) and "does not record its rows" in caplog.text
    lora_kit.evaluate(released, data, loss_only=True, draws=1)
    assert f"with --eval-split {SPLIT['eval_split']:g} --split-seed 0. Give those" in caplog.text
    (out / "config.toml").write_text((out / "config.toml").read_text().replace('split_by = "row"\n', ""))
    assert "Extending" in cli("train", "--config", out / "config.toml", "--resume", "--steps", 2).err


@pytest.mark.parametrize("is_released", [False, True])
def test_distill_never_resumes_on_another_adapters_answers(is_released, tmp_path, monkeypatch):
    for seed, name in enumerate("ab"):
        (model := load()).add_adapter(targets="all,head")
        for again in range(4):
            randomize(model, seed=10 * seed + again)
        model.save_adapter(tmp_path / name)
    data, out, options = [{"prompt": "say"}], tmp_path / "run", SHORT | {"max_new_tokens": 6, "resume": True}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(CertaintyForcing, "run", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        distill(tmp_path / "a", data, out, **options)
    (of_a,) = read_rows(out / "round-1/generations.jsonl")
    if not is_released:
        with pytest.raises(LoraKitError, match="the starting adapter is different"):
            distill(tmp_path / "b", data, out, **options)
        assert distill(tmp_path / "a", data, out, **options).steps == 1
        return
    state = json.loads((out / "self-play.json").read_text())
    del state["fixed"]["adapter"]
    lora_kit.commands.OutputFolder(out, "run").write_text("self-play.json", json.dumps(state))
    distill(tmp_path / "b", data, out, **options)
    (found,) = read_rows(out / "round-1/generations.jsonl")
    assert of_a["text"] != found["text"] == load(tmp_path / "b").generate(["say"], max_new_tokens=6)[0]


def test_a_second_run_on_a_loaded_model_says_where_it_begins(run, tmp_path, caplog):
    model, data = load(), run[1]
    first = lora_kit.train(model, data, tmp_path / "a", **SHORT)
    lora_kit.train(model, data, tmp_path / "a", resume=True, **SHORT | {"steps": 2})
    assert "goes on from" not in caplog.text
    lora_kit.train(model, data, tmp_path / "b", **SHORT)
    assert f"goes on from the adapter as {tmp_path / 'a'}" in caplog.text and "remove_adapter('default')" in caplog.text
    caplog.clear()
    model.remove_adapter("default")
    assert lora_kit.train(model, data, tmp_path / "c", **SHORT).metrics[0]["loss"] == first.metrics[0]["loss"]
    assert "goes on from" not in caplog.text


def test_an_earlier_turn_and_an_added_system_message_are_still_found(tmp_path):
    chat = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "abcd", strict=True)]
    run = lora_kit.train(base("dream"), [{"messages": chat}], tmp_path, **SHORT)
    rows = [{"prompt": "a", "completion": "b"}, {"system": "s", "messages": chat}, {"prompt": "c", "completion": "d"}]
    assert lora_kit.evaluate(run.model, rows, loss_only=True, draws=1)["trained_examples"] == 2


def test_a_split_that_shared_prompts_move_far_is_announced(tmp_path, caplog):
    rows = [{"prompt": f"say {n % 2}", "completion": str(n)} for n in range(40)]
    lora_kit.train(base("dream"), rows, tmp_path, eval_split=2, **SHORT)
    assert caplog.text.count("holds out 20 of the 40 rows") == 1
