"""Tool calls that must fit their schemas."""

import json

import jsonschema
import openai
import pydantic
import pytest

from lora_kit.plugin import unregister
from serve.serving import chat, served, texts
from serve.tool_formats import SCHEMA, TAGGED, TEMPLATES, with_template
from structured.decoding_ways import prefer
from support import load

ARGUMENTS = SCHEMA | {"required": ["city", "days"], "additionalProperties": False}
ARGUMENTS["properties"] = {"city": {"type": "string", "maxLength": 5}, "days": {"enum": [1, 2, "all"]}}
STRICT = {"name": "weather", "parameters": ARGUMENTS, "strict": True}
TOOLS = [{"type": "function", "function": each} for each in (STRICT, {"name": "wait"})]
QUICK = {"max_new_tokens": 80, "steps": 2}


class Place(pydantic.BaseModel):
    city: str = pydantic.Field(max_length=4)


@pytest.mark.parametrize("template", TEMPLATES, ids=range(len(TEMPLATES)))
def test_a_forced_call_fits_its_schema_in_each_format(template):
    model = load()
    if "<|tool_call>" in template:
        model.tokenizer.add_tokens(["<|tool_call>", "<tool_call|>", '<|"|>'], special_tokens=True)
    with_template(model, template)
    model.allowed_tokens[: len(model.tokenizer)] = True
    model.allowed_tokens[model.mask_id] = False
    with served(model, temperature=1.0, seed=0) as client:
        named = {"type": "function", "function": {"name": "weather"}}
        for wanted in (named, "required"):
            for choice in chat(client, tools=TOOLS, tool_choice=wanted, n=3, **QUICK).choices:
                assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
                for call in (each.function for each in choice.message.tool_calls):
                    assert call.name == "weather" or (wanted, call.name, call.arguments) == ("required", "wait", "{}")
                    jsonschema.validate(json.loads(call.arguments), ARGUMENTS if call.name == "weather" else {})


def test_a_strict_tool_leaves_text_free_and_mends_a_call(toys, monkeypatch):
    model = load("sdar")
    with served(model, max_new_tokens=120) as client:
        prefer(monkeypatch, model, "No <tool_ca need.")
        assert texts(chat(client, tools=TOOLS)) == ["No <tool_ca need."]
        prefer(monkeypatch, model, f"Well.\n{TAGGED.replace('2', '7')}")
        (choice,) = chat(client, tools=TOOLS).choices
        assert choice.message.content == "Well." and choice.finish_reason == "tool_calls"
        jsonschema.validate(json.loads(choice.message.tool_calls[0].function.arguments), ARGUMENTS)
        prefer(monkeypatch, model, "on and " * 99)
        assert chat(client, tools=TOOLS, max_tokens=8).choices[0].finish_reason == "length"


def test_with_tools_and_a_schema_an_answer_is_either(monkeypatch):
    model = load("sdar")
    with served(model, max_new_tokens=120) as client:
        for text, count in ((TAGGED, 1), ('{"city": "Lund"}', 0)):
            prefer(monkeypatch, model, text)
            found = client.responses.parse(
                model="toy", input="Hi", tools=[STRICT | {"type": "function"}], text_format=Place
            )
            assert sum(each.type == "function_call" for each in found.output) == count
            assert found.output_parsed == (None if count else Place(city="Lund"))


def test_only_a_strict_schema_is_refused_for_what_cannot_be_enforced(caplog):
    schema = {"items": {"type": "string", "pattern": "(?!a)"}, "uniqueItems": True, "minItems": 9}
    asked = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    with served(load("sdar"), max_new_tokens=28, ignore_keywords="pattern") as client:
        (choice,) = chat(client, response_format=asked).choices
        assert (
            len(json.loads(choice.message.content)) >= 9 and choice.closed_early and "uniqueItems (at #)" in caplog.text
        )
        asked["json_schema"]["strict"] = True
        with pytest.raises(openai.BadRequestError, match=r"enforced: uniqueItems \(at #\)\.") as refused:
            chat(client, response_format=asked)
        assert refused.value.param == "response_format"
        assert chat(client, response_format=asked, ignore_keywords="pattern,uniqueItems").choices
        assert chat(client, tools=TOOLS, stop="Observation").choices


def test_without_the_plugin_the_error_says_what_to_install(plugins):
    unregister("structured")
    with served(load()) as client:
        for fields in (
            {"tools": TOOLS},
            {"tools": TOOLS[1:], "tool_choice": "required"},
            {"response_format": {"type": "json_object"}},
        ):
            with pytest.raises(openai.BadRequestError, match="needs plugin-structured"):
                chat(client, **fields)
        assert chat(client, tools=TOOLS[1:]).choices
