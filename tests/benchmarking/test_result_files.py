"""The files of results and predictions lose no run that has ended."""

import json
import os
import signal
from unittest import mock

import pytest

import lora_kit
from local_tasks import ROWS
from lora_kit import LoraKitError
from support import base, cli, contents, load, read_rows

pytestmark = pytest.mark.xdist_group("lm-eval")  # which takes seconds to import


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")  # noqa: PTH110
@pytest.mark.parametrize("limit", [1, 5], ids=["when closed", "when written"])
def test_scores_outlast_predictions_that_cannot_be_written(limit, folder, tmp_path):
    tasks = "--tasks", "choose", "--include-path", folder, "--draws", 1, "--limit", limit, "--num-fewshot", 4
    files = "--output", tmp_path / "results.json", "--predictions", "/dev/full"
    assert "No space left" in cli("benchmark", base("dream"), *tasks, *files, succeeds=False).err
    assert json.loads((tmp_path / "results.json").read_text())["scores"]


def test_an_interrupted_run_keeps_what_ended_and_a_rerun_replaces_it(run, tmp_path, monkeypatch):
    model, files = load("llada"), {"output": tmp_path / "results.json", "predictions": tmp_path / "p.jsonl"}
    with mock.patch.object(lora_kit.Engine, "step", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        run(model, "continue,write", **files)
    kept = json.loads(files["output"].read_text())
    assert not kept["complete"] and [score["task"] for score in kept["scores"]] == ["continue"]
    assert len(read_rows(files["predictions"])) == len(ROWS)
    monkeypatch.setenv("LORA_KIT_CACHE", str(tmp_path / "cache"))  # so that the files are known by their headers
    assert run(model, "write", **files) == json.loads(files["output"].read_text())
    assert not list(tmp_path.glob("*incomplete*"))


@pytest.mark.parametrize("how", ["SIGINT", "SIGTERM", "SIGHUP", "error"])
def test_an_interrupted_run_replaces_nothing(how, run, tmp_path, caplog):
    def interrupt(*_):
        at_a_kill.append(json.loads((tmp_path / f"results.incomplete-{number}.json").read_text()))
        assert len(read_rows(tmp_path / f"p.incomplete-{number}.jsonl")) == 2
        if how == "error":
            raise LoraKitError("No.")
        assert callable(signal.getsignal(getattr(signal, how)))  # or it would end the tests
        signal.raise_signal(getattr(signal, how))

    if how != "error" and signal.getsignal(getattr(signal, how)) == signal.SIG_IGN:
        pytest.skip(f"{how} is ignored here")
    model, files = load("llada"), {"output": tmp_path / "results.json", "predictions": tmp_path / "p.jsonl"}
    run(model, "choose", limit=1, **files)
    at_a_kill, kind = [], {"SIGINT": KeyboardInterrupt, "error": LoraKitError}.get(how, SystemExit)
    for number in (1, 2):
        before = contents(tmp_path)
        with mock.patch.object(lora_kit.Engine, "step", interrupt), pytest.raises(kind) as raised:
            run(model, "continue,write", limit=2, **files)
        drafts = tmp_path / f"results.incomplete-{number}.json", tmp_path / f"p.incomplete-{number}.jsonl"
        assert before.items() <= contents(tmp_path).items() and len(contents(tmp_path)) == len(before) + 2
        kept = json.loads(drafts[0].read_text())
        assert kept == at_a_kill[-1] and not kept["complete"] and [s["task"] for s in kept["scores"]] == ["continue"]
        assert all(f"{draft} has the runs that ended" in caplog.text for draft in drafts)
    assert kind is not SystemExit or raised.value.code == 128 + getattr(signal, how)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
