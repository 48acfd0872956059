"""Models from the Hub, and from its cache when offline."""

import json
import shutil

import huggingface_hub
import pytest

from lora_kit import LoraKitError
from lora_kit.model.loading import resolve
from lora_kit.settings import ModelSettings
from lora_kit.sources import hub
from support import (
    base,
    close,
    copy,
    load,
    load_adapted,
    logits,
)


def test_hub_weights_come_on_demand_from_the_same_commit(monkeypatch, tmp_path):
    folder, asked = copy(base("llada2"), tmp_path / "abc123"), []
    monkeypatch.setattr(hub, "_download", lambda *request: asked.append(request) or folder)
    model_spec = resolve("llada2", ModelSettings(revision="v2"))
    model_spec.meta_model()
    assert [request[:2] for request in asked] == [("inclusionAI/LLaDA2.0-mini", "v2")]
    model_spec.load()
    assert asked[1][1:] == ("abc123", [f"model-0000{n}-of-00002.safetensors" for n in (1, 2)])


COMMIT = "c" * 40


@pytest.fixture
def cached(monkeypatch, tmp_path):
    """Puts a folder in the Hub's cache, less some of the files that its repository lists. The client is offline."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)

    def cache(name, folder, without=()):
        root = tmp_path / "cache" / f"models--{name.replace('/', '--')}"
        snapshot = shutil.copytree(folder, root / "snapshots" / COMMIT, ignore=lambda *_: without)
        files = {file: {"size": 1, "blob_id": "0"} for file in (*without, *(path.name for path in snapshot.iterdir()))}
        tree = json.dumps({"format_version": 1, "files": files})
        for path, text in ((root / "refs/main", COMMIT), (root / f"trees/{COMMIT}.json", tree)):
            path.parent.mkdir()
            path.write_text(text)
        return name

    return cache


@pytest.mark.parametrize("revision", [None, COMMIT])
def test_offline_a_cached_model_needs_no_licence(revision, cached, caplog):
    model = load(cached("makers/dream", base("dream"), ("LICENSE", "modeling_dream.py")), revision=revision)
    close(logits(model), logits(load()), 0)
    assert model.source.revision == COMMIT and "without LICENSE, modeling_dream.py" in caplog.text


@pytest.mark.parametrize("file", ["chat_template.jinja", "lora_kit.json", "model-00002-of-00002.safetensors"])
def test_offline_a_file_that_matters_is_missed(file, cached):
    with pytest.raises(LoraKitError, match="Hub did not supply" if "safetensors" in file else f"lacks {file}"):
        load(cached("makers/llada2", base("llada2"), ("LICENSE", file)))


def test_a_folder_with_the_owners_name_hides_no_hub_id(cached, tmp_path, caplog):
    (tmp_path / "makers/mine").mkdir(parents=True)
    name, adapter = cached("makers/dream", base("dream")), cached("makers/tuned", base("dream").with_name("adapter"))
    close(logits(load(name, adapter=adapter, tokenizer=name)), logits(load_adapted("dream")), 0)
    with pytest.raises(LoraKitError, match="makers/mien is not a local folder"):
        load("makers/mien")
    assert "Did you mean 'mine'?" in caplog.text and caplog.text.count("no file or folder makers/dream") == 1
