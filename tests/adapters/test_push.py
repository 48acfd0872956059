"""Model cards, and `push` with the Hub's own client against a stand-in."""

import json
import re
import shlex

import huggingface_hub
import pytest
from markdown_it import MarkdownIt

import lora_kit
from adapters.hub_stand_in import serving
from lora_kit.sources import hub as sources
from support import base, cli, close, contents, copy, edit_json, load, logits, toy_data


@pytest.fixture
def hub(tmp_path_factory, monkeypatch):
    """It holds the toy Dream as makers/dream. Downloads come straight from its folders."""
    root = tmp_path_factory.mktemp("hub")
    copy(base("dream"), root / "makers/dream")
    monkeypatch.setattr(sources, "_download", lambda name, *_: root / name)
    monkeypatch.setenv("HF_TOKEN", "may-write")
    with serving(root) as server:
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", server.url)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        yield server


def trained(model, folder, **options):
    data = toy_data(folder / "private-rows.jsonl", 4)
    return lora_kit.train(model, data, folder / "run", eval_data=data, steps=2, lr=0.01, rank=2, **options).output


def run_the_code(card):
    blocks = dict(re.findall(r"```(\w+)\n(.*?)\n```", card, re.S))
    exec(blocks["python"], names := {})
    assert cli(*shlex.split(blocks["sh"])[1:]).out == names["model"].generate(["Hello!"])[0] + "\n"
    return names["model"]


def check_no_paths(folder, *paths):
    assert not [name for name, data in contents(folder).items() for path in paths if str(path).encode() in data]


def test_a_run_is_pushed_privately_with_no_checkpoint_and_no_path(hub, tmp_path):
    run, pushed = trained("makers/dream", tmp_path), hub.root / "me/tuned"
    (run / "notes.txt").write_text("Mine.")
    (run / "cluster_config.json").write_text('{"key": "mine"}')
    before = contents(run)
    assert "Nothing was uploaded" in cli("push", run, "me/tuned", "--dry-run").out and not hub.private
    told = cli("push", run, "me/tuned")
    assert hub.private == {"me/tuned": True} and "notes.txt" in told.err and contents(run) == before
    records = [json.loads((folder / "lora_kit.json").read_text()) for folder in (run, pushed)]
    assert ["trained_prompts" in record for record in records] == [True, False]
    assert set(contents(pushed)) == {
        "README.md",
        "adapter_config.json",
        "adapter_model.safetensors",
        "lora_kit.json",
        "loss.png",
    }
    check_no_paths(pushed, tmp_path, hub.root)
    card = (pushed / "README.md").read_text()
    assert all(
        each in card
        for each in ("base_model: makers/dream", "diffusion language", "`private-rows.jsonl`", "| lr | `0.01` |")
    )
    close(logits(run_the_code(card)), logits(load(run)), 0)


def test_a_local_base_must_be_named(hub, tmp_path):
    run = trained(base("dream"), tmp_path)
    assert "Give its Hub id as --base" in cli("push", run, "me/tuned", succeeds=False).err
    for folder, name in ((run, "me/tuned"), (run / "best", "me/best")):
        cli("push", folder, name, "--base", "makers/dream")
        check_no_paths(hub.root / name, tmp_path, base("dream"))
        card = (hub.root / name / "README.md").read_text()
        assert "base_model: makers/dream" in card and run_the_code(card).source.name == "makers/dream"
        assert (
            json.loads((hub.root / name / "adapter_config.json").read_text())["base_model_name_or_path"]
            == "makers/dream"
        )


def test_a_converted_merge_warns_of_transformers_and_replaces_an_adapter(hub, toys, tmp_path, monkeypatch):
    run = trained(toys("llama"), tmp_path, backbone="diffusion")
    merged = lora_kit.merge(run, tmp_path / "merged").output
    monkeypatch.chdir(merged)
    card = (merged / "README.md").read_text()
    assert "run it as causal" in card and run_the_code(card).pattern == "full"
    cli("push", run, "me/tuned", "--base", "makers/dream", "--public")
    assert "exists and is public" in cli("push", merged, "me/tuned", succeeds=False).err
    assert "--overwrite" in cli("push", merged, "me/tuned", "--public", succeeds=False).err
    cli("push", merged, "me/tuned", "--public", "--overwrite")
    pushed = hub.root / "me/tuned"
    assert not list(pushed.glob("adapter*"))
    check_no_paths(pushed, tmp_path, toys("llama"))
    close(logits(run_the_code((pushed / "README.md").read_text())), logits(load(merged)), 0)


def test_files_added_to_a_merge_stay_behind(tmp_path):
    source = copy(base("dream"), tmp_path / "base")
    edit_json(source / "config.json", auto_map={"AutoModel": "modeling.Model"})
    for name in ("modeling.py", "preprocessor_config.json"):
        (source / name).write_text("{}")
    merged = lora_kit.merge(trained(source, tmp_path), tmp_path / "merged").output
    before = lora_kit.push(merged, "me/merged", dry_run=True).files
    for name in ("upload.py", "cluster_config.json"):
        (merged / name).write_text("{}")
    assert {"modeling.py", "preprocessor_config.json"} < before.keys()
    assert lora_kit.push(merged, "me/merged", dry_run=True).files == before


def test_what_cannot_be_pushed_gets_the_next_step(hub, tmp_path, monkeypatch):
    run = trained("makers/dream", tmp_path)
    assert "has no lora_kit.json" in cli("push", tmp_path, "me/tuned", succeeds=False).err
    assert "Write owner/name" in cli("push", run, "a/b/c", succeeds=False).err
    monkeypatch.setenv("HF_TOKEN", "may-read")
    assert "hf auth login" in cli("push", run, "me/tuned", succeeds=False).err
    (run / "adapter_model.safetensors").write_bytes(b"cut short")
    assert "checksum" in cli("push", run, "me/tuned", succeeds=False).err and not hub.private


def test_no_name_is_markup_in_a_card(hub, tmp_path):
    name = "`<img src=x>` [a](b) *c* | \x1b[31m\n# d"
    data = toy_data(tmp_path / f"{name}.jsonl", 2)
    run = lora_kit.train(copy(base("dream"), tmp_path / name), data, tmp_path / "run", steps=1, add_tokens="<b>").output
    merged = lora_kit.merge(run, tmp_path / "merged").output
    lora_kit.push(run, "me/tuned", base="makers/dream")
    for folder in (run, merged, hub.root / "me/tuned"):
        card = (folder / "README.md").read_text()
        blocks = MarkdownIt().enable("table").parse(card.split("---\n", 2)[2])
        parts = [part for block in blocks for part in block.children or ()]
        assert [block.tag for block in blocks if block.type == "heading_open"] == ["h1", "h2", "h2"]
        assert not {"html_inline", "link_open", "em_open"} & {part.type for part in parts} and "\x1b" not in card
        code = {part.content for part in parts if part.type == "code_inline"}
        assert code >= {"<b>", r"`<img src=x>` [a](b) *c* | \x1b[31m # d.jsonl"}
    assert "A LoRA adapter for `makers/dream`" in card
