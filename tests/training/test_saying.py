"""What a run says, and to whom."""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
from matplotlib.figure import Figure

import lora_kit
from lora_kit import LoraKitError
from lora_kit.builtin.reports.curves import draw_curves
from support import ROOT, base, load, toy_data, write_rows


def test_a_notebook_gets_progress_unasked_and_a_programs_own_logging_comes_first():
    say = "from lora_kit.commands import log; log.info('once')"
    for before, wanted in (
        ("", ""),
        ("sys.modules['ipykernel'] = sys", "once\n"),
        ("sys.modules['ipykernel'] = sys; import lora_kit; logging.basicConfig()", "INFO:lora_kit:once\n"),
        ("sys.stderr.isatty = lambda: True", "once\n"),
        ("sys.stderr.isatty = lambda: True; import lora_kit; logging.basicConfig(level='WARNING')", ""),
    ):
        code = f"import logging, sys\n{before}\n{say}"
        assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr == wanted


def test_dropped_rows_name_their_set(tmp_path, caplog):
    rows = [{"prompt": f"{n}" * (1 + 90 * (n % 2)), "completion": "b"} for n in range(20)]
    data = write_rows(tmp_path / "d.jsonl", rows)
    lora_kit.train(base("dream"), data, tmp_path / "run", max_length=60, eval_split=0.5, dry_run=True)
    assert [line.partition(": Dropped")[0] for line in caplog.messages if "Dropped" in line] == [
        "Training data",
        "Held-out data",
    ]


def test_the_two_losses_have_an_axis_each(tmp_path, monkeypatch):
    drawn, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda figure, *a, **k: drawn.append(figure) or save(figure, *a, **k))
    run = lora_kit.train(base("dream"), toy_data(tmp_path / "d.jsonl"), tmp_path / "run", steps=2, eval_split=2)
    draw_curves({"": run.metrics}, tmp_path / "loss.png")
    training, held_out = drawn[-1].axes
    assert list(training.lines[0].get_ydata()) == [line["loss"] for line in run.metrics]
    assert [list(line.get_ydata()[1:]) for line in held_out.lines] == [[line["eval_loss"] for line in run.metrics]]


@pytest.mark.parametrize("fault", ["empty", "custom", "larger"])
def test_a_bad_tokenizer_is_blamed_and_not_the_model(fault, tmp_path):
    (folder := tmp_path / "theirs").mkdir()
    if fault == "custom":
        (folder / "vocab.txt").write_text("a")
        (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "Unheard"}))
    if fault == "larger":
        tokenizer = load().tokenizer
        tokenizer.add_tokens([f"word{n}" for n in range(50)])
        tokenizer.add_special_tokens({"eos_token": "<late>"})
        tokenizer.save_pretrained(folder)
    with pytest.raises(LoraKitError, match="theirs") as refused:
        load(tokenizer=folder)
    assert str(base("dream")) not in str(refused.value)


def test_the_notebook_runs_on_a_toy(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "IPython.display", SimpleNamespace(Image=lambda path: open(path, "rb").close()))  # noqa: PTH123
    cells = json.loads((ROOT / "examples/t4.ipynb").read_text())["cells"]
    _, choices, *others = ("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    exec(choices, names := {})
    names |= {"MODEL": base("dream"), "DATA": toy_data(tmp_path / "d.jsonl", 40)}
    for cell in others:
        exec(cell, names)
    assert "An estimate" in capsys.readouterr().out and names["run"].model.settings.quantize == "nf4"


def test_a_value_of_the_wrong_kind_is_named(tmp_path):
    model = load()
    for call, message in (
        (lambda: model.generate(["a"], trace=True), "files to write"),
        (lambda: model.generate(["a"], decoder=type("Mine", (lora_kit.decoding.Decoder,), {})), "lacks .*segments"),
        (lambda: lora_kit.train(model, toy_data(tmp_path / "d.jsonl"), {"lr": 1}), "`output` is a dict"),
    ):
        with pytest.raises(LoraKitError, match=message):
            call()
