"""Every writing command deletes and replaces only its own unchanged files, keeps off its inputs, and locks."""

import contextlib
import os
import random
import shutil
from pathlib import Path

import pytest

import lora_kit
import lora_kit_retrieval as retrieval
import lora_kit_rl as rl
from lora_kit import LoraKitError
from lora_kit.builtin.plugin_kit.scaffold import write_plugin
from lora_kit.commands import OutputFolder, check_replaceable, note_file, text_output
from lora_kit.common import file_digest
from support import (
    REFERENCE,
    ROOT,
    base,
    cli,
    contents,
    copy,
    load,
    load_adapted,
    randomize,
    read_rows,
    write_rows,
)

SHORT = {"steps": 2, "batch_size": 2, "save_every": 1, "keep_checkpoints": 1}
ADAPTER = REFERENCE / "dream/adapter"
# One row that every command can read.
ROWS = [
    {"prompt": f"say {n}", "completion": "yes", "chosen": "yes", "rejected": "no", "id": str(n), "query": f"q {n}"}
    | {"positive": f"p {n}", "contents": f"text {n}"}
    for n in range(3)
]
FOLDER_COMMANDS = {
    "train": lambda model, data, out, **more: lora_kit.train(model, data, out, eval_data=data, **SHORT | more),
    "dpo": lambda model, data, out, **more: lora_kit.dpo(model, data, out, **SHORT | more),
    "spin": lambda model, data, out, **more: lora_kit.spin(
        model, data, out, adapter=ADAPTER, max_new_tokens=4, **SHORT | more
    ),
    "grpo": lambda model, data, out, **more: rl.grpo(
        model, data, out, reward="exact", group_size=2, max_new_tokens=1, **SHORT | more
    ),
    "distill": lambda model, data, out, **more: rl.distill(model, data, out, max_new_tokens=1, **SHORT | more),
    "retrieval train": lambda model, data, out, **more: retrieval.train(model, data, out, **SHORT | more),
    "retrieval encode": lambda model, data, out, **more: retrieval.encode(model, data, out, shard_size=2, **more),
    "merge": lambda model, _, out, **more: lora_kit.merge(model, out, adapter=ADAPTER, overwrite=bool(more)),
    "init": lambda _, __, out, **more: lora_kit.init("dream", out),
    "new-plugin": lambda _, __, out, **more: write_plugin("mine", out),
}
TEMPTING = [
    *("README.md", "loss.png", "config.toml", "metrics.jsonl", "self-play.json", "mine.safetensors", ".lock"),
    *("best/notes.txt", "best/lora_kit.json", "tensorboard/events.out.tfevents.1", "checkpoints/step-00000009/mine"),
    *("checkpoints/step-00000002/mine", "checkpoints/step-5/state.json", "round-7/generations.jsonl", "round-1/mine"),
    *("round-2/generations.jsonl", "shard-000009.safetensors", "candidates.faiss", ".partial-notes", ".next-adapter/a"),
]


@pytest.fixture
def data(tmp_path):
    return write_rows(tmp_path / "rows.jsonl", ROWS)


@pytest.mark.parametrize("command", FOLDER_COMMANDS)
def test_planted_files_and_inputs_stay_intact(command, data, tmp_path):
    run, rng, outcomes = FOLDER_COMMANDS[command], random.Random(command), set()
    run(base("dream"), data, tmp_path / "first")
    for trial in range(12):
        out, model, rows = tmp_path / f"out-{trial}", base("dream"), data
        shutil.copytree(tmp_path / "first", out) if trial % 4 else out.mkdir()
        own = sorted(name for name in contents(out) if not Path(name).name.startswith("."))
        planted = {}
        for name in rng.sample(TEMPTING, trial % 3) + rng.sample(own, min(len(own), trial % 2)):
            (out / name).parent.mkdir(parents=True, exist_ok=True)
            with (out / name).open("a") as file:
                file.write("\n")  # an edit that leaves most formats valid
                file.write("# mine" * (name not in own or name.endswith(("md", "toml", "jsonl"))))
            planted[name] = (out / name).read_bytes()
        if trial in (5, 8):
            model = copy(model, out / "checkpoints/base") if trial == 5 else model
            rows = Path(shutil.copy(data, out / "data.jsonl")) if trial == 8 else rows
            planted |= {name: value for name, value in contents(out).items() if "base/" in name or name == "data.jsonl"}
        with contextlib.suppress(LoraKitError):
            run(model, rows, out, **{rng.choice(["overwrite", "overwrite", "resume"]): True})
            outcomes.add("ran")
        now = contents(out)
        for name, value in planted.items():
            if name.endswith("metrics.jsonl"):
                assert b"# mine" in now[name]
            else:  # only a damaged checkpoint's file may move, to let the run save that step again
                assert value in (now.get(name), "checkpoints/step" in name and now.get(f"{name}.kept-1")), (trial, name)
    assert outcomes


def test_overwriting_a_run_keeps_the_users_edits_and_additions(data, tmp_path):
    run = lora_kit.train(base("dream"), data, tmp_path / "run", report_to="tensorboard", **SHORT).output
    mine = {"README.md": b"Mine.", "tensorboard/other": b"1", "round-7/a": b"2", "checkpoints/step-00000002/a": b"3"}
    for name, value in mine.items():
        (run / name).parent.mkdir(exist_ok=True)
        (run / name).write_bytes(value)
    assert len(lora_kit.train(base("dream"), data, run, overwrite=True, **SHORT | {"steps": 1}).metrics) == 1
    assert mine.items() <= contents(run).items() and os.listdir(run / "checkpoints/step-00000002") == ["a"]
    assert len(lora_kit.train(base("dream"), data, run, resume=True, **SHORT).metrics) == 2


def test_an_edited_config_can_resume_and_replace_its_run(data, tmp_path):
    config = lora_kit.train(base("dream"), data, tmp_path / "run", **SHORT).output / "config.toml"
    config.write_text(edited := config.read_text().replace("steps = 2", "steps = 3  # mine"))
    for option in ("--resume", "--overwrite"):
        cli("train", "--config", config, option)
        assert config.read_text() == edited and len(read_rows(config.with_name("metrics.jsonl"))) == 3
    assert "config.toml" in cli("train", "--config", config, "--overwrite", "--lr", 1, succeeds=False).err


def test_self_play_never_adopts_a_users_round_nor_deletes_its_own_data(data, tmp_path):
    spin, out = FOLDER_COMMANDS["spin"], tmp_path / "out"
    (out / "round-2").mkdir(parents=True)
    mine = write_rows(out / "round-2/generations.jsonl", ROWS)
    with pytest.raises(LoraKitError, match="holds round-2"):
        spin(base("dream"), data, out)
    for option in ({}, {"resume": True}, {"overwrite": True}):
        spin(base("dream"), data, out, rounds=1, **option)
    (tmp_path / "link.jsonl").symlink_to(out / "round-1/generations.jsonl")
    for name in (out / "round-1/generations.jsonl", tmp_path / "link.jsonl", out / "round-1/gen*"):
        with pytest.raises(LoraKitError, match="The data lies in"):
            lora_kit.dpo(base("dream"), str(name), out, overwrite=True)
    lora_kit.train(base("dream"), data, out, overwrite=True, **SHORT)
    assert read_rows(mine) == ROWS and not (out / "round-1").exists()


def test_self_play_is_replaced_around_a_rounds_edits_or_refused_before_any_loss(data, tmp_path):
    spin, out = FOLDER_COMMANDS["spin"], tmp_path / "out"
    spin(base("dream"), data, out, rounds=1)
    mine = {"round-1/README.md": b"Mine.", "round-1/checkpoints/notes.txt": b"Mine."}
    for name, value in mine.items():
        (out / name).write_bytes(value)
    assert spin(base("dream"), data, out, rounds=1, overwrite=True).metrics
    assert mine.items() <= contents(out).items()
    (out / "round-1/config.toml").write_text("# Mine.")
    before = contents(out)
    with pytest.raises(LoraKitError, match=r"holds config\.toml"):
        spin(base("dream"), data, out, rounds=1, overwrite=True)
    assert contents(out) == before


def test_a_base_of_links_into_the_output_is_an_overlap(tmp_path):
    merged = lora_kit.merge(base("dream"), tmp_path / "merged", adapter=ADAPTER).output
    (links := tmp_path / "links").mkdir()
    for file in merged.glob("[!.]*"):
        (links / file.name).symlink_to(file)
    with pytest.raises(LoraKitError, match="base model lies in"):
        lora_kit.merge(links, merged, adapter=ADAPTER, overwrite=True)


@pytest.mark.parametrize("has_record", [True, False])
def test_merge_replaces_a_merged_model_and_no_other(has_record, tmp_path):
    merged, other = lora_kit.merge(base("dream"), tmp_path / "merged", adapter=ADAPTER).output, tmp_path / "other"
    lora_kit.init("dream", other, model_config=base("dream"))
    for folder in () if has_record else (merged, other):  # as the first release wrote them
        (folder / ".lora-kit-files").unlink()
        (folder / "README.md").unlink(missing_ok=True)
    (merged / "mine.safetensors").write_text("mine")
    before = contents(tmp_path)
    for folder, name in ((other, "config.json"), (merged, r"holds mine\.safetensors, which")):
        with pytest.raises(LoraKitError, match=name):
            lora_kit.merge(base("dream"), folder, adapter=ADAPTER, overwrite=True)
    assert contents(tmp_path) == before
    (merged / "mine.safetensors").unlink()
    lora_kit.merge(base("dream"), merged, adapter=ADAPTER, overwrite=True, dtype="fp32")
    assert len(contents(merged)["model.safetensors"]) > len(before["merged/model.safetensors"])


def test_an_unrecorded_folder_is_no_merge_for_sharing_a_seed_nor_owns_what_was_moved_in(tmp_path, monkeypatch):
    source, adapter = lora_kit.init("dream", tmp_path / "base"), tmp_path / "adapter"
    model = load(source)
    model.add_adapter()
    randomize(model).save_adapter(adapter)
    merged = lora_kit.merge(adapter, tmp_path / "merged").output
    others = [lora_kit.init(name, tmp_path / name) for name in ("dream", "llada2")]
    for folder in (merged, *others):  # as the first release wrote them: no record, and the weights last
        (folder / ".lora-kit-files").unlink()
        os.utime(folder / "model.safetensors")
    (merged / "serving_config.json").write_text("{}")
    os.utime(merged / "serving_config.json", (1, 1))
    monkeypatch.setattr("lora_kit.builtin.sharing.merge._SAME_WRITE_SECONDS", 0)
    for folder in (merged, *others):
        with pytest.raises(LoraKitError, match="serving_config" if folder == merged else "model.safetensors"):
            lora_kit.merge(adapter, folder, overwrite=True)


def test_merge_keeps_its_folder_and_clears_up_after_a_kill(tmp_path, monkeypatch):
    """A mount point cannot be renamed, and a working folder must not be."""
    (tmp_path / ".partial-0123456789ab").mkdir()
    (tmp_path / "lost+found").mkdir()
    monkeypatch.chdir(tmp_path)
    inode = tmp_path.stat().st_ino
    for _ in range(2):
        cli("merge", base("dream"), "--adapter", ADAPTER, "--output", ".", "--overwrite")
    assert tmp_path.stat().st_ino == inode and Path("config.json").exists() and not list(tmp_path.glob(".partial*"))


@pytest.mark.parametrize(("name", "command"), [("run", "train"), ("self-play", "spin"), ("index", "retrieval encode")])
def test_the_first_releases_folders_can_be_replaced(name, command, data, tmp_path):
    old = copy(ROOT / "tests/formats/v1" / name, tmp_path / "old")
    for mark in list(old.rglob(".lora-kit-run")):
        mark.with_name(".lock").touch()
    (old / "round-7").mkdir()
    (old / "round-7/generations.jsonl").write_text("mine")
    FOLDER_COMMANDS[command](base("dream"), data, old, overwrite=True)
    FOLDER_COMMANDS[command](base("dream"), data, tmp_path / "new")
    assert contents(old).keys() == {*contents(tmp_path / "new"), "round-7/generations.jsonl"}


def test_the_first_releases_config_is_kept_once_edited(data, tmp_path):
    config = copy(ROOT / "tests/formats/v1/run", tmp_path / "old") / "config.toml"
    config.write_text(edited := "# Mine.\n" + config.read_text())
    with pytest.raises(LoraKitError, match=r"holds config\.toml"):
        lora_kit.train(base("dream"), data, config.parent, overwrite=True, **SHORT)
    assert config.read_text() == edited


def test_a_record_of_version_1_is_read(tmp_path):
    folder = OutputFolder(copy(ROOT / "tests/recorded-folder-v1", tmp_path / "copy"), "sample")
    assert [folder.owns(name) for name in ("kept.txt", "sub/edited.txt", "foreign.txt")] == [True, False, False]


@pytest.mark.parametrize("command", FOLDER_COMMANDS)
def test_a_folder_in_use_is_refused(command, data, tmp_path):
    with OutputFolder(tmp_path / "out", "other").locked(), pytest.raises(LoraKitError, match="Another run is using"):
        FOLDER_COMMANDS[command](base("dream"), data, tmp_path / "out")


def test_parts_of_an_index_run_side_by_side_and_keep_others_out(data, tmp_path, monkeypatch):
    write, out = retrieval.Index.write, tmp_path / "index"

    def meanwhile(*arguments):
        monkeypatch.setattr(retrieval.Index, "write", write)
        for options in ({"overwrite": True}, {"resume": True}, {"part": "1/2"}):
            with pytest.raises(LoraKitError, match="Another run is using"):
                retrieval.encode(base("dream"), data, out, shard_size=2, **options)
        retrieval.encode(base("dream"), data, out, shard_size=2, part="2/2")
        write(*arguments)

    monkeypatch.setattr(retrieval.Index, "write", meanwhile)
    assert not retrieval.encode(base("dream"), data, out, shard_size=2, part="1/2").missing()
    assert len(retrieval.encode(base("dream"), data, out, overwrite=True).shards) == len(list(out.glob("shard*"))) == 1


@pytest.mark.parametrize("command", ["generate", "eval", "search"])
def test_a_result_file_replaces_only_itself(command, tmp_path, monkeypatch):
    (folder := tmp_path / "data").mkdir()
    data, out = write_rows(folder / "rows.jsonl", ROWS), tmp_path / "result.jsonl"
    start = {
        "generate": lambda source: ("generate", base("dream"), "--max-new-tokens", 1, "--data", source, "--output"),
        "eval": lambda source: ("eval", base("dream"), "--max-new-tokens", 1, "--data", source, "--predictions"),
        "search": lambda source: ("retrieval", "search", tmp_path / "index", "--queries", source, "--output"),
    }[command]
    retrieval.encode(base("dream"), data, tmp_path / "index")
    (tmp_path / "link.jsonl").symlink_to(data)
    for source, output in (
        (data, data),
        (data, tmp_path / "link.jsonl"),
        (folder, folder / "new.jsonl"),
        (folder / "*.jsonl", folder / "new.jsonl"),
    ):
        assert "would be read with it" in cli(*start(source), output, succeeds=False).err
    assert os.listdir(folder) == ["rows.jsonl"] and read_rows(data) == ROWS
    for cache in ("one", "one", "another"):  # the last knows nothing of the file, as for one from the first release
        monkeypatch.setenv("LORA_KIT_CACHE", str(tmp_path / cache))
        cli(*start(data), out)
    with text_output(out) as file:
        file.write(out.read_text())
        assert "Another run is using" in cli(*start(data), out, succeeds=False).err
    out.write_text(edited := out.read_text().partition("\n")[2])
    assert "was changed" in cli(*start(data), out, succeeds=False).err and out.read_text() == edited
    assert not list(tmp_path.glob(".*"))


def test_a_results_hash_is_read_as_the_second_release_kept_it(tmp_path):
    (result := tmp_path / "result").write_text("ours")
    (note := note_file(result, "hash")).parent.mkdir(parents=True, exist_ok=True)
    note.write_text(file_digest(result))
    check_replaceable(result, lambda _: True, "a result")
    result.write_text("edited")
    with pytest.raises(LoraKitError, match="was changed after"):
        check_replaceable(result, lambda _: True, "a result")


@pytest.mark.parametrize("option", ["resume", "overwrite"])
def test_another_programs_folder_is_left_alone(option, data, tmp_path):
    source = copy(base("dream"), tmp_path / "project/checkpoints/base")
    for name in ("metrics.jsonl", "README.md"):
        (tmp_path / "project" / name).write_text("{}")
    before = contents(tmp_path)
    with pytest.raises(LoraKitError, match="not part of an earlier run"):
        lora_kit.train(source, data, tmp_path / "project", **{option: True})
    assert contents(tmp_path) == before


def test_merge_replaces_only_a_merged_model(tmp_path):
    load_adapted("dream").save_adapter(tmp_path / "adapter")
    for _ in range(2):
        lora_kit.merge(tmp_path / "adapter", tmp_path / "merged", overwrite=True)
    (tmp_path / "merged/my-run").mkdir()
    for folder in (tmp_path / "merged", copy(base("llada"), tmp_path / "download")):
        with pytest.raises(LoraKitError, match="not part of an earlier merged model"):
            lora_kit.merge(tmp_path / "adapter", folder, overwrite=True)


def test_answers_replace_only_answers(data, tmp_path):
    command, before = (
        ("generate", base("dream"), "--max-new-tokens", 1, "--data", tmp_path, "--output"),
        data.read_text(),
    )
    assert "Name a new file" in cli(*command, data, succeeds=False).err and data.read_text() == before
    command = *command[:-2], data, "--output"
    for output in (tmp_path / "answers.jsonl", tmp_path / "answers.jsonl", os.devnull):
        cli(*command, output)
