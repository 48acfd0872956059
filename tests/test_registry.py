import json
import subprocess
import sys
from importlib import metadata

import pytest

import lora_kit
from lora_kit import LoraKitError
from lora_kit.plugin import Backbone, find_backbone, installed_backbones, register, unregister
from lora_kit.plugin.registry import _BUILTIN, registry
from support import COMMAND, base, cli, install, load, plugin_of, toy_data


def test_list_backbones():
    rows = {row.pop("name"): row for row in json.loads(cli("list-backbones", "--json").out)}
    assert rows.keys() >= {"dream", "llada1", "llada15", "llada2"}
    assert rows["llada15"] == {
        "package": "plugin-llada",
        "version": metadata.version("lora-kit"),
        "hub_id": "GSAI-ML/LLaDA-1.5",
        "mask_token": "<|mdm_mask|>",
    }
    assert "Dream-org/Dream-v0-Instruct-7B" in cli("list-backbones").out


@pytest.mark.parametrize(
    "arguments",
    [["--help"], ["list-backbones"], *([name, "--help"] for name in ("train", "eval", "spin", "serve", "benchmark"))],
)
def test_help_imports_nothing_heavy(arguments):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], *arguments], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "typer" in imported
    assert not imported & {"torch", "transformers", "peft", "numpy", "fastapi", "uvicorn", "lm_eval"}


def test_unknown_backbone_lists_the_installed():
    with pytest.raises(LoraKitError, match=r"Did you mean 'dream'.*llada1, llada15, llada2"):
        load(backbone="draem")


def test_backbones_that_share_a_config():
    config = json.loads((base("llada") / "config.json").read_text())
    assert registry().detect(config, "somewhere").backbone.name == "llada1"
    assert registry().detect(config, "GSAI-ML/LLaDA-1.5").backbone.name == "llada15"
    assert load("llada", backbone="llada15").backbone.name == "llada15"


def test_a_name_claimed_twice_is_refused_and_the_rest_work(plugins):
    for package, own in (("one", "other"), ("two", "third")):
        register(plugin_of(Backbone(name="same"), Backbone(name=own, model_types=("x",)), load=lambda: None), package)
    assert {entry.backbone.name for entry in installed_backbones()} & {"same", "other", "third"} == {"other", "third"}
    with pytest.raises(LoraKitError, match="claimed by one and two"):
        find_backbone("same")
    with pytest.raises(LoraKitError, match="Several plugins claim"):
        registry().detect({"model_type": "x"}, "m")
    with pytest.raises(LoraKitError, match="No installed plugin claims"):
        registry().detect({"model_type": "y"}, "m")
    unregister("two")
    assert find_backbone("same").package == "one"


def test_broken_plugins_are_reported(tmp_path):
    opening = "from lora_kit.plugin import *\n"
    plugins = {
        "raises": ("raise ImportError('no such thing')", ""),
        "future": ("", "Requires-Dist: lora-kit>=99\n"),
        "newargument": (f"{opening}@hookimpl\ndef load(time_machine): pass", ""),
        "newhook": (f"{opening}@hookimpl\ndef teleport(): pass", ""),
        "optional": (f"{opening}@hookimpl(optionalhook=True)\ndef teleport(): pass", ""),
    }
    for name, (code, requires) in plugins.items():
        (tmp_path / f"{name}.py").write_text(code)
        environment = install(tmp_path, name, name, requires)
    done = subprocess.run([*COMMAND, "list-backbones"], env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "llada2" in done.stdout and "plugin optional" not in done.stderr
    for reason in ("no such thing", "needs lora-kit>=99", "newargument was written for", "newhook was written for"):
        assert reason in done.stderr


def test_plugins_are_switched_off_by_name(plugins, monkeypatch):
    monkeypatch.setenv("LORA_KIT_DISABLE_PLUGINS", "plugin-dream, preference,retreival")
    registry.cache_clear()
    listed = cli("list-backbones")
    assert "dream" not in listed.out and "llada2" in listed.out and "Did you mean 'retrieval'" in listed.err
    assert "No such command" in cli("dpo", succeeds=False).err and "check-backbone" in cli("--help").out
    unregister("llada2")
    with pytest.raises(LoraKitError, match="No installed plugin claims"):
        load("llada2")
    with pytest.raises(LoraKitError, match="no plugin 'llada2'"):
        unregister("llada2")


def test_the_kernel_trains_without_the_built_in_plugins(plugins, monkeypatch, tmp_path):
    monkeypatch.setenv("LORA_KIT_DISABLE_PLUGINS", _BUILTIN)
    registry.cache_clear()
    arguments = base("dream"), toy_data(tmp_path / "rows.jsonl", 2), tmp_path / "run"
    for options, message in (
        ({"show_answers": 1}, "--show-answers needs"),
        ({"report_to": "wandb"}, "--report-to"),
        ({"compile": True}, "--compile needs"),
    ):
        with pytest.raises(LoraKitError, match=message):
            lora_kit.train(*arguments, **options)
    with pytest.raises(LoraKitError, match="switch on a plugin that reads its layout"):
        lora_kit.train(arguments[0], [{"instruction": "Say it", "output": "Yes"}], arguments[2])
    run = lora_kit.train(*arguments)
    assert run.examples == 2 and not (run.output / "README.md").exists() and not run.estimated_memory
    bare = lora_kit.load(run.output).generate_ids([[5, 6]], max_new_tokens=4), run.metrics[0]["loss"]
    monkeypatch.delenv("LORA_KIT_DISABLE_PLUGINS")
    registry.cache_clear()
    run = lora_kit.train(*arguments, overwrite=True)
    assert bare == (run.model.generate_ids([[5, 6]], max_new_tokens=4), run.metrics[0]["loss"])
