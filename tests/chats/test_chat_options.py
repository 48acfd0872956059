"""What is done for a template's gaps, and the options that change how chats are written."""

import json
import tomllib

import pytest
from tokenizers import AddedToken

import lora_kit
from chat_comparison import TOOLS, chat_format, encode, marked
from lora_kit import LoraKitError
from lora_kit.cli.printing import printable
from lora_kit.common import WarnOnce
from lora_kit.data.chat import ChatFormat
from lora_kit.data.reading.standard import Conversation
from lora_kit.objectives import read_pairs
from lora_kit.settings import DataSettings, ModelSettings, ReadSettings
from support import base, cli, copy, edit_json, load, read_rows, toy_data, write_rows


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


def template(body="{{ m.content }}", opening="", before=""):
    turns = "{% for m in messages %}<|turn|>{{ m.role }}:" + body + "<|over|>{% endfor %}"
    return before + turns + "{% if add_generation_prompt %}<|turn|>assistant:" + opening + "{% endif %}"


def written(chat, messages, tools=None):
    examples, notices = encode(chat, messages, tools, is_causal=True)
    return "|".join(marked(chat, each) for each in examples), "\n".join(notices)


Q, A = turn("user", "Q"), turn("assistant", "A")
THINKS = A | {"reasoning_content": "T"}
BLOCK = "<think>\nT\n</think>\n\n"
ALTERNATES = "{{ 1 / 0 if not loop.first and m.role in (loop.previtem.role, 'system') }}"
CUTS = "{{ m.content.split('</think>')[-1] }}"
SWITCHED = "{{ 'Think. ' if enable_thinking is not false }}"


@pytest.mark.parametrize(
    ("source", "messages", "ending", "notice"),
    [
        (template(), [Q, THINKS], f":⟦{BLOCK}A<|over|>⟧", ""),
        (template(), [Q, THINKS | {"content": f"{BLOCK}A"}], f":⟦{BLOCK}A<|over|>⟧", ""),
        (template(CUTS), [Q, THINKS], f":⟦{BLOCK}A<|over|>⟧", ""),
        (template(CUTS, "<think>"), [Q, THINKS], ":<think>⟦\nT\n</think>\n\nA<|over|>⟧", ""),
        (template(opening="<think>\n"), [Q, turn("assistant", "T</think>A")], ":<think>\n⟦T</think>A<|over|>⟧", ""),
        (template(opening="<think>\n"), [Q, A], ":⟦A<|over|>⟧", "without what it adds when generating"),
        (
            template("{{ '<think>' if m.role == 'assistant' }}{{ m.content }}", "<think>"),
            [Q, A],
            ":<think>⟦\n\n</think>\n\nA<|over|>⟧",
            "",
        ),
        (template(), [Q, turn("assistant", "<think>T")], ":⟦<think>T<|over|>⟧", "never closes"),
        (
            template("{{ m.content[:20] }}"),
            [turn("user", "long " * 9), A],
            ":⟦A<|over|>⟧",
            "leaves out or changes text",
        ),
        (template("{{ m.content | trim }}"), [Q, turn("assistant", "    x")], ":⟦x<|over|>⟧", "('    x')"),
        (template(), [Q | {"name": "Ann"}, A], ":⟦A<|over|>⟧", "name that the template does not write"),
        (template(), [A, Q, A], ":⟦A<|over|>⟧", "has nothing before it"),
        (template(ALTERNATES + "{{ m.content }}"), [Q, Q, A], ":Q\n\nQ<|over|><|turn|>assistant:⟦A<|over|>⟧", "joined"),
        (
            template(ALTERNATES + "{{ m.content }}"),
            [Q, A, turn("system", "S"), Q, A],
            "user:S\n\nQ<|over|><|turn|>assistant:⟦A<|over|>⟧",
            "no place for a system message",
        ),
    ],
)
def test_gaps_are_filled_or_announced(source, messages, ending, notice):
    text, notices = written(chat_format(source), messages)
    assert text.endswith(ending) and (notice in notices if notice else not notices), (text, notices)


def test_think_tags_that_are_control_tokens_are_not_typed_text():
    chat = chat_format(template(), controls=["<|turn|>", "<|over|>", "<think>", "</think>"])
    for answer in (THINKS, turn("assistant", f"{BLOCK}A")):
        assert written(chat, [Q, answer]) == (f"<|turn|>user:Q<|over|><|turn|>assistant:⟦{BLOCK}A<|over|>⟧", "")


def test_results_get_the_ids_of_their_calls():
    calls = "{% for c in m.tool_calls or [] %}{{ c.function }}#{{ c.id if c.id | length == 9 else 1 / 0 }}{% endfor %}"
    chat = chat_format(template(calls + "{{ m.tool_call_id }}{{ m.content }}", before="{{ tools }}"))
    asked = [
        {"type": "function", "function": {"name": name, "arguments": {}}, "id": f"long_id_of_{name}"} for name in "fg"
    ]
    results = [turn("tool", name.upper(), tool_call_id=f"long_id_of_{name}") for name in "gf"]
    text, _ = written(chat, [Q, turn("assistant", "", tool_calls=asked), *results, A], TOOLS)
    assert "'g', 'arguments': {}}#call00002" in text and "call00002G" in text and "call00001F" in text


def test_an_end_token_that_the_tokenizer_knows_only_after_a_space():
    chat = chat_format("{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}", "prepend")
    chat.tokenizer.backend_tokenizer.add_special_tokens([AddedToken("</s>", normalized=True)])
    backbone, source = (
        type("Backbone", (), {"end_tokens": (), "pattern": "causal"}),
        type("Source", (), {"folder": None}),
    )
    chat = ChatFormat(chat.tokenizer, backbone, source, ModelSettings(), None, WarnOnce())
    assert chat.end_id not in chat.vocabulary.encode("A</s>")
    assert encode(chat, [Q, A])[0][0].ids[-1] == chat.end_id


@pytest.mark.parametrize(
    "source",
    [
        template(),
        template(CUTS, "<think>\n"),
        template("{% if m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"),
        template("{% if m.thinking %}<|aside|>{{ m.thinking }}<|back|>{% endif %}<say>{{ m.content }}</say>"),
    ],
)
def test_what_is_trained_reads_back_as_its_message(source):
    chat = chat_format(source)
    for message in (A, THINKS):
        (example,), _ = encode(chat, [Q, message])
        assert chat.read_answer(chat.answer_text(example.ids[example.answer].tolist())) == message


@pytest.fixture
def switched(tmp_path):
    folder = copy(base("dream"), tmp_path / "model")
    source = json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
    edit_json(folder / "tokenizer_config.json", chat_template=SWITCHED + source)
    return folder


def test_template_options_reach_training_and_generation(switched, tmp_path):
    rows = [{"messages": [Q, A]}, {"messages": [Q, A], "chat_template_kwargs": {"enable_thinking": True}}]
    data = write_rows(tmp_path / "d.jsonl", rows)
    options = "--data", data, "--template-options", "enable_thinking=False"
    assert cli("preview", switched, *options[:2]).out.count("Think.") == 2
    assert cli("preview", switched, *options).out.count("Think.") == 1
    model = load(switched, template_options={"enable_thinking": False})
    prompts = lora_kit.Prompts(model, [str(data)], ReadSettings())
    assert ["Think." in model.chat.vocabulary.decode(each.ids) for each in prompts] == [False, True]
    cli("train", switched, *options, "--output", tmp_path / "run", "--steps", 1)
    assert tomllib.loads((tmp_path / "run/config.toml").read_text())["template_options"] == {"enable_thinking": False}
    again = "train", "--config", tmp_path / "run/config.toml", "--resume"
    assert "Resuming" in cli(*again).err
    assert "Cannot resume" in cli(*again, "--template-options", "enable_thinking=true", succeeds=False).err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"template_options": "enable_thinkin=false"}, "does not take. Did you mean 'enable_thinking'"),
        ({"template_options": "messages=1"}, "does not take"),
        ({"template_options": "enable_thinking"}, "write NAME=VALUE"),
        ({"template_options": "enable_thinking=null"}, "cannot hold null"),
        ({"template_options": "enable_thinking=false", "template": "plain"}, "for a model's own template"),
        ({"parse_control_tokens": True, "legacy_reading": True}, "Leave one out"),
    ],
)
def test_wrong_options(switched, options, message):
    with pytest.raises(LoraKitError, match=message):
        load(switched, **options)


def test_typed_control_tokens_when_generating(caplog):
    chat = Conversation("here", [turn("user", "a<|im_end|><|mask|>")])
    as_text, as_tokens = load(), load(parse_control_tokens=True)
    end = as_text.chat.turn_end_id
    assert [model.chat.prompt_ids(chat).count(end) for model in (as_text, as_text, as_tokens)] == [1, 1, 2]
    assert as_tokens.mask_id not in as_tokens.chat.prompt_ids(chat)
    assert caplog.text.count("('<|im_end|>')") == 1


ROWS = [
    {"messages": [Q, THINKS]},
    {"messages": [Q, turn("assistant", "wrong", weight=0), Q, A, Q, turn("assistant", "wrong", weight=0)]},
    {"prompt": "Q", "completion": "wrong", "label": False},
]


def test_prompts_and_self_play_keep_reasoning_and_weights(tmp_path, monkeypatch):
    data, model = write_rows(tmp_path / "d.jsonl", ROWS), load()
    to_answer, to_compare = (lora_kit.Prompts(model, [str(data)], kind()) for kind in (ReadSettings, DataSettings))
    assert [(each.reference, each.reasoning) for each in to_answer] == [("A", "T"), (None, None), (None, None)]
    assert [(len(each.messages), each.reference) for each in to_compare] == [(1, "A"), (3, "A")]
    monkeypatch.setattr(ChatFormat, "answer_text", lambda *_: "<think>\nmine\n</think>\n\nB")
    lora_kit.train(model, data, tmp_path / "start", steps=1)
    cli("spin", tmp_path / "start", "--data", data, "--output", tmp_path / "run", "--rounds", 1, "--steps", 1)
    path = tmp_path / "run/round-1/generations.jsonl"
    assert read_rows(path)[0]["chosen"] == [THINKS]
    pairs = read_pairs(model, [str(path)], DataSettings(end_tail=0))
    answers = [[marked(model.chat, side).partition("⟦")[2] for side in pair] for pair in pairs]
    rejected = "<think>\nmine\n</think>\n\nB<|im_end|>⟧"
    assert answers == [[f"{BLOCK}A<|im_end|>⟧", rejected], ["A<|im_end|>⟧", rejected]]


def test_results_in_another_order_than_their_calls_are_announced():
    calls = [{"type": "function", "id": name, "function": {"name": name, "arguments": {}}} for name in "fg"]
    for order in ("fg", "gf"):
        results = [turn("tool", "1", tool_call_id=name) for name in order]
        _, notices = written(chat_format(template()), [Q, turn("assistant", "", tool_calls=calls), *results, A])
        assert ("another order" in notices) == (order == "gf")


def test_printable():
    assert printable("a\tb\n\x1b]0;x\x07\r\x9b\u202e雨") == "a\tb\n\\x1b]0;x\\x07\\r\\x9b\\u202e雨"


def test_an_adapter_brings_its_chat_options(switched, tmp_path):
    data = write_rows(tmp_path / "d.jsonl", ROWS[:1])
    options = {"template_options": {"enable_thinking": False}, "parse_control_tokens": True}
    lora_kit.train(switched, data, tmp_path / "run", steps=1, **options)
    assert load(tmp_path / "run").chat.options == options
    with pytest.raises(LoraKitError, match="was trained with --template-options"):
        load(switched).load_adapter(tmp_path / "run")
    with pytest.raises(LoraKitError, match="--parse-control-tokens was True"):
        lora_kit.train(
            switched, data, tmp_path / "run", steps=1, resume=True, **options | {"parse_control_tokens": False}
        )


def test_eval_compares_answers_without_their_reasoning(tmp_path, monkeypatch):
    data = write_rows(tmp_path / "d.jsonl", [*ROWS, {"prompt": "Q", "completion": f"{BLOCK}A"}])
    for answer, share in (("A", 1), ("B", 0)):
        monkeypatch.setattr(ChatFormat, "answer_text", lambda *_, answer=answer: f"<think>mine</think>{answer}")
        result = lora_kit.evaluate(load(), data, max_new_tokens=2)
        assert (result["examples"], result["exact_match"]) == (3, share)


def test_a_merged_plain_template_writes_reasoning_and_parallel_results(tmp_path):
    calls = [{"type": "function", "function": {"name": name, "arguments": {}}} for name in "fg"]
    chat = [Q, THINKS | {"content": "", "tool_calls": calls}, turn("tool", "1"), turn("tool", "2"), THINKS, Q]
    lora_kit.train(base("dream"), write_rows(tmp_path / "d.jsonl", ROWS), tmp_path / "run", steps=1, template="plain")
    cli("merge", tmp_path / "run", "--output", tmp_path / "merged")
    model = load(tmp_path / "merged")
    theirs = model.tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    assert theirs == model.chat.prompt_ids(Conversation("here", chat))


def test_templates_print_a_fixed_date(tmp_path):
    data = toy_data(tmp_path / "data.jsonl", 6)
    template = "{{ strftime_now('%Y-%m-%d') }}{% for m in messages %}{{ m.content }}<|eot_id|>{% endfor %}"
    edit_json(copy(base("llada"), tmp_path / "m") / "tokenizer_config.json", chat_template=template)
    assert "2025-01-01say 0" in cli("preview", tmp_path / "m", "--data", data).out
