"""The examples in docs/hooks.md, as one plugin."""

import importlib
import json
import re

import torch
from safetensors.torch import load_file, save_file

import lora_kit
from lora_kit.commands import ReadSettings
from lora_kit.parts import parts_of
from lora_kit.plugin import hookspecs, register
from support import ROOT, cli, close, load, logits, toy_data


def test_every_hook_has_an_example_that_works(plugins, tmp_path, monkeypatch):
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / "docs/hooks.md").read_text(), re.M | re.S)
    (tmp_path / "documented.py").write_text("\n".join(blocks))
    monkeypatch.syspath_prepend(tmp_path)
    register(plugin := importlib.import_module("documented"), "plugin-documented")
    hooks = {name for name, value in vars(hookspecs).items() if hasattr(value, "lora_kit_spec")}
    assert hooks == {name for name, value in vars(plugin).items() if hasattr(value, "lora_kit_impl")}
    cli("check-backbone", "mine")

    folder = lora_kit.init("mine", tmp_path / "toy")
    (tmp_path / "deck.cards").write_text("Sweden => Stockholm\nPeru => Lima\n")
    run = lora_kit.train(folder, [tmp_path / "deck.cards", toy_data(tmp_path / "rows.jsonl", 2)], tmp_path / "run")
    assert run.examples == 4 and (run.output / "last-loss.txt").read_text() == f"{run.metrics[-1]['loss']:.4f}"
    assert run.objective == "MaskTheEnd" and len(run.model.adapter_tensors()) == 2 * 2 * 2
    engine = lora_kit.Engine(run.model)
    engine.add("Hello", decoder="right-to-left", max_new_tokens=3)
    assert [list(update.changes) for update in engine.run()] == [[2], [1], [0]]
    (usual,) = run.model.generate_ids([[5, 6]], max_new_tokens=3)
    assert usual[0] not in run.model.generate_ids([[5, 6]], max_new_tokens=3, banned_token=usual[0])[0]
    assert parts_of(run.model).network.installed.ask("parallel_plan", module=run.model.module).rows == (
        "o_proj",
        "down_proj",
    )
    assert parts_of(run.model).network.kernels.steps.swiglu is plugin.swiglu
    assert (
        lora_kit.train(folder, tmp_path / "deck.cards", tmp_path / "two", config={"laps": 2}, batch_size=2).steps == 2
    )
    assert cli("width", folder).out == "width  64\n"

    sensing = load(folder, processor_options="degrees=true", template="plain")
    cold, warm = lora_kit.Prompts(sensing, [{"prompt": "Coat?", "degrees": n} for n in (3, 30)], ReadSettings())
    assert not torch.allclose(*(states[-1] for states in sensing.hidden([cold.ids, warm.ids])))

    config = json.dumps(json.loads((folder / "config.json").read_text()))
    save_file(load_file(folder / "model.safetensors"), tmp_path / "toy.mine", {"config": config})
    close(logits(load(tmp_path / "toy.mine", tokenizer=folder)), logits(load(folder)), 0)
