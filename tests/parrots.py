"""Toy causal models that say what a test tells them to, through the real engine."""

import numpy as np
import transformers

from lora_kit.decoding import AutoregressiveDecoder
from support import copy

_TURNS = (
    "{% for m in messages %}{{ m.role }}:\n{% if m.reasoning_content %}OPEN\n{{ m.reasoning_content }}\nCLOSE"
    "{% endif %}{{ m.content }}{{ eos_token }}{% endfor %}{% if add_generation_prompt %}assistant:\nREADY{% endif %}"
)
TAGS = {"think": ("<think>", "</think>"), "channel": ("<|channel>thought", "<channel|>")}


def write_reasoner(toy, folder, tags="think", prompt_opens=False):
    """A copy of the toy whose template has a place for reasoning."""
    folder, (opening, closing) = copy(toy, folder), TAGS[tags]
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    tokenizer.add_tokens(["<|channel>", "<channel|>", "<|pause|>"], special_tokens=True)
    template = _TURNS.replace("READY", "{{ 'OPEN\n' }}" * prompt_opens)
    tokenizer.chat_template = template.replace("OPEN", opening).replace("CLOSE", closing)
    tokenizer.save_pretrained(folder)
    return folder


def script(monkeypatch, answer):
    """From now on, a causal model's answer is `answer` of its prompt's text. Returns the prompts that it has seen."""
    update, seen = AutoregressiveDecoder.update, []

    def scripted(decoder, choice):
        tokenizer = decoder.model.tokenizer
        if not decoder.tokens:
            seen.append(tokenizer.decode(decoder.request.prompt))
            decoder.script = [*tokenizer.encode(answer(seen[-1]), add_special_tokens=False), tokenizer.eos_token_id]
        update(decoder, choice._replace(tokens=np.array([decoder.script[len(decoder.tokens)]])))

    monkeypatch.setattr(AutoregressiveDecoder, "update", scripted)
    return seen


def by_prompt(answers):
    return lambda prompt: next(text for question, text in answers.items() if question in prompt)
