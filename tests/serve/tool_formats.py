"""A tool, and chat templates that write its calls in each format."""

from support import reread_tokenizer

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}


TAGGED = '<tool_call>\n{"name": "weather", "arguments": {"city": "Köln", "days": 2}}\n</tool_call>'


TEMPLATES = [
    "<tool_call>{{ c | tojson }}</tool_call>",
    "<tool_call><function={{ c.name }}>{% for k, v in c.arguments.items() %}<parameter={{ k }}>{{ v }}</parameter>"
    "{% endfor %}</function></tool_call>",
    '<|tool_call>call:{{ c.name }}{ x:<|"|>{{ c.arguments.x }}<|"|>}<tool_call|>',
    "[TOOL_CALLS][{{ c | tojson }}]",
    '{"name": "{{ c.name }}", "parameters": {{ c.arguments | tojson }}}',
]


def with_template(model, call):
    """A template that writes each call `c` so."""
    model.tokenizer.chat_template = (
        "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        "{% for t in m.tool_calls or [] %}{% set c = t.function %}" + call + "{% endfor %}<|im_end|>{% endfor %}"
        "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
    )
    reread_tokenizer(model)
    return model
