"""Every layout gives the same messages, and a row that is wrong or ambiguous says where."""

import json
import random

import pytest

from lora_kit.builtin.readers.fields import LAYOUT_COLUMNS
from lora_kit.commands import Reader, Row, RowError
from lora_kit.settings import ReadSettings
from standard_rows import parse_chat, to_conversation, to_preference, to_prompt
from support import shared


def turn(role, content):
    return {"role": role, "content": content}


def sharegpt(speaker, value):
    return {"from": speaker, "value": value}


def row(fields, **options):
    return Row("a.jsonl, line 3", fields, **options)


S, Q, A, B = turn("system", "S"), turn("user", "Q"), turn("assistant", "A"), turn("assistant", "B")


@pytest.mark.parametrize(
    ("fields", "messages"),
    [
        ({"messages": [S, Q, A], "id": 4, "text": "rendered"}, [S, Q, A]),
        ({"messages": json.dumps([Q, A]), "system": "S"}, [S, Q, A]),
        ({"messages": [{"Role": " USER ", "Content ": [{"type": "text", "text": "Q"}]}, A]}, [Q, A]),
        ({"messages": [turn("system", ""), Q, A, Q]}, [Q, A]),
        ({"messages": [Q, A], "prompt": "another"}, [Q, A]),
        ({"messages": [Q, A], "prompt": "Q", "completion": "A"}, [Q, A]),
        ({"messages": [Q], "answer": "A"}, [Q, A]),
        ({"conversations": [sharegpt("system", "S"), sharegpt("human", "Q"), sharegpt("gpt", "A")]}, [S, Q, A]),
        ({"instruction": "Q", "input": float("nan"), "output": "A", "text": "rendered"}, [Q, A]),
        ({"instruction": "Q", "input": "I", "output": "A"}, [turn("user", "Q\n\nI"), A]),
        ({"instruction": "Q", "context": "I", "response": "A"}, [turn("user", "Q\n\nI"), A]),
        ({"instruction": "Q", "output": "A", "system": "S", "history": [["Q", "B"]]}, [S, Q, B, Q, A]),
        ({"prompt": [S, Q], "completion": [A]}, [S, Q, A]),
        ({"prompt": "Q", "completion": [S, Q, A]}, [S, Q, A]),
        ({"prompt": "Q", "response": "A", "messages": None}, [Q, A]),
        ({"input": "Q", "output": "A"}, [Q, A]),
        ({"question": "Q", "answer": 0}, [Q, turn("assistant", "0")]),
    ],
)
def test_layouts(fields, messages):
    assert to_conversation(row(fields)).messages == messages


def test_only_a_table_cell_is_decoded_as_a_chat():
    fields = {"prompt": json.dumps([S, Q]), "completion": '{"role": "admin"}'}
    answer = turn("assistant", fields["completion"])
    assert to_conversation(row(fields, is_flat=True)).messages == [S, Q, answer]
    assert to_conversation(row(fields)).messages == [turn("user", fields["prompt"]), answer]


def test_mapped_columns_settle_ambiguity():
    fields = {"prompt": "other", "question": "Q", "context": "I", "completion": "B", "answer": "A"}
    chosen = frozenset({"question", "answer"})
    assert to_conversation(row(fields, mapped=chosen)).messages == [Q, A]
    assert to_conversation(row(fields, mapped=chosen | {"context"})).messages == [turn("user", "Q\n\nI"), A]
    assert to_conversation(row(fields | {"text": "T"}, mapped=frozenset({"text"}))).text == "T"


FUNCTION = {"name": "add", "parameters": {"type": "object", "properties": {"x": {"maximum": 1.5}}}}
CALL = {"type": "function", "function": {"name": "add", "arguments": {"x": 1.5, "y": "007"}}}
ARGUMENTS = '{"x": 1.50, "y": "007"}'


@pytest.mark.parametrize(
    "call",
    [
        {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "add", "arguments": ARGUMENTS}}]},
        {"role": "assistant", "function_call": {"name": "add", "arguments": ARGUMENTS}},
        sharegpt("function_call", f'{{"name": "add", "arguments": {ARGUMENTS}}}'),
    ],
)
@pytest.mark.parametrize("tools", [json.dumps([FUNCTION]), [{"type": "function", "function": FUNCTION}]])
def test_tool_use(call, tools):
    example = to_conversation(row({"messages": [Q, call, sharegpt("observation", "3"), A], "tools": tools}))
    assert example.messages == [Q, turn("assistant", "") | {"tool_calls": [CALL]}, turn("tool", "3"), A]
    assert type(example.messages[1]["tool_calls"][0]["function"]["arguments"]["x"]) is float
    assert example.tools == [{"type": "function", "function": FUNCTION}]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"title": "x"}, "no field holds a prompt. The row has: 'title'.*--columns"),
        ({"data": [{"text": "x"}]}, "If that list holds the rows"),
        ({"text": " "}, "field 'text' is empty"),
        ({"instruction": "Q", "output": "", "text": "rendered"}, "field 'output' is empty"),
        ({"instruction": None, "input": "I", "output": "A"}, "field 'instruction' is empty"),
        ({"question": "Q"}, "field 'answer' is missing"),
        ({"question": "Q", "answer": ["A", "B"]}, "field 'answer' should be text"),
        ({"prompt": "Q", "completion": "A", "answer": "B"}, "ambiguous.*'prompt/completion'.*'prompt/answer'"),
        ({"messages": [Q, A], "question": "Q", "answer": "B"}, "ambiguous.*--columns messages=messages"),
        ({"messages": [Q, turn("assistant", " ")]}, "has no assistant turn"),
        ({"messages": [A]}, "has no prompt"),
        ({"messages": [S, turn("user", ""), A]}, "has no prompt"),
        ({"messages": [Q, turn("asistant", "A")]}, r"'messages\[1\]' has the unknown role.*Did you mean 'assistant'"),
        ({"messages": [turn("user", None), A]}, r"'messages\[0\]' has no content"),
        ({"messages": [turn("user", [{"type": "image_url"}]), A]}, r"'messages\[0\].content\[0\]'.*only text"),
        ({"messages": str([Q, A])}, "not valid JSON.*double quotes"),
        ({"messages": [S, Q, A], "system": "other"}, "differs from the system message"),
        ({"messages": [Q, sharegpt("function_call", '{"arguments": {}}')]}, "names no function"),
        ({"instruction": "Q", "output": "A", "history": [["Q"]]}, r"'history\[0\]'.*pair"),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, "preference pair"),
    ],
)
def test_wrong_rows(fields, message):
    with pytest.raises(RowError, match=f"^a.jsonl, line 3: .*{message}"):
        to_conversation(row(fields))


@pytest.mark.parametrize(
    ("fields", "messages"),
    [
        ({"prompt": "Q"}, [Q]),
        ({"question": "Q", "answer": ""}, [Q]),
        ({"instruction": "Q", "system": "S"}, [S, Q]),
        ({"text": "Q"}, [Q]),
        ({"messages": [Q, A, Q]}, [Q, A, Q]),
        ({"messages": [Q, turn("assistant", "")]}, [Q]),
        ({"question": "Q", "answer": "A"}, [Q, A]),
    ],
)
def test_prompts(fields, messages):
    assert to_prompt(row(fields)).messages == messages


@pytest.mark.parametrize(
    ("fields", "prompt"),
    [
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, [Q]),
        ({"system": "S", "question": "Q", "chosen": "A", "rejected": "B"}, [S, Q]),
        ({"prompt": [S, Q], "chosen": [A], "rejected": [B]}, [S, Q]),
        ({"chosen": [Q, B, Q, A], "rejected": [Q, B, Q, B]}, [Q, B, Q]),
        ({"prompt": "Q", "messages": [S, Q, A], "chosen": [S, Q, A], "rejected": [S, Q, B]}, [S, Q]),
        (
            {
                "conversations": [sharegpt("human", "Q")],
                "chosen": sharegpt("gpt", "A"),
                "rejected": sharegpt("gpt", "B"),
            },
            [Q],
        ),
    ],
)
def test_preferences(fields, prompt):
    assert [side.messages for side in to_preference(row(fields))] == [[*prompt, A], [*prompt, B]]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"prompt": "Q", "chosen": "A"}, "'rejected' is missing"),
        ({"prompt": "Q", "chosen": "", "rejected": "B"}, "'chosen' is empty"),
        ({"prompt": "Q", "chosen": "A", "rejected": "A"}, "the same answer"),
        ({"chosen": "A", "rejected": "B"}, "no field holds a prompt"),
        ({"chosen": [Q, A], "rejected": [S, Q, B]}, "differ before their last turn"),
        ({"prompt": "other", "chosen": [Q, A], "rejected": [Q, B]}, "differs from the prompt inside"),
    ],
)
def test_wrong_preferences(fields, message):
    with pytest.raises(RowError, match=message):
        to_preference(row(fields))


def test_chats_from_python():
    assert parse_chat((sharegpt("Human", "Q"),), "prompt 1") == [Q]
    cyclic = []
    cyclic.append(cyclic)
    for wrong in ("Q", [], ["Q"], [turn("user", "\ud800")], cyclic):
        with pytest.raises(RowError, match=r"^prompt 1: "):
            parse_chat(wrong, "prompt 1")


KEYS = ["role", "content", "type", "text", "tool_calls", "function", "name", "arguments"]
KEYS += ["parts", "value", "input", "output", "thinking", "weight", "functionCall", "messages", "from"]
LEAVES = [None, 1, 1.5, "", "x", "[]", "{}", "null", "user", "assistant", "function_call", S, Q, A]
LEAVES += [False, "tool", "tool_use", "tool_result", "thinking", "Human: Q\nAssistant:", "Human: Q\nAssistant: A"]


def random_value(rng, depth):
    shape = rng.choice(["leaf", "list", "object"]) if depth else "leaf"
    if shape == "leaf":
        return rng.choice(LEAVES)
    items = {key: random_value(rng, depth - 1) for key in rng.sample(KEYS, rng.randrange(4))}
    return items if shape == "object" else list(items.values())


def test_any_row_converts_or_is_explained():
    rng = random.Random(0)
    for _ in range(5000):
        names = rng.sample(sorted(LAYOUT_COLUMNS), rng.randrange(5)) + rng.choice([[], ["chosen", "rejected"]])
        fields = {name: random_value(rng, rng.randrange(4)) for name in names}
        for convert in (to_conversation, to_prompt, to_preference):
            try:
                convert(row(fields))
            except RowError as error:
                assert str(error).startswith("a.jsonl, line 3: ")


@pytest.mark.parametrize(
    ("name", "convert", "count"),
    [
        ("gsm8k-train-2000.jsonl", to_conversation, 2000),
        ("alpaca_en_demo.json", to_conversation, 999),
        ("glaive_toolcall_en_demo.json", to_conversation, 300),
        ("dpo_en_demo.json", to_preference, 300),
    ],
)
def test_real_files_need_no_options(name, convert, count):
    assert len(list(Reader([shared(f"data/{name}")], ReadSettings()).read(convert))) == count
