"""Situations from public bug reports, on the model that `lora-kit init causal-lm` writes."""

from pathlib import Path

import peft
import pytest
import transformers

import lora_kit
from support import IDS, base, cli, close, copy, edit_json, load, logits
from toy_models import stock_logits

CASES = Path(__file__).parents[1] / "cases"
ROWS = CASES / "sticky-plain/rows.jsonl"
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    return lora_kit.init("causal-lm", tmp_path_factory.mktemp("cases") / "toy")


@pytest.mark.parametrize("case", ["headless", "note-keys", "own-template", "resized", "saved-embeddings"])
def test_adapters_load_as_in_peft(case, toy):
    adapter = CASES / f"adapter-{case}/adapter"
    shown = cli("generate", toy, "--adapter", adapter, "--prompt", "Hi", "--max-new-tokens", 2)
    assert shown.err.count("unsloth_training_method") == (case == "note-keys")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(toy, dtype="float32")
    if case == "resized":
        theirs.resize_token_embeddings(322, mean_resizing=False)
    peft.PeftModel.from_pretrained(theirs.model if case == "headless" else theirs, adapter)
    close(logits(load(toy, adapter=adapter)), stock_logits(theirs, IDS))


@pytest.mark.parametrize("kept", ["*", "chat_template.jinja"])
def test_a_template_beside_an_adapter_is_used(kept, toy, tmp_path):
    adapter = copy(CASES / "adapter-own-template/adapter", tmp_path / "adapter")
    for file in adapter.glob("tokenizer*") if kept != "*" else ():
        file.unlink()
    for options in ((), ("--template", "auto")):
        assert "[user]Hi" in cli("preview", toy, "--data", ROWS, "--adapter", adapter, *options).out
    assert "User: Hi" in cli("preview", toy, "--data", ROWS, "--adapter", adapter, "--tokenizer", toy).out
    model = load(toy)
    model.load_adapter(adapter)
    model.save_adapter(tmp_path / "again")
    adapter.rename(tmp_path / "gone")
    assert "[user]Hi" in cli("preview", tmp_path / "again", "--data", ROWS).out


def test_a_tokenizer_with_no_template_beside_an_adapter_keeps_the_bases(tmp_path):
    model = load("llada2")
    model.add_adapter()
    model.save_adapter(tmp_path)
    template, model.tokenizer.chat_template = model.tokenizer.chat_template, None
    model.tokenizer.save_pretrained(tmp_path)
    assert template and load(tmp_path).tokenizer.chat_template == template


def test_default_targets_say_that_they_leave_experts_alone(toy, tmp_path):
    case = CASES / "fused-experts"
    cli("init", "causal-lm", "--model-config", case / "moe.json", "--output", tmp_path / "moe")
    for number, (model, options, count) in enumerate(
        [
            (tmp_path / "moe", (), 1),
            (base("llada2"), ("--dry-run",), 1),
            (tmp_path / "moe", ("--dry-run", "--targets", "qv"), 0),
            (toy, ("--dry-run",), 0),
        ]
    ):
        shown = cli(
            "train", model, "--data", case / "rows.jsonl", "--output", tmp_path / str(number), "--steps", 1, *options
        )
        assert shown.err.count("--targets all,experts") == count


def test_a_merged_model_has_the_plain_template_and_keeps_it(toy, tmp_path):
    cli("train", toy, "--data", CASES / "merged-plain-template/rows.jsonl", "--output", tmp_path / "run", "--steps", 1)
    cli("merge", tmp_path / "run", "--output", tmp_path / "merged")
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello."}]
    text = transformers.AutoTokenizer.from_pretrained(tmp_path / "merged").apply_chat_template(chat, tokenize=False)
    assert text == "User: Hi\nAssistant: Hello.<|endoftext|>"
    shown = cli("preview", tmp_path / "merged", "--data", ROWS, "--tokenizer", CASES / "sticky-plain/tokenizer")
    assert "User: Hi" in shown.out and "--template auto" in shown.err


@pytest.mark.parametrize(
    "usage", [{"mask_token": None}, {"mask_token": None, "template": "plain"}], ids=["new", "0.1.0"]
)
def test_a_given_tokenizers_template_is_used_on_an_untrained_model(usage, toy, tmp_path):
    assert load(toy).chat.template == "plain" and "template" not in (toy / "lora_kit.json").read_text()
    edit_json(copy(toy, tmp_path / "toy") / "lora_kit.json", usage=usage)
    shown = cli("preview", tmp_path / "toy", "--data", ROWS, "--tokenizer", CASES / "sticky-plain/tokenizer")
    assert "<|turn|>user" in shown.out and "User:" not in shown.out


@pytest.mark.parametrize(
    ("changes", "where"),
    [
        ({"lora_alpha": 0}, "every module"),
        ({"alpha_pattern": {"1.self_attn.q_proj": 0}}, "model.layers.1.self_attn.q_proj, so"),
        ({}, None),
    ],
)
def test_an_alpha_of_zero_is_named(changes, where, toy, tmp_path):
    adapter = copy(CASES / "adapter-note-keys/adapter", tmp_path / "adapter")
    edit_json(adapter / "adapter_config.json", **changes)
    for command in (("merge", "--output", tmp_path / "merged"), ("generate", "--prompt", "Hi", "--max-new-tokens", 1)):
        said = cli(*command, toy, "--adapter", adapter).err
        assert said.count("no effect") == said.count(f"lora_alpha or alpha_pattern is 0 for {where}") == bool(where)
