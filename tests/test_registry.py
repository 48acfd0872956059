import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from lora_kit import LoraKitError
from lora_kit.plugin import Backbone, hookimpl
from lora_kit.plugin.registry import Registry, registry
from support import COMMAND, base, cli, load


def plugin(*declared):
    return SimpleNamespace(backbones=hookimpl(lambda: list(declared)), load=hookimpl(lambda: None))


def test_list_backbones():
    rows = {row.pop("name"): row for row in json.loads(cli("list-backbones", "--json").out)}
    assert rows.keys() >= {"dream", "llada1", "llada15", "llada2"}
    assert rows["llada15"] == {
        "package": "plugin-llada",
        "version": "0.1.0",
        "hub_id": "GSAI-ML/LLaDA-1.5",
        "mask_token": "<|mdm_mask|>",
    }
    assert "Dream-org/Dream-v0-Instruct-7B" in cli("list-backbones").out


@pytest.mark.parametrize("arguments", [["--help"], ["list-backbones"], ["train", "--help"], ["eval", "--help"]])
def test_help_imports_nothing_heavy(arguments):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], *arguments], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "typer" in imported
    assert not imported & {"torch", "transformers", "peft", "numpy"}


def test_unknown_backbone_lists_the_installed():
    with pytest.raises(LoraKitError, match=r"Did you mean 'dream'.*llada1, llada15, llada2"):
        load(backbone="draem")


def test_backbones_that_share_a_config():
    config = json.loads((base("llada") / "config.json").read_text())
    assert registry().detect(config, "somewhere").backbone.name == "llada1"
    assert registry().detect(config, "GSAI-ML/LLaDA-1.5").backbone.name == "llada15"
    assert load("llada", backbone="llada15").backbone.name == "llada15"


def test_a_name_claimed_twice_is_refused_and_the_rest_work():
    found = Registry()
    found.add(plugin(Backbone(name="same"), Backbone(name="other", model_types=("x",))), "one", "1")
    found.add(plugin(Backbone(name="same"), Backbone(name="third", model_types=("x",))), "two", "1")
    assert [entry.backbone.name for entry in found.installed] == ["other", "third"]
    with pytest.raises(LoraKitError, match="claimed by one and two"):
        found.get("same")
    with pytest.raises(LoraKitError, match="Several plugins claim"):
        found.detect({"model_type": "x"}, "m")
    with pytest.raises(LoraKitError, match="No installed plugin claims"):
        found.detect({"model_type": "y"}, "m")


def test_broken_plugins_are_reported(tmp_path):
    plugins = {
        "raises": ("raise ImportError('no such thing')", ""),
        "future": ("", "Requires-Dist: lora-kit>=99\n"),
        "newhook": ("from lora_kit.plugin import hookimpl\n@hookimpl\ndef load(time_machine): pass", ""),
    }
    for name, (code, requires) in plugins.items():
        (tmp_path / f"{name}.py").write_text(code)
        info = tmp_path / f"{name}-1.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n{requires}")
        (info / "entry_points.txt").write_text(f"[lora_kit]\n{name} = {name}\n")
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    done = subprocess.run([*COMMAND, "list-backbones"], env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "llada2" in done.stdout
    for reason in ("no such thing", "needs lora-kit>=99", "written for another version"):
        assert reason in done.stderr
