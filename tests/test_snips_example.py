"""examples/snips.py, on a toy model and synthetic commands in the layout of Snips' repository."""

import importlib
import json
import sys

import pytest

from support import ROOT, read_rows


@pytest.fixture
def snips(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module("snips")


def write_commands(path, cities):
    parts = ([{"text": "in "}, {"text": city, "entity": "city"}, {"text": " X ", "entity": "city"}] for city in cities)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"Go": [{"data": each} for each in parts]}))


def test_f1_counts_whole_slots_and_not_the_intent(snips):
    reference = '{"intent": "Go", "city": "Lund", "day": "today"}'
    predictions = reference, '{"intent": "Stop", "city": "Lund", "day": "to"}', '{"city": "Lund"', "[1]"
    answers = [
        {"prediction": text, "reference": reference, "correct": at == 0, "valid": at < 2, "passes": 1 + at}
        for at, text in enumerate(predictions)
    ]
    assert snips.scores(answers) == ["25.0% ± 21.7", "0.500", "50.0%", "2.5"]  # 3 right, of 4 found and 8 wanted


def test_it_makes_the_table_from_a_clone(snips, toys, tmp_path, monkeypatch, capsys):
    write_commands(tmp_path / "clone/Go/train_Go_full.json", "ABCDEFGH")
    write_commands(tmp_path / "clone/Go/validate_Go.json", "YZ")
    monkeypatch.setattr("snips_rows.HELD_OUT", 2)
    monkeypatch.setitem(snips.ADAPTERS, "causal-lm", {"model": toys("llama"), "steps": 2, "rank": 2})
    monkeypatch.setattr(snips, "DRAFTER", snips.DRAFTER | {"steps": 2, "rank": 2})
    monkeypatch.setattr(snips, "WARM_UP", 1)
    monkeypatch.setattr(sys, "argv", ["snips.py", str(tmp_path / "clone"), str(tmp_path), "--only", "drafter"])
    snips.main()
    parts = [read_rows(tmp_path / f"{name}.jsonl") for name in ("train", "held-out", "validation")]
    assert [len(part) for part in parts] == [6, 2, 2]
    assert len({row["prompt"] for part in parts for row in part}) == 10
    assert {"prompt": "in Y X", "completion": '{"intent": "Go", "city": "Y"}'} in parts[2]
    lines = capsys.readouterr().out.splitlines()
    assert [" On " in line and "100.0%" in line for line in lines[-10:-4]] == [False, True] * 3
    assert all(line.endswith(": 0 answers differ from plain decoding's.") for line in lines[-4:])
