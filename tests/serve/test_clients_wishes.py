"""What real clients ask for: /v1/responses, ceilings, reasoning apart and log-probabilities."""

import json

import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lora_kit import Engine
from lora_kit_serve.jobs import Piece
from lora_kit_serve.parts import PartReader, Reasoning
from parrots import write_reasoner
from serve.serving import HELLO, chat, complete, script, served, texts
from serve.tool_formats import TAGGED
from support import load, reread_tokenizer


def test_a_response_is_the_chat_that_it_stands_for(plugins):
    model, tools = (
        script(load(), f"<think>\nHm.\n</think>\n\nLet me see.\n{TAGGED}"),
        [{"type": "function", "name": "weather"}],
    )
    with served(model, decoder="scripted", stride=5, max_new_tokens=300) as client:
        asked = {"model": "toy", "tools": tools, "instructions": "Be brief."}
        with client.responses.stream(**asked, input="Hello there") as stream:
            text, streamed = (
                "".join(each.delta for each in stream if each.type == "response.output_text.delta"),
                stream.get_final_response(),
            )
        for response in (streamed, whole := client.responses.create(**asked, input=HELLO)):
            thought, _, call = response.output
            assert (thought.content[0].text, response.output_text, text) == ("Hm.", "Let me see.", "Let me see.")
            assert (response.status, call.name, json.loads(call.arguments)["city"]) == ("completed", "weather", "Köln")
        openai.types.responses.Response.model_validate(whole.to_dict())
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "Rain"}
        later = client.responses.create(**asked, input=[*HELLO, *whole.output, result], max_output_tokens=2)
        calls = [{"id": call.call_id, "function": {"name": "weather", "arguments": call.arguments}}]
        said = {"role": "assistant", "reasoning_content": "Hm.", "content": "Let me see.", "tool_calls": calls}
        messages = [{"role": "system", "content": "Be brief."}, *HELLO, said, {"role": "tool", "content": "Rain"}]
        same = chat(client, messages, tools=[{"type": "function", "function": {"name": "weather"}}], max_tokens=1)
        assert later.usage.input_tokens == same.usage.prompt_tokens
        assert (later.status, later.incomplete_details.reason) == ("incomplete", "max_output_tokens")
        with pytest.raises(openai.BadRequestError, match="input: the prompt has at least"):
            client.responses.create(model="toy", input="long " * 200_000)


def test_max_tokens_is_a_ceiling(monkeypatch):
    model, canvases, add = load(), [], Engine.add

    def noting(engine, *given, **named):
        canvases.append(len((made := add(engine, *given, **named)).canvas))
        return made

    monkeypatch.setattr(Engine, "add", noting)
    with served(model, max_length=100, end_penalty=-100) as client:
        for fields in (
            {"max_tokens": 4096},
            {"max_tokens": 20},
            {"max_new_tokens": 50},
            {"max_tokens": 50, "steps": 2},
        ):
            assert texts(chat(client, **fields)) == [""]
        assert canvases == [12, 20, 50, 50]
        assert chat(client, max_tokens=4096, end_penalty=100).usage.total_tokens == 100
        assert chat(client, max_tokens=30, ignore_eos=True).usage.completion_tokens == 30
    with served(load("sdar"), max_length=40) as client:
        assert chat(client, max_tokens=4096, ignore_eos=True).usage.total_tokens == 40


@pytest.mark.parametrize(
    ("template", "said", "thought", "content"),
    [
        (["think"], "<think>\n3+1\n</think>\n\n4", "3+1", "4"),
        (["think"], "<think></think>4", None, "4"),
        (["think"], "<thin ice", None, "<thin ice"),
        (["think", True], "3+1\n</think>4", "3+1", "4"),
        (["think", True], "\n</think>\n\n4", None, "4"),
        (["channel"], "<|channel>thought\nmaybe", "maybe", ""),
    ],
)
def test_reasoning_is_apart_by_an_option(template, said, thought, content, toys, tmp_path, plugins):
    model = script(load(write_reasoner(toys("llama"), tmp_path / "toy", *template)), said)
    with served(model, decoder="scripted", max_new_tokens=60, separate_reasoning=True) as client:
        message = chat(client).choices[0].message.to_dict()
        assert (message.get("reasoning_content"), message["content"]) == (thought, content)


@given(
    st.lists(st.sampled_from(["<think>", "</think>", "</th", "<th", "ink>", "\n", " ", "a"]), min_size=1), st.booleans()
)
def test_the_cuts_do_not_change_what_is_reasoning(pieces, is_open):
    def read(pieces):
        reader = PartReader([("<think>", "</think>")], None)
        fed = (Piece(0, text, "stop" if at == len(pieces) else None, 0, is_open) for at, text in enumerate(pieces, 1))
        parts = [part for piece in fed for part in reader.feed(piece)]
        return "".join(each.text for each in parts if isinstance(each, Reasoning)), "".join(
            each for each in parts if isinstance(each, str)
        )

    assert read(pieces) == read(["".join(pieces)])


def test_a_final_message_is_continued():
    model, options = load(), {"max_new_tokens": 6, "end_penalty": 100}
    prompt = model.chat.encode(HELLO) + model.chat.vocabulary.encode_text("It is")
    wanted = model.chat.continued_text(model.generate_ids([prompt], **options)[0])
    with served(model, **options) as client:
        begun = [*HELLO, {"role": "assistant", "content": "It is"}]
        reply = chat(client, begun, continue_final_message=True, add_generation_prompt=False)
    assert (texts(reply), reply.usage.prompt_tokens) == ([wanted], len(prompt))


def test_no_effort_switches_a_templates_reasoning_off():
    model = load()
    model.tokenizer.chat_template = "{{ 'Quick. ' if enable_thinking is false }}" + model.tokenizer.chat_template
    reread_tokenizer(model)
    with served(model) as client:
        assert chat(client, reasoning_effort="none").usage.prompt_tokens > chat(client).usage.prompt_tokens


@pytest.mark.parametrize("options", [{}, {"drafter": "lookup", "draft_cost": 0.002}, {"backbone": "diffusion"}])
def test_logprobs_are_those_of_the_pass_that_wrote_the_token(options, toys):
    model, prompt = load(toys("llama"), backbone=options.get("backbone")), [5, 6, 7] * 3
    decoding = {"max_new_tokens": 8, "end_penalty": 100} | ({"order": "left-to-right"} if model.mask_id else options)
    (ids,) = model.generate_ids([prompt], **decoding)
    wanted = []
    for place, token in enumerate(ids):
        canvas = prompt + ids[:place] + [model.mask_id] * (8 - place) * bool(model.mask_id)
        wanted.append(float(model.logits([canvas])[0][len(prompt) + place - 1].log_softmax(-1)[token]))
    with served(model, **decoding) as client:
        found = complete(client, prompt, logprobs=2).choices[0].logprobs
        assert found.token_logprobs == pytest.approx(wanted, abs=1e-4) and found.text_offset[1] == len(found.tokens[0])
        (choice,) = chat(client, logprobs=True, top_logprobs=3).choices
        chunks = [chunk.choices[0].logprobs for chunk in chat(client, logprobs=True, top_logprobs=3, stream=True)]
        assert [each.token for own in chunks if own for each in own.content] == [
            each.token for each in choice.logprobs.content
        ]
        assert [len(each.top_logprobs) for each in choice.logprobs.content] == [3] * 8
        with pytest.raises(openai.BadRequestError, match="logprobs is not supported"):
            chat(client, logprobs=True, choices=["a", "b"])
