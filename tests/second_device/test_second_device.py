"""Every command on a stand-in for a GPU: none mixes devices, a pass never waits, and decoding waits once a pass."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import lora_kit
from lora_kit.cli.app import build_app
from support import base, toy_data, write_rows

pytestmark = pytest.mark.xdist_group("second device")
SHORT = "--max-new-tokens 4 --temperature 1 --top-p 0.9 --end-penalty 99"
STEP = "--steps 1 --batch-size 2"
CASES = {
    "train": f"train DREAM --data d.jsonl --eval-data d.jsonl --output run {STEP} --checkpointing",
    "train again": "train DREAM --config run/config.toml --resume --steps 2",
    "train experts": f"train LLADA2 --data d.jsonl --output experts {STEP} --targets all,experts,head",
    "train canvases": f"train canvases --data d.jsonl --output gemma {STEP} --self-conditioning 1",
    "generate canvases": f"generate gemma --prompt a --steps 2 {SHORT}",
    "dpo": f"dpo run --data pairs.jsonl --output dpo {STEP}",
    "spin": f"spin run --data d.jsonl --output spin --rounds 1 {STEP} {SHORT}",
    "grpo": f"grpo run --data d.jsonl --output grpo --reward r.py:varied {STEP} {SHORT} --beta 1 --group-size 2",
    "replay": f"grpo run --data d.jsonl --output replay --reward r.py:varied {STEP} {SHORT} --estimator replay",
    "distill": f"distill run --data d.jsonl --output distilled {STEP} --max-new-tokens 2",
    "train-drafter": f"train-drafter causal --backbone own-causal --data d.jsonl --output drafter {STEP} {SHORT}",
    "generate": f"generate experts --data d.jsonl --output answers.jsonl --samples 2 {SHORT}",
    "infill": "infill run --text a<mask:2>b --guidance 1",
    "chat": f"chat run --cache dual {SHORT}",
    "eval": "eval LLADA --data d.jsonl --draws 1 --max-new-tokens 4",
    "merge": "merge run --output merged --verify",
    "retrieval train": f"retrieval train DREAM --data queries.jsonl --output retriever {STEP}",
    "retrieval encode": "retrieval encode retriever --data corpus.jsonl --output index",
    "retrieval search": "retrieval search index --query text",
    "benchmark": "benchmark run --tasks choice.yaml --draws 4 --guidance 1",
    "doctor": "doctor",
}
NEED_NO_DEVICE = {"list-backbones", "preview", "inspect", "init", "new-plugin", "check-backbone"}
NEED_NO_DEVICE |= {"compare", "combine", "push", "export", "plan"}
IN_ANOTHER_THREAD = {"serve"}  # beyond the stand-in's reach. It runs only the engine, as `chat` does


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("second-device")
    toy_data(folder / "d.jsonl", 2)
    write_rows(folder / "pairs.jsonl", [{"prompt": "a", "chosen": "b", "rejected": "c"}])
    write_rows(folder / "queries.jsonl", [{"query": f"q{n}", "positive": f"text {n}"} for n in range(2)])
    write_rows(folder / "corpus.jsonl", [{"id": n, "text": f"text {n}"} for n in range(3)])
    (folder / "r.py").write_text("def varied(prompts):\n    return list(range(len(prompts)))")
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "pairs.jsonl"}}, "test_split": "test"}
    asked = {"doc_to_text": "prompt", "doc_to_choice": ["b", "c d"], "doc_to_target": 0}
    (folder / "choice.yaml").write_text(json.dumps({"task": "choice", "output_type": "multiple_choice"} | data | asked))
    lora_kit.init("diffusion-gemma", folder / "canvases")
    lora_kit.init("causal-lm", folder / "causal")
    models = {name.upper(): str(base(name)) for name in ("dream", "llada", "llada2")}
    cases = {name: [models.get(word, word) for word in line.split()] for name, line in CASES.items()}
    (folder / "cases.json").write_text(json.dumps(cases))
    command = [sys.executable, Path(__file__).with_name("run_commands.py"), "cases.json"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return {name: rest for name, *rest in map(json.loads, done.stdout.splitlines())}


@pytest.mark.parametrize("case", CASES)
def test_a_command(case, results):
    error, waits_in_a_pass, all_waits = results[case]
    assert not error, error
    assert waits_in_a_pass == [] and all_waits, "Some wait is needed, so with none it never used the device."


def test_every_command_is_among_them():
    names = {command.name for command in build_app(only=()).registered_commands}
    assert names == {line.split()[0] for line in CASES.values()} | NEED_NO_DEVICE | IN_ANOTHER_THREAD
