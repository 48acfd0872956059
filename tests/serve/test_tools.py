"""Tool calls: read in the form that the template writes, however the answer is cut up."""

import json

import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lora_kit.builtin.scores.call_formats import FORMATS, Call, find_call_format
from lora_kit.scores import CallReader
from serve.serving import HELLO, chat, script, served, texts
from serve.tool_formats import SCHEMA, TAGGED, TEMPLATES, with_template
from support import load, reread_tokenizer, shared

TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Forecast", "parameters": SCHEMA}}]
CALL = Call("weather", '{"city": "Köln", "days": 2}')
SPELLINGS = [
    TAGGED,
    "<tool_call>\n<function=weather>\n<parameter=city>\nKöln\n</parameter>\n<parameter=days>\n2\n</parameter>\n"
    "</function>\n</tool_call>",
    '<|tool_call>call:weather{city:<|"|>Köln<|"|>,days:2}<tool_call|>',
    '[TOOL_CALLS] [{"name": "weather", "arguments": {"city": "Köln", "days": 2}, "id": "abcdefghi"}]',
    '{"name": "weather", "parameters": {"city": "Köln", "days": 2}}',
]


def read(pieces, call_format=FORMATS[0]):
    reader = CallReader(call_format, {"weather": SCHEMA}, only_one=False)
    parts = [part for at, piece in enumerate(pieces, 1) for part in reader.feed(piece, at == len(pieces))]
    return "".join(part for part in parts if isinstance(part, str)), [part for part in parts if isinstance(part, Call)]


def test_the_client_gets_calls_and_can_answer_them(plugins):
    with served(
        script(load(), f"Let me see.\n{TAGGED}\n{TAGGED}"), decoder="scripted", stride=7, max_new_tokens=300
    ) as client:
        reply = chat(client, tools=TOOLS)
        with client.chat.completions.stream(
            model="toy", messages=HELLO, tools=TOOLS, extra_body={"stride": 3}
        ) as stream:
            streamed = stream.get_final_completion()
        for (choice,) in (reply.choices, streamed.choices):
            calls = choice.message.tool_calls
            assert (choice.message.content, choice.finish_reason) == ("Let me see.", "tool_calls")
            assert [(each.function.name, each.function.arguments) for each in calls] == [CALL] * 2
            assert calls[0].id != calls[1].id
            results = [{"role": "tool", "tool_call_id": each.id, "content": "Rain"} for each in calls]
            later = chat(client, [*HELLO, choice.message, *results], tools=TOOLS, max_tokens=1)
            assert later.usage.prompt_tokens > reply.usage.prompt_tokens + 50
        (one,) = chat(client, tools=TOOLS, parallel_tool_calls=False).choices
        assert len(one.message.tool_calls) == 1
        without = chat(client, tools=TOOLS, tool_choice="none")
        assert texts(without) == [f"Let me see.\n{TAGGED}\n{TAGGED}"]
        assert without.usage.prompt_tokens == chat(client, max_tokens=1).usage.prompt_tokens < reply.usage.prompt_tokens
        (cut,) = chat(client, tools=TOOLS, max_tokens=30).choices
        assert (cut.finish_reason, cut.message.tool_calls) == ("length", None) and "<tool_call>" in cut.message.content


@pytest.mark.parametrize(("call_format", "text"), list(zip(FORMATS, SPELLINGS, strict=True)), ids=range(5))
def test_each_format_is_read(call_format, text):
    assert read([f"So: {text}\n"], call_format) == read(f"So: {text}\n", call_format) == ("So:", [CALL])


@pytest.mark.parametrize(
    "text",
    [
        " a < b <tool_ca",
        "x <tool_call>not JSON</tool_call> y\n",
        TAGGED.replace("weather", "other"),
        TAGGED.replace("2", "NaN"),
        TAGGED.replace("Köln", "\\ud800"),
        TAGGED[:40],
        '<tool_call>{"name": "weather", "arguments": [1]}</tool_call>',
    ],
)
def test_what_only_looks_like_a_call_stays_text(text):
    assert read(text) == read([text]) == (text, [])


def test_an_argument_can_hold_the_closing_tag():
    text, (call,) = read(TAGGED.replace("Köln", "</tool_call>"))
    assert (text, json.loads(call.arguments)["city"]) == ("", "</tool_call>")


@given(
    st.lists(st.sampled_from([TAGGED, TAGGED[:30], TAGGED[30:], "<tool_call>", "<tool", " ", "\n", "a"]), min_size=1)
)
def test_the_cuts_do_not_matter(pieces):
    assert read(pieces) == read(["".join(pieces)]) == read([*"".join(pieces), ""])


def test_the_format_is_the_templates():
    model = load()
    assert [find_call_format(with_template(model, each)) for each in TEMPLATES] == list(FORMATS)
    with served(with_template(model, "CALL {{ c.name }} WITH {{ c.arguments }}")) as client:
        assert chat(client, tools=TOOLS, tool_choice="none").choices
        with pytest.raises(openai.BadRequestError, match="cannot read"):
            chat(client, tools=TOOLS)


@pytest.mark.parametrize(
    ("name", "index"),
    [
        ("Dream-v0-Instruct-7B/tokenizer_config.json", 0),
        ("LLaDA-8B-Instruct/tokenizer_config.json", 0),
        ("LLaDA2.0-mini/tokenizer_config.json", 0),
        ("SDAR-8B-Chat/chat_template.jinja", 0),
        ("diffusiongemma-26B-A4B-it/chat_template.jinja", 2),
    ],
)
def test_the_makers_templates_have_a_known_format(name, index):
    model, text = load(), shared(f"hub/{name}").read_text()
    model.tokenizer.chat_template = json.loads(text)["chat_template"] if name.endswith("json") else text
    reread_tokenizer(model)
    assert find_call_format(model) == FORMATS[index]
