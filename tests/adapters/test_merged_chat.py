"""Other programs prompt and stop a merged model as it was trained."""

import json

import pytest
import transformers

import lora_kit
from lora_kit.data.reading.standard import Conversation
from standard_rows import parse_chat
from support import REFERENCE, base, close, copy, edit_json, load, logits, randomize
from toy_models import auto_class

CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": "é<b>"}}}
TOOL = {"type": "function", "function": {"name": "add", "description": "Adds."}}
USER, SYSTEM = {"role": "user", "content": " Hi {{ x }}\n"}, {"role": "system", "content": "Be brief."}
USE = [{"role": "assistant", "content": "So", "tool_calls": [CALL, CALL]}, {"role": "tool", "content": "3"}]
CHATS = [
    ([USER], None),
    ([SYSTEM, USER, {"role": "assistant", "content": "Hello."}, USER], None),
    ([USER, *USE], [TOOL, TOOL]),
    ([SYSTEM, USER], [TOOL]),
]


def prompt(model, messages, tools=None):
    return model.chat.prompt_ids(Conversation("chat", parse_chat(messages, "chat"), tools=tools))


def merged(source, folder, **options):
    model = load(source, **options)
    model.add_adapter()
    randomize(model).save_adapter(folder / "adapter")
    lora_kit.merge(folder / "adapter", folder / "merged", dtype="fp32")
    again, theirs = load(folder / "merged"), transformers.AutoTokenizer.from_pretrained(folder / "merged")
    for messages, tools in CHATS if model.chat.template != "auto" else CHATS[:2]:
        ids = theirs.apply_chat_template(messages, tools=tools, add_generation_prompt=True)["input_ids"]
        assert ids == prompt(model, messages, tools) == prompt(again, messages, tools)
    facts = [
        (m.chat.template, m.stop_ids, m.chat.end_id, m.chat.turn_end_id, m.tokenizer.pad_token) for m in (model, again)
    ]
    assert facts[0] == facts[1] and theirs.eos_token_id == model.chat.turn_end_id
    close(logits(again), logits(model))
    return model, theirs


@pytest.mark.parametrize("template", ["plain", "raw"])
@pytest.mark.parametrize(("name", "tokenizer"), [("llama", None), ("llama", base("llada")), ("t5", None)])
def test_our_templates_are_written_as_jinja(name, tokenizer, template, toys, tmp_path):
    model, _ = merged(toys(name), tmp_path, template=template, tokenizer=tokenizer)
    assert auto_class(name).from_pretrained(tmp_path / "merged").generation_config.eos_token_id == model.chat.end_id


@pytest.mark.parametrize("has_generation_config", [False, True])
def test_the_end_of_a_turn_stops_other_programs(has_generation_config, toys, tmp_path):
    source = copy(toys("llama"), tmp_path / "base")
    (source / "chat_template.jinja").write_text(
        "{{ eos_token }}{% for m in messages %}{{ m.role }}:{{ m.content }}<role>{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    (source / "special_tokens_map.json").write_text(json.dumps({"eos_token": load(source).tokenizer.eos_token}))
    edit_json(source / "generation_config.json", repetition_penalty=1.5)
    if not has_generation_config:
        (source / "generation_config.json").unlink()
    model, theirs = merged(source, tmp_path)
    module, turn_end = auto_class("llama").from_pretrained(tmp_path / "merged"), model.chat.turn_end_id
    assert theirs.eos_token == "<role>" != model.tokenizer.eos_token
    for config in (module.config, module.generation_config):
        assert config.eos_token_id[0] == turn_end and set(config.eos_token_id) == model.stop_ids
    assert (module.generation_config.repetition_penalty == 1.5) == has_generation_config
    inputs = theirs.apply_chat_template([USER], add_generation_prompt=True, return_tensors="pt")
    ids = module.generate(**inputs, max_new_tokens=5, sequence_bias={(turn_end,): 100.0})
    assert ids[0].tolist() == [*prompt(model, [USER]), turn_end]
    (tmp_path / "twice").mkdir()
    assert merged(tmp_path / "merged", tmp_path / "twice")[0].chat.end_id == model.chat.end_id


@pytest.mark.parametrize("family", ["dream", "llada", "llada2"])
def test_a_merged_diffusion_model_keeps_its_chat_format(family, tmp_path):
    lora_kit.merge(base(family), tmp_path / "merged", adapter=REFERENCE / family / "adapter")
    before, after = load(family), load(tmp_path / "merged")
    assert prompt(before, CHATS[1][0]) == prompt(after, CHATS[1][0])
    for fact in ("end_id", "turn_end_id", "stop_ids"):
        assert getattr(before.chat, fact) == getattr(after.chat, fact)
    assert before.chat.vocabulary.control_ids == after.chat.vocabulary.control_ids
    declared = after.source.config["eos_token_id"]
    assert (declared if isinstance(declared, list) else [declared])[0] == before.chat.turn_end_id


@pytest.mark.parametrize("is_named", [False, True])
def test_template_options_become_the_templates_defaults(is_named, toys, tmp_path):
    source, options = copy(toys("llama"), tmp_path / "base"), {"thinks": False, "style": {"é": ['"%}\n', 1.5]}}
    own = "\n{% macro show() %}{{ style }}{% endmacro %}{{ show() }}{{ 'Think. ' if thinks is not false }}"
    own += "{% for m in messages %}{{ m.role }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    own += "{{ 'assistant:' if add_generation_prompt }}"
    (source / "chat_template.jinja").unlink(missing_ok=True)
    named = [{"name": name, "template": own} for name in ("default", "tool_use")]
    edit_json(source / "tokenizer_config.json", chat_template=named if is_named else own)
    _, theirs = merged(source, tmp_path, template_options=options)
    assert "Think." not in theirs.apply_chat_template([USER], tools=[TOOL], tokenize=False)
    assert "Think." in theirs.apply_chat_template([USER], thinks=True, tokenize=False)
    (tmp_path / "twice").mkdir()
    _, theirs = merged(tmp_path / "merged", tmp_path / "twice", template_options={"thinks": True})
    assert "Think." in theirs.apply_chat_template([USER], tokenize=False)
