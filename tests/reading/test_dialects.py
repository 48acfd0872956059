"""The layouts of other programs, reasoning and weights, and the notices for what is not read."""

import csv
import json
import re

import pytest

from lora_kit import LoraKitError
from lora_kit.data.reading.reader import ChatReader
from lora_kit.data.reading.standard import Layouts
from lora_kit.settings import ReadSettings, SourceSettings
from standard_rows import to_preference, to_prompt
from support import write_rows


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


S, Q, A, B = turn("system", "S"), turn("user", "Q"), turn("assistant", "A"), turn("assistant", "B")
THINKS, SKIPPED = A | {"reasoning_content": "T"}, B | {"weight": 0}
CALLS = turn("assistant", "", tool_calls=[call("f", x=1), call("g")])
PROSE = "Some words that look like content."


@pytest.fixture
def read(tmp_path):
    def read(rows, convert=None, is_verbatim=False, **options):
        path = write_rows(tmp_path / "d.jsonl", rows) if isinstance(rows, list) else rows
        layouts = Layouts(SourceSettings(template="raw" if is_verbatim else "auto"))
        reader, convert = ChatReader([path], ReadSettings(**options), layouts), convert or layouts.example
        return list(reader.read(convert)), "\n".join(reader.notices())

    return read


def chat(*messages):
    return {"messages": list(messages)}


@pytest.mark.parametrize(
    ("row", "messages"),
    [
        *[(chat(Q, A | {key: "T"}), [Q, THINKS]) for key in ("reasoning_content", "thinking", "reasoning")],
        (chat(Q, A | {"thinking": "T", "reasoning_content": "T"}), [Q, THINKS]),
        (chat(Q, A | {"thinking": None, "reasoning_content": "", "weight": None}), [Q, A]),
        (chat(Q, turn("assistant", [{"type": "thinking", "thinking": "T", "signature": "x"}, "A"])), [Q, THINKS]),
        (
            chat(Q, turn("assistant", [{"type": "reasoning", "value": "T"}, {"type": "text", "value": "A"}])),
            [Q, THINKS],
        ),
        (chat(Q, {"type": "reasoning", "summary": [{"type": "summary_text", "text": "T"}]}, A), [Q, THINKS]),
        ({"question": "Q", "thinking_trajectories": ["T"], "answer": "A"}, [Q, THINKS]),
        ({"question": "Q", "reasoning": "on", "answer": "A"}, [Q, A]),
        *[
            (chat(Q, B | mark, Q, A), [Q, SKIPPED, Q, A])
            for mark in ({"weight": 0}, {"loss_weight": 0.0}, {"label": False}, {"train": "false"}, {"masked": True})
        ],
        (chat(Q | {"loss_weight": 0}, A | {"loss_weight": 1.0}), [Q, A]),
        (
            {"conversation": [{"system": "S", "input": "Q", "output": "B"}, {"input": "Q", "output": "A"}]},
            [S, Q, B, Q, A],
        ),
        (
            {
                "systemInstruction": {"parts": [{"text": "S"}]},
                "contents": [
                    {"parts": [{"text": "Q"}]},
                    {"role": "model", "parts": [{"text": "T", "thought": True}, {"text": "A"}]},
                ],
            },
            [S, Q, THINKS],
        ),
        ({"system": [{"type": "text", "text": "S"}], "messages": [Q, A]}, [S, Q, A]),
        ({"text": "\n\nHuman: Q\n\nAssistant: B\n\nHuman: Q\n\nAssistant: A"}, [Q, B, Q, A]),
        ({"text": "### Human: Q### Assistant: A"}, [Q, A]),
        ({"prompt": "Human: Q\nAssistant:", "completion": " A"}, [Q, A]),
        ({"question": "Q", "context": ["C", "D"], "answer": "A"}, [turn("user", "Q\n\nC\n\nD"), A]),
        ({"prompt": f"{PROSE} Q", "context": PROSE, "answer": "A"}, [turn("user", f"{PROSE} Q"), A]),
        ({"context": [S, Q], "response": "A"}, [S, Q, A]),
        ({"prompt": "Q", "completion": "A", "label": True, "id": PROSE, "text": "User: Q Assistant: A"}, [Q, A]),
    ],
)
def test_layouts(read, row, messages):
    (found,), notices = read([row])
    assert found.messages == messages
    assert "transcript" in notices if "Human" in str(row) else not notices


@pytest.mark.parametrize(
    "entries",
    [
        [CALLS, turn("tool", {"v": 1}), turn("tool", [1, 2])],
        [
            {
                "from": "function_call",
                "value": json.dumps({"name": "f", "arguments": json.dumps(json.dumps({"x": 1}))}),
            },
            {"from": "function_call", "value": '{"name": "g"}'},
            *({"from": "observation", "value": value} for value in ({"v": 1}, "[1, 2]")),
        ],
        [
            turn(
                "assistant", [{"type": "tool_use", "name": "f", "input": {"x": 1}}, {"type": "tool_use", "name": "g"}]
            ),
            turn(
                "user",
                [{"type": "tool_result", "content": [{"type": "text", "text": t}]} for t in ('{"v": 1}', "[1, 2]")],
            ),
        ],
        [
            {
                "role": "model",
                "parts": [{"functionCall": {"name": "f", "args": {"x": 1}}}, {"function_call": {"name": "g"}}],
            },
            {"role": "user", "parts": [{"functionResponse": {"response": value}} for value in ({"v": 1}, [1, 2])]},
        ],
        [
            turn(
                "assistant",
                [{"type": "tool_call", "value": json.dumps(each["function"])} for each in CALLS["tool_calls"]],
            ),
            *(turn("tool", [{"type": "text", "value": text}]) for text in ('{"v": 1}', "[1, 2]")),
        ],
        [
            {"type": "function_call", "name": "f", "arguments": '{"x": 1}'},
            {"type": "function_call", "name": "g", "arguments": "{}"},
            *({"type": "function_call_output", "output": text} for text in ('{"v": 1}', "[1, 2]")),
        ],
    ],
)
@pytest.mark.parametrize(
    "tools",
    [[{"name": "f", "input_schema": {"a": 1}}], [{"functionDeclarations": [{"name": "f", "parameters": {"a": 1}}]}]],
)
def test_parallel_calls_in_every_spelling(read, entries, tools):
    (found,), notices = read([chat(Q, *entries, A) | {"tools": tools}])
    assert found.messages == [Q, CALLS, turn("tool", '{"v": 1}'), turn("tool", "[1, 2]"), A] and not notices
    assert found.tools == [{"type": "function", "function": {"name": "f", "parameters": {"a": 1}}}]


@pytest.mark.parametrize(
    ("row", "notice"),
    [
        ({"prompt": "Q", "answer": "A", "hint": PROSE}, "column 'hint'.*line 1 .'Some.*--ignore-columns hint"),
        ({"prompt": "Q", "answer": "A", "choices": ["x", "y"]}, "column 'choices'"),
        ({"input": "Q", "output": "A", "context": "C"}, "column 'context'"),
        ({"text": "T", "summary": PROSE}, "column 'summary'"),
        ({"question": "Q", "A": "red", "answer": "A"}, "column 'a'"),
        ({"question": "Q", "options": [1, 2], "answer": "2"}, "column 'options'"),
        ({"question": "Q", "context": 1984, "answer": "A"}, "column 'context'"),
        (chat(Q, A | {"loss_mask": [0]}), "key 'loss_mask'"),
        (chat(Q, A) | {"history": [[PROSE, "B"]]}, "column 'history'"),
        (chat(Q, A | {"plan": PROSE}, Q, A | {"plan": PROSE}), "key 'plan'"),
        (chat(Q, turn("assistant", [{"type": "text", "text": "A", "train": False}])), "key 'train'"),
        (chat(Q, turn("assistant", [{"type": "redacted_thinking", "data": "x"}, "A"])), "reasoning with no text"),
        (chat(Q, A, Q), "turns after the last answer"),
        (chat(Q, A | {"weight": 0.5}), "weight other than 0 or 1"),
        (chat(Q | {"weight": 1}, A), "not the assistant's"),
        ({"prompt": "Q", "answer": "A", "label": 0}, "may be a class"),
        ({"role": "user", "text": "Q"}, "single messages"),
    ],
)
def test_what_is_not_read_is_counted_once_a_row(read, row, notice):
    found, notices = read([row, row, {"prompt": "Q", "answer": "A"}])
    assert len(found) == 3 and re.fullmatch(f"2 rows .*{notice}.*", notices), notices


@pytest.mark.parametrize("mark", [{"label": False}, {"label": "False"}, {"weight": 0}, chat(Q, SKIPPED)])
def test_rows_that_are_marked_as_wrong(read, mark):
    rows = [chat(Q, B) | mark, chat(Q, A)]
    found, notices = read(rows)
    assert [each.messages for each in found] == [[Q, A]] and "Left out 1 rows" in notices
    assert len(read(rows, ignore_columns="label,weight")[0]) == 2
    assert [each.messages for each in read(rows, to_prompt)[0]] == [[Q], [Q, A]]
    assert len(read(rows, lambda row: to_prompt(row, as_trained=True))[0]) == 1
    with pytest.raises(LoraKitError, match="No row is left"):
        read(rows[:1])


@pytest.mark.parametrize("key", ["loss", "trainable"])
def test_other_programs_marks_for_a_turn(read, key):
    assert read([chat(Q, B | {key: False}, Q, A | {key: True})])[0][0].messages == [Q, SKIPPED, Q, A]


def test_nested_columns(read, tmp_path):
    row = {"Data": {"Q": "Q", "steps": ["x", "T"], "hint": PROSE}, "answers": {"text": ["A"]}}
    columns = "prompt=data.q,reasoning=data.steps.-1,answer=answers.text[0]"
    with (tmp_path / "d.csv").open("w", newline="") as file:
        csv.writer(file).writerows([row, map(json.dumps, row.values())])
    assert read(tmp_path / "d.csv", columns=columns)[0][0].messages == [Q, THINKS]
    (found,), notices = read([row], columns=columns)
    assert found.messages == [Q, THINKS] and "column 'data'" in notices and "answers" not in notices
    with pytest.raises(LoraKitError, match=r"names 'data\.x', which was not found"):
        read([row], columns="prompt=data.x,answer=answers.text.0")


def test_transcripts(read):
    start = "\n\nHuman: Q\n\nAssistant: B\n\nHuman: Q\n\nAssistant:"
    for row in (
        {"chosen": f"{start} A", "rejected": f"{start} B"},
        {"prompt": start, "chosen": " A", "rejected": " B"},
        {"prompt": start.replace("\n", "\r\n"), "chosen": " A", "rejected": " B"},
    ):
        (sides,), _ = read([row], to_preference)
        assert [side.messages for side in sides] == [[Q, B, Q, A], [Q, B, Q, B]]
    assert read([{"text": f"{start} A"}], is_verbatim=True)[0][0].text == f"{start} A"


def test_each_answer_of_a_tree_is_trained_once(read):
    def node(role, text, *replies):
        return {"role": role, "text": text, "replies": list(replies)}

    def flat(message, key, parent):
        yield {"message_id": key, "parent_id": parent, "role": message["role"], "text": message["text"]}
        for number, reply in enumerate(message["replies"]):
            yield from flat(reply, f"{key}.{number}", key)

    asked = node("prompter", "Q", node("assistant", "A"), node("assistant", "B"))
    tree = node("prompter", "Q", node("assistant", "B", asked, node("prompter", "Q")))
    rows = list(flat(tree, "m", None))
    for given in ([{"message_tree_id": "m", "prompt": tree}], rows, rows[2:] + rows[:2]):
        found, notices = read(given)
        assert sum(each["role"] == "assistant" and "weight" not in each for c in found for each in c.messages) == 3
        assert notices
    assert [each.messages for each in read(rows)[0]] == [[Q, B, Q, A], [Q, SKIPPED, Q, B]]
    for wrong, problem in ((rows[1:], "leads to no first message"), (rows + rows[:1], "is also that of")):
        with pytest.raises(LoraKitError, match=problem):
            read(wrong)


THOUGHT = turn("assistant", "", reasoning_content="U")


@pytest.mark.parametrize(
    ("entries", "turns"),
    [
        ([A, CALLS], [CALLS | {"content": "A"}]),
        ([A, B, CALLS], [CALLS | {"content": "A\nB"}]),
        ([THINKS, CALLS], [CALLS | THINKS]),
        ([THINKS, THOUGHT, CALLS], [CALLS | THINKS | {"reasoning_content": "T\n\nU"}]),
        ([A, B], None),
        ([CALLS, A], None),
        ([SKIPPED, CALLS], None),
        ([A | {"name": "planner"}, CALLS | {"name": "worker"}], None),
    ],
)
def test_text_and_the_call_after_it_are_one_turn(entries, turns, read):
    [found], _ = read([chat(Q, *entries)])
    assert found.messages == [Q, *(turns or entries)]
