"""Runs each page's `lora-kit` commands and Python, as written, in a folder where every name is a toy."""

import ast
import io
import re
import runpy
import shlex

import openai
import pytest
import torch

import lora_kit
from images.seeing_toys import picture, write_smolvlm
from lora_kit_serve import Server
from support import IDS, ROOT, cli, toy_data, write_rows

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
TOYS = {
    **dict.fromkeys(("MODEL", "dream", "Dream-org/Dream-v0-Instruct-7B"), "dream"),
    **dict.fromkeys(("llada2", "inclusionAI/LLaDA2.0-mini"), "llada2"),
    "GSAI-ML/LLaDA-8B-Instruct": "llada1",
    "Qwen/Qwen3-0.6B": "diffusion",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "causal-lm",
    "diffusion-gemma": "diffusion-gemma",
    "dllm-hub/Qwen3-0.6B-diffusion-bd3lm-v0.1": "a2d-block",
}
ON_LOOPBACK = ("--host", "127.0.0.1", "--port", "0")  # the last of a repeated option counts


def blocks(page):
    return re.findall(r"^```(sh|python|toml|yaml)\n(.*?)^```", page.read_text(), re.M | re.S)


def commands(block):
    """Launchers are left out, and long runs cut short. A command that follows `pip install -e` needs that install."""
    for line in block.replace("\\\n", " ").partition("pip install -e")[0].splitlines():
        if match := re.fullmatch(r"(?:lora-kit|.* -m lora_kit) (.*)", line):
            line = re.sub(r" --steps \d{2,}", " --steps 1", re.sub(r" --(parallel|tp-size) \w+", "", match[1]))
            yield shlex.split(line, comments=True)


def furnish(folder, text):
    for name, backbone in TOYS.items():
        if name in text or name == "dream":
            lora_kit.init(backbone, folder / name)
    toy_data(folder / "train.jsonl", 3), toy_data(folder / "test.jsonl", 2), toy_data(folder / "prompts.jsonl", 1)
    for name in ("pairs", "held-out"):
        write_rows(folder / f"{name}.jsonl", [{"prompt": "1 + 1?", "chosen": "2", "rejected": "3"}])
    (folder / "beir/qrels").mkdir(parents=True)
    write_rows(folder / "beir/corpus.jsonl", [{"_id": "a", "text": "wings lift"}, {"_id": "b", "text": "heat"}])
    write_rows(folder / "beir/queries.jsonl", [{"_id": "q", "text": "lift"}])
    for split in ("train", "test"):
        (folder / f"beir/qrels/{split}.tsv").write_text("query-id\tcorpus-id\tscore\nq\ta\t1\nq\tb\t0\n")
    if "SmolVLM" in text:
        write_smolvlm(folder / "HuggingFaceTB/SmolVLM-256M-Instruct")
        picture(0).save(folder / "cat.png")
        write_rows(folder / "pictures.jsonl", [{"image": "cat.png", "prompt": "What is this?", "completion": "A cat"}])
    if "dates/" in text:
        write_dates = runpy.run_path(ROOT / "examples/dates.py")["main"]
        write_dates.__globals__["SIZES"] = {"train": 48, "test": 2}
        write_dates(folder / "dates")
    for run in ("runs/mine", "runs/small"):
        if run in text and not re.search(rf'(--output\w* |train\(.*, "){run}', text):
            lora_kit.train("dream", "train.jsonl", run)
    if "runs/causal" in text:
        lora_kit.train(lora_kit.init("causal-lm", folder / "causal"), "train.jsonl", "runs/causal")


def answer_once(server):
    """In place of waiting for a signal, `serve` answers with each of its models."""
    with openai.OpenAI(base_url=server.url, api_key="KEY") as client:
        for model in client.models.list():
            assert client.chat.completions.create(model=model.id, messages=[{"role": "user", "content": "Hi"}]).choices


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_the_page_works(page, plugins, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello.\n"))
    monkeypatch.setattr(Server, "_wait", answer_once)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    furnish(tmp_path, "".join(block for _, block in blocks(page)))
    names = {"lora_kit": lora_kit, "torch": torch, "sequences": IDS}
    for language, block in blocks(page):
        if language == "python":
            exec(block, names)
        elif language == "sh":
            for arguments in commands(block):
                cli(*arguments, *(ON_LOOPBACK if arguments[0] == "serve" else ()))
        elif language == "yaml":  # a file, whose first line names it
            (path := tmp_path / block.splitlines()[0].removeprefix("# ")).parent.mkdir(exist_ok=True)
            path.write_text(block)
        elif not block.startswith("[project]"):
            (tmp_path / "config.toml").write_text(block)
            model = lora_kit.init("llada2", tmp_path / "deep", model_config=deep_config(tmp_path))
            cli(
                "train",
                model,
                "--config",
                "config.toml",
                "--data",
                "train.jsonl",
                "--output",
                "configured",
                "--dry-run",
            )


def deep_config(folder):
    return write_rows(folder / "deep.json", [{"num_hidden_layers": 20}])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if heading:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


@pytest.mark.parametrize("name", ["commands", "reference"])
def test_the_references_are_current(name):
    writer = runpy.run_path(ROOT / f"docs/write_{name}.py")
    assert writer["PAGE"].read_text() == writer["page"](), "Run `make docs`."


def test_the_types_of_options_are_current():
    def classes(text):
        return [ast.dump(node) for node in ast.parse(text).body if isinstance(node, ast.ClassDef)]

    pages = runpy.run_path(ROOT / "docs/write_keywords.py")["pages"]()
    assert pages and all(classes(path.read_text()) == classes(text) for path, text in pages.items()), "Run `make docs`."
