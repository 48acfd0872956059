"""From conversations to token ids with an answer mask."""

import dataclasses
import itertools
import json

import pytest

from lora_kit import LoraKitError
from lora_kit.data import prepare
from lora_kit.data.reading.standard import Conversation
from lora_kit.model.loading import resolve
from lora_kit.parts import parts_of
from lora_kit.settings import DataSettings, ModelSettings
from support import FAMILIES, base, cli, copy, edit_json, load, shared, toy_data, write_rows

CHAT = [
    {"role": role, "content": text}
    for role, text in zip(["user", "assistant"] * 2, ["Q1", "A1", "Q2", "A2"], strict=True)
]
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
TOOL_CHAT = [
    CHAT[0],
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "R"},
    CHAT[3],
]


def spans(model, messages, tools=None, text=None, **changes):
    """Each example's text, cut where supervision starts or stops."""
    encoder = dataclasses.replace(parts_of(model).encoder(DataSettings(end_tail=0)), **changes)
    return [
        [
            model.chat.vocabulary.decode(i for i, _ in run)
            for _, run in itertools.groupby(zip(e.ids, e.answer, strict=True), lambda p: p[1])
        ]
        for e in encoder.encode(Conversation("here", messages, tools, text))
    ]


def test_each_turn_is_an_example_for_diffusion_and_one_example_has_all_for_a_causal_model():
    model = load()
    first, second = (
        "<|im_start|>user\nQ1<|im_end|>\n<|im_start|>assistant\n",
        "\n<|im_start|>user\nQ2<|im_end|>\n<|im_start|>assistant\n",
    )
    assert spans(model, CHAT) == [[first, "A1<|im_end|>"], [f"{first}A1<|im_end|>{second}", "A2<|im_end|>"]]
    assert spans(model, CHAT, is_causal=True, has_tail=False) == [[first, "A1<|im_end|>", second, "A2<|im_end|>"]]


def test_other_templates_and_plain_text():
    assert spans(load(template="plain"), CHAT[:2]) == [["User: Q1\nAssistant:", " A1<|endoftext|>"]]
    assert spans(load(template="raw"), CHAT[:2]) == [["Q1", "A1<|endoftext|>"]]
    assert spans(load(), [], text="Just text") == [["Just text<|endoftext|>"]]


@pytest.mark.parametrize(
    ("name", "family", "header", "end"),
    [
        (None, "dream", "<|im_start|>assistant\n", "<|im_end|>"),  # the toys' own templates have the real ones' quirks
        (None, "llada", "<|start_header_id|>assistant<|end_header_id|>\n\n", "<|eot_id|>"),
        (None, "llada2", "<role>ASSISTANT</role>", "<|role_end|>"),
        ("Dream-v0-Instruct-7B", None, "<|im_start|>assistant\n", "<|im_end|>"),
        ("LLaDA-8B-Instruct", "llada", "<|start_header_id|>assistant<|end_header_id|>\n\n", "<|eot_id|>"),
        ("LLaDA-1.5", "llada", "<|start_header_id|>assistant<|end_header_id|>\n\n", "<|eot_id|>"),
        ("LLaDA2.0-mini", "llada2", "<role>ASSISTANT</role>", "<|role_end|>"),
        ("LLaDA-8B-Base", "llada2", "<|start_header_id|>assistant<|end_header_id|>\n\n", "<|endoftext|>"),  # no headers
    ],
)
def test_real_templates(name, family, header, end, tmp_path):
    folder = shared(f"hub/{name}") if name else base(family)
    if name and family:
        template = json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
        folder = copy(base(family), tmp_path / "model")
        edit_json(folder / "tokenizer_config.json", chat_template=template)
    model = resolve(folder, ModelSettings()).meta_model()
    found = spans(model, CHAT, block_size=1)
    assert [answer for _, answer in found] == [f"A1{end}", f"A2{end}"]
    assert [prompt.count(header) for prompt, _ in found] == [1, 2] and all(p.endswith(header) for p, _ in found)
    (_, call), (prompt, _) = spans(
        model, TOOL_CHAT, [{"type": "function", "function": {"name": "adder"}}], block_size=1
    )
    assert call == f'<tool_call>\n{{"name": "add", "arguments": {{"a": 1}}}}\n</tool_call>{end}'
    assert "adder" in prompt and "<tool_response>\nR\n</tool_response>" in prompt
    if not family:
        assert (len(model.tokenizer), model.mask_id, model.chat.end_id) == (151_667, 151_666, 151_643)
        assert model.chat.vocabulary.encode_text("Hello world 123") == [9707, 1879, 220, 16, 17, 18]


@pytest.mark.parametrize("family", FAMILIES)
def test_typed_control_tokens_stay_text(family):
    model = load(family)
    typed = " ".join(token.content for token in model.tokenizer.added_tokens_decoder.values()) + " \ufdd00\ufdd1 [red]"
    encoder, controls = parts_of(model).encoder(DataSettings(end_tail=0)), model.chat.vocabulary.control_ids
    encoder = dataclasses.replace(encoder, block_size=1)
    (clean,), (dirty,) = (
        encoder.encode(Conversation("here", [{**CHAT[0], "content": text}, {**CHAT[1], "content": text}]))
        for text in ("x", typed)
    )
    assert [i for i in dirty.ids if i in controls] == [i for i in clean.ids if i in controls]
    assert model.chat.answer_text(dirty.ids[dirty.answer].tolist()) == typed


def preview(family, data, *options):
    done = cli("preview", base(family), "--data", data, "--json", *options)
    return [json.loads(line) for line in done.out.splitlines()], done.err


def test_tails(tmp_path):
    examples, _ = preview("dream", toy_data(tmp_path / "all.jsonl", 60))
    assert {row["ids"].count(300) for row in examples} == set(range(1, 9))
    assert all(row["answer"][-1] and not row["answer"][0] for row in examples)
    assert preview("dream", toy_data(tmp_path / "one.jsonl", 1))[0] == examples[:1]
    assert {len(row["ids"]) % 32 for row in preview("llada2", tmp_path / "all.jsonl")[0]} == {0}
    assert {len(row["ids"]) % 7 for row in preview("llada2", tmp_path / "all.jsonl", "--block-size", 7)[0]} == {0}


def test_overlong_examples(tmp_path):
    rows = [{"prompt": "q" * a, "completion": "z" * b} for a, b in [(1, 1), (1, 90), (90, 1)]]
    arguments = "dream", write_rows(tmp_path / "d.jsonl", rows), "--max-length", 40
    for _ in ("made", "cached"):
        examples, said = preview(*arguments)
        assert len(examples) == 1 and "Dropped 2" in said and "d.jsonl, line 2" in said
    examples, said = preview(*arguments, "--overlong", "truncate")
    assert len(examples) == 2 and len(examples[1]["ids"]) == 40 and "Truncated 1" in said and "no answer left" in said
    assert examples[1]["ids"][-1] == examples[1]["ids"][-2] != 300
    refused = cli("preview", base("dream"), "--data", *arguments[1:], "--overlong", "error", succeeds=False)
    assert "line 2 has" in refused.err


def test_examples_are_cached_by_content_and_made_again_if_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("LORA_KIT_CACHE", str(tmp_path / "cache"))
    made, tokenise = [], prepare._tokenise
    monkeypatch.setattr(prepare, "_tokenise", lambda *arguments: made.append(1) or tokenise(*arguments))
    data = toy_data(tmp_path / "d.jsonl")
    first = preview("dream", data)[0]
    assert preview("dream", data)[0] == first and len(made) == 1
    next(tmp_path.glob("cache/examples/*/tokens.bin")).write_bytes(b"")
    assert preview("dream", data)[0] == first and len(made) == 2
    assert len(preview("dream", toy_data(data, 5))[0]) == 5


def test_preview_prints_text_as_it_is(tmp_path):
    data = write_rows(tmp_path / "d.jsonl", [{"prompt": "[/bold]", "completion": "\x1b[31m[red]x"}, {"prompt": "p"}])
    assert "line 2" in cli("preview", base("dream"), "--data", data, succeeds=False).err
    shown = cli("preview", base("dream"), "--data", data, "--skip-bad-rows")
    assert "[/bold]" in shown.out and "⟦\\x1b[31m[red]x<|im_end|>" in shown.out and "median" in shown.out
    assert "Skipped 1" in shown.err


def test_a_mask_token_that_text_uses_is_refused():
    with pytest.raises(LoraKitError, match="tokenises to the mask token"):
        spans(load(mask_token="Q"), CHAT)
