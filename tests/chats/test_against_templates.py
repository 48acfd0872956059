"""Over synthetic conversations, our ids are those of `apply_chat_template`, and just the answers are supervised."""

import json
import random
import re

import pytest

from chat_comparison import KINDS, chat_format, compare, conversation, encode, marked
from support import shared

READY = "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
TOOLS = "{% if tools %}<|turn|>tools\n{{ tools | tojson }}<|over|>{% endif %}"
CALLS = "{% for c in m.tool_calls or [] %}<call>{{ c.function | tojson }}</call>{% endfor %}"
LAST_QUESTION = (
    "{% set ns = namespace(last=0) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set ns.last = loop.index0 %}{% endif %}{% endfor %}"
)


def refuse(condition):
    return "{% for m in messages %}{% if " + condition + " %}{{ raise_exception('no') }}{% endif %}{% endfor %}"


def turns(body="{{ m.content }}<|over|>", header="<|turn|>{{ m.role }}\n", between=""):
    return "{% for m in messages %}" + header + body + between + "{% endfor %}"


TEMPLATES = {
    "headers": turns(between="{{ '\\n' }}") + READY,
    "trims": "{{ bos_token }}" + turns("{{ m.content | trim }}<|over|>") + READY,
    "always opens a turn": turns() + "<|turn|>assistant\n",
    "always opens, and wraps text": TOOLS
    + turns("{% if m.content %}<say>{{ m.content }}</say>{% endif %}" + CALLS + "<|over|>")
    + "<|turn|>assistant\n",
    "closes the chat": turns() + READY + "{% if not add_generation_prompt %}{{ eos_token }}{% endif %}",
    "no generation prompt": turns(),
    "no generation prompt, closes the chat": turns() + "<|done|>",
    "text before the end": turns("<say>{{ m.content }}</say><|over|>") + READY,
    "no end token": turns("{{ m.content }}\n\n", "{{ m.role }}:\n") + "{{ 'assistant:\n' if add_generation_prompt }}",
    "a space in the prompt": turns("{{ m.content }}{{ eos_token }}", "{{ m.role }}: ")
    + "{{ 'assistant: ' if add_generation_prompt }}",
    "a space in the answer": turns(" {{ m.content }}{{ eos_token }}", "{{ m.role }}:")
    + "{{ 'assistant:' if add_generation_prompt }}",
    "two line feeds": turns(header="<|turn|>{{ m.role }}<|go|>\n\n")
    + "{{ '<|turn|>assistant<|go|>\n\n' if add_generation_prompt }}",
    "moves the system": "{% for m in messages if m.role != 'system' %}{% if m.role == 'assistant' %} {{ m.content }}"
    "{{ eos_token }}{% else %}<|ask|>{{ messages[0].content if loop.last and messages[0].role == 'system' }}"
    "{{ m.content }}<|go|>{% endif %}{% endfor %}",
    "strict": refuse("m.role not in ('user', 'assistant') or (m.role == 'user') != (loop.index0 is even)")
    + turns()
    + READY,
    "drops the system": "{% set messages = messages | rejectattr('role', 'eq', 'system') | list %}" + turns() + READY,
    "parts": turns("{% for part in m.content %}{{ part.text }}{% endfor %}<|over|>") + READY,
    "tools": TOOLS + turns("{{ m.content }}" + CALLS + "<|over|>") + READY,
    "calls end otherwise": TOOLS
    + turns("{{ m.content }}" + CALLS + "{{ '<|wait|>' if m.tool_calls else '<|over|>' }}")
    + READY,
    "one call at a time": refuse("m.tool_calls and m.tool_calls | length > 1")
    + TOOLS
    + turns("{{ m.content }}" + CALLS + "<|over|>")
    + READY,
    "arguments as text": turns(
        "{{ m.content }}{% for c in m.tool_calls or [] %}"
        "{{ c.function.name + c.function.arguments }}{% endfor %}<|over|>"
    )
    + READY,
    "the last answer ends otherwise": turns(
        "{{ m.content }}{{ '<|done|>' if loop.last and m.role == 'assistant' else '<|over|>' }}"
    )
    + READY,
    "only recent reasoning": LAST_QUESTION
    + TOOLS
    + turns(
        "{% if m.role == 'assistant' and loop.index0 > ns.last %}<think>{{ m.reasoning_content }}</think>{% endif %}"
        "{{ m.content.split('</think>')[-1] }}" + CALLS + "<|over|>"
    )
    + READY,
    "a channel for reasoning": turns(
        "{% if m.thinking %}<|aside|>{{ m.thinking }}<|back|>{% endif %}{{ m.content }}<|over|>"
    )
    + READY,
    "cuts reasoning, opens it": turns("{{ m.content.split('</think>')[-1] }}<|over|>")
    + "{{ '<|turn|>assistant\n<think>\n' if add_generation_prompt }}",
    "empty reasoning, opens it": turns("{{ '<think></think>' if m.role == 'assistant' }}{{ m.content }}<|over|>")
    + "{{ '<|turn|>assistant\n<think>\n' if add_generation_prompt }}",
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", TEMPLATES)
def test_our_own_templates(name, kind):
    chat = chat_format(TEMPLATES[name], kind)
    exact = sum(compare(chat, *conversation(random.Random(f"{name} {kind} {seed}"))) for seed in range(10))
    assert exact, "nothing was compared id by id"


@pytest.mark.parametrize("kind", KINDS)
def test_the_mask_is_the_one_that_a_template_marks(kind):
    own = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}" + CALLS
    body = (
        "{% if m.role == 'assistant' and m.weight != 0 %}{% generation %}OWN{% endgeneration %}{% else %}OWN{% endif %}"
    )
    chat = chat_format(TOOLS + turns(body.replace("OWN", own + "<|over|>")) + READY, kind)
    for seed in range(30):
        messages, tools = conversation(random.Random(seed))
        wanted = chat.tokenizer.apply_chat_template(messages, tools=tools, return_assistant_tokens_mask=True)
        (example,), notices = encode(chat, messages, tools, is_causal=True)
        assert example.ids.tolist() == wanted["input_ids"] and not notices
        assert example.answer.tolist() == wanted["assistant_masks"], marked(chat, example)


@pytest.mark.parametrize(
    "name", ["diffusiongemma-26B-A4B-it", "SDAR-8B-Chat", "Dream-v0-Instruct-7B", "LLaDA-8B-Instruct", "LLaDA2.1-mini"]
)
def test_real_templates(name):
    folder = shared(f"hub/{name}")
    file = folder / "chat_template.jinja"
    template = (
        file.read_text()
        if file.exists()
        else json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
    )
    chat = chat_format(template, controls=re.findall(r"<\|\w+\|?>|<\w+\|>", template))
    assert sum(compare(chat, *conversation(random.Random(seed))) for seed in range(10))
