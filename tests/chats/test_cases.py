"""The inputs in tests/cases, whose READMEs say what is right."""

import json
import re
import shutil

import pytest

from chat_comparison import marked
from lora_kit.model.loading import resolve
from lora_kit.objectives import read_pairs
from lora_kit.settings import DataSettings, ModelSettings
from support import ROOT, cli, copy, load, read_rows

CASES = ROOT / "tests/cases"
END = "<|endoftext|>"
CALL = '<tool_call>\n{"name": "price", "arguments": {"item": "tea"}}\n</tool_call>'
FUNCTION = '{"name": "price", "arguments": {"item": "tea"}}'


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cases") / "model"
    cli("init", "causal-lm", "--output", folder)
    return folder


def own_template(name):
    return (
        {"tokenizer": CASES / name / "tokenizer", "template": "auto"} if (CASES / name / "tokenizer").exists() else {}
    )


def preview(model, name, *options):
    flags = [word for key, value in own_template(name).items() for word in (f"--{key}", value)]
    return cli("preview", model, "--data", CASES / name / "rows.jsonl", *flags, *options)


def examples(shown):
    return re.findall(r"⟦supervised⟧\n(.*?)\n\n(?=--- Example|\d+ examples)", shown.out, re.DOTALL)


def turn(role, text):
    return f"<|turn|>{role}\n{text}<|over|>"


def answer(text, lead=""):
    return f"<|turn|>assistant\n{lead}⟦{text}<|over|>⟧"


@pytest.mark.parametrize(
    ("name", "text", "notice"),
    [
        ("bad-label", f"User: 2+2?\nAssistant:⟦ 4{END}⟧", "Left out 1 rows whose 'label'.*line 2.*--ignore-columns"),
        (
            "context-dropped",
            f"User: How many cats?\n\nCREATE TABLE cats (name TEXT)\nAssistant:⟦ SELECT COUNT(*) FROM cats{END}⟧",
            None,
        ),
        ("message-tree", f"User: What is fog?\nAssistant:⟦ Low cloud.{END}⟧", None),
        ("moving-system", f"<|turn|>Be brief. / Hi<|over|>⟦ Hello.{END}⟧", None),
        ("no-generation-prompt", turn("user", "Hi") + answer("Hello."), None),
        ("no-system-role", turn("user", "Be brief.\n\nHi") + answer("Hello."), "no place for a system message"),
        (
            "other-chat-layouts",
            f"User: Price of tea?\nAssistant:⟦ {CALL}{END}⟧\nUser: <tool_response>\n3\n</tool_response>\n"
            f"Assistant:⟦ It is 3.{END}⟧",
            None,
        ),
        (
            "text-then-call",
            "User: How far is Lyon from Turin?\nAssistant:⟦ Let me look.\n<tool_call>\n"
            '{"name": "distance", "arguments": {"from": "Lyon", "to": "Turin"}}'
            f"\n</tool_call>{END}⟧\nUser: <tool_response>\n312\n</tool_response>\nAssistant:⟦ 312 km.{END}⟧",
            None,
        ),
        (
            "parallel-calls",
            turn("user", "Tea and jam?")
            + answer(f"{CALL}\n{CALL.replace('tea', 'jam')}")
            + turn("user", "<tool_response>\n3\n</tool_response>\n<tool_response>\n5\n</tool_response>")
            + answer("8 in all."),
            "written in <tool_call> tags",
        ),
        ("parts-only-template", turn("user", "Hi") + answer("Hello."), None),
        ("parts-value", f"User: Hi\nAssistant:⟦ Hello.{END}⟧", None),
        ("preformatted-text", f"Q⟦: Hi\nA: Hello.\\{END}{END}⟧", "typed control token.*--parse-control-tokens"),
        ("reasoning-field", turn("user", "2+2?") + answer("<think>Two pairs.</think>4"), None),
        ("sentencepiece-space", " user: Is it wet?.assistant:⟦ Yes</s>⟧", None),
        ("template-drops-text", turn("user", "3x4?") + answer("<think>Three fours.</think>12"), None),
        ("think-doubled", turn("user", "2+2?") + answer("Two pairs.\n</think>\n\n4", "<think>\n"), None),
        ("think-unclosed", turn("user", "Sky colour?") + answer("</think>Blue.", "<think>"), None),
        ("tool-json-shapes", f"User: Price of tea?\nAssistant:⟦ {CALL}{END}⟧", None),
        ("turn-weight", f"User: 2+2?\nAssistant: 5{END}\nUser: Sure?\nAssistant:⟦ Sorry, 4.{END}⟧", None),
    ],
)
def test_what_is_trained_and_announced(model, name, text, notice):
    for _ in ("made", "cached"):
        shown = preview(model, name)
        assert examples(shown) == [text]
        assert len(re.findall(notice, shown.err)) == 1 if notice else " rows " not in shown.err


def test_sentencepiece_space(model):
    chat = load(model, **own_template("sentencepiece-space"))
    (row,) = read_rows(CASES / "sentencepiece-space/rows.jsonl")
    example = json.loads(preview(model, "sentencepiece-space", "--json").out)
    assert example["ids"] == chat.tokenizer.apply_chat_template(row["messages"])["input_ids"]
    assert chat.tokenizer.convert_ids_to_tokens(example["ids"][example["answer"].index(1)]) == "▁Y"


def test_preformatted_text_can_be_taken_as_tokens(model):
    shown = preview(model, "preformatted-text", "--parse-control-tokens")
    assert examples(shown) == [f"Q⟦: Hi\nA: Hello.{END}⟧"] and "typed" not in shown.err


def test_no_generation_prompt_still_opens_the_turn_when_generating(model):
    chat = load(model, **own_template("no-generation-prompt")).chat
    assert chat.render([{"role": "user", "content": "Hi"}], None, "", True).endswith("<|over|><|turn|>assistant\n")


def test_tool_call_id(model):
    (text,) = examples(preview(model, "tool-call-id"))
    assert text.endswith(answer(f"call00001 {FUNCTION}"))


def test_tool_call_refused(model):
    (text,) = examples(preview(model, "tool-call-refused"))
    assert text.endswith(f"<|turn|>assistant\n⟦{FUNCTION}<|wait|>⟧" + turn("tool", "3") + answer("It is 3."))
    loaded = load(model, **own_template("tool-call-refused"))
    assert set(loaded.tokenizer.convert_ids_to_tokens(list(loaded.stop_ids))) == {END, "<|over|>", "<|wait|>"}


def test_stop_tokens(model, tmp_path):
    folder = copy(model, tmp_path / "model")
    shutil.copytree(CASES / "stop-tokens/tokenizer", folder, dirs_exist_ok=True)
    shutil.copy(CASES / "stop-tokens/generation_config.json", folder)
    (folder / "lora_kit.json").unlink(missing_ok=True)
    assert examples(cli("preview", folder, "--data", CASES / "stop-tokens/rows.jsonl")) == [
        "<|ask|>Hi<|say|>⟦Hello.<|ask|>⟧"
    ]
    assert load(folder).chat.stop_ids == {256, 257}
    (folder / "generation_config.json").write_text('{"eos_token_id": "x"}')
    assert (
        "eos_token_id is neither"
        in cli("preview", folder, "--data", CASES / "stop-tokens/rows.jsonl", succeeds=False).err
    )


@pytest.mark.parametrize(
    ("name", "columns"),
    [
        ("nested-preference", ""),
        ("nested-preference", "chosen=preferred_output,rejected=non_preferred_output"),
        ("nested-preference", "prompt=input.messages,chosen=preferred_output[0].content"),
        ("transcript-pairs", ""),
    ],
)
def test_preferences(model, name, columns, tmp_path):
    data, meta_model = CASES / name / "rows.jsonl", resolve(model, ModelSettings()).meta_model()
    (pair,) = read_pairs(meta_model, [str(data)], DataSettings(columns=columns))
    wanted = [f"User: Name a fruit.\nAssistant:⟦ A {thing}.{END}⟧" for thing in ("pear", "brick")]
    assert [marked(meta_model.chat, side) for side in pair] == wanted
    cli("dpo", model, "--data", data, "--output", tmp_path / "run", "--steps", 1, "--columns", columns)
