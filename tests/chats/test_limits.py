"""Huge rows and runaway templates are dealt with quickly, in a process whose time and memory are capped."""

import json
import subprocess
import sys

import pytest

from support import base, write_rows

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits")

# Each step may take 15 more seconds of the processor, and all of them 1 GiB beyond what loading took.
CAPPED = """
import json, resource, sys, time
import psutil
import lora_kit
from lora_kit.objectives import read_pairs
from lora_kit.settings import DataSettings, ReadSettings

model = lora_kit.load(sys.argv[1], device="cpu")
resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + (1 << 30), -1))

def examples(path, **options):
    return [len(each) for each in model.objective.read(model, [path], DataSettings(max_length=100, **options))]

def with_template(template):
    model.tokenizer.chat_template = template
    chat = type(model.chat)(model.tokenizer, model.backbone, model.source, model.settings, None, print)
    return chat.render([{"role": "user", "content": "trigger"}], None, "here", True)

for step in json.load(sys.stdin):
    resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 15, -1))
    try:
        print(json.dumps(str(eval(step))))
    except lora_kit.LoraKitError as error:
        print(json.dumps(str(error)))
"""
RUNAWAYS = [
    "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
    "{% for a in range(99999) %}{% for b in range(99999) %}" + "x" * 5000 + "{% endfor %}{% endfor %}",
    "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
    "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
    "{% set n = namespace(s='x') %}{% for a in range(60) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
    "{% set n = namespace(s='x') %}{% for a in range(60) %}{% set n.s = n.s + n.s + 'x' %}{% endfor %}",
    "{% set n = namespace(s='x' * 999) %}{% for a in range(60) %}{% set n.s = [n.s, n.s] %}{% endfor %}{{ n.s }}",
    "{% set n = namespace(s=3) %}{% for a in range(60) %}{% set n.s = n.s * n.s %}{% endfor %}",
    "{% set n = namespace(s=1) %}{% for a in range(60) %}{% set n.s = namespace(a=n.s, b=n.s) %}{% endfor %}{{ n }}",
    "{{ 'x' * 10000000000 }}",
    "{{ 9 ** (9 ** 10) }}",
    "{{ 'x'.ljust(10000000000) }}",
    "{{ 'x' | center(10000000000) }}",
    "{{ '%10000000000d' % 1 }}",
    "{{ '{:>{}}'.format('x', 10000000000) }}",
    "{% set s = 'x' * 99999 %}{{ s.replace('x', s) }}",
    "{% set s = 'x' * 99999 %}{{ range(99999) | map('string') | join(s) }}",
    "{% if messages[0].content == 'trigger' %}{{ 'x' * 10000000000 }}{% endif %}"
    "{% for m in messages %}{{ m.content }}{% endfor %}",
]


def capped(steps):
    command = [sys.executable, "-c", CAPPED, base("dream")]
    done = subprocess.run(command, input=json.dumps(steps), capture_output=True, text=True)
    assert done.returncode == 0, f"{steps[len(done.stdout.splitlines())]}: {done.returncode} {done.stderr[-2000:]}"
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_huge_rows_and_runaway_templates(tmp_path):
    huge, small = "word " * 1_920_000, {"prompt": "Q", "completion": "A", "chosen": "A", "rejected": "B"}
    turns = [{"role": role, "content": "word " * 100} for role in ("user", "assistant")] * 9000
    rows = {
        "prompt": small | {"prompt": huge},
        "answer": small | {"completion": huge, "chosen": huge[:9]},
        "text": {"text": "x" * len(huge)},
        "typed": {"text": "<|im_end|>" * 960_000},
        "turns": {"messages": turns},
    }
    files = {name: str(write_rows(tmp_path / f"{name}.jsonl", [row, small])) for name, row in rows.items()}
    steps = {f"len(examples({path!r}))": "1" for name, path in files.items()}
    steps |= {f"examples({files[name]!r}, overlong='truncate')[0]": "100" for name in ("answer", "text")}
    steps[f"examples({files['prompt']!r}, overlong='error')"] = "line 1 has at least"
    steps[f"len(read_pairs(model, [{files['prompt']!r}], DataSettings()))"] = "1"
    for name in ("prompt", "turns"):
        steps[f"lora_kit.Prompts(model, [{files[name]!r}], ReadSettings())"] = "line 1: the prompt has at least"
    steps[f"lora_kit.evaluate(model, {files['answer']!r}, max_new_tokens=1, draws=1)['examples']"] = "2"
    unlimited = f"lora_kit.init('dream', {str(tmp_path / 'toy')!r})"  # its config states no length
    steps[f"lora_kit.evaluate({unlimited}, {files['prompt']!r})"] = "line 1: the prompt has at least"
    steps |= {f"with_template({each!r})": "chat template loops, or builds" for each in RUNAWAYS}
    for (step, wanted), found in zip(steps.items(), capped(list(steps)), strict=True):
        assert wanted == found if wanted.isdigit() else wanted in found, step
