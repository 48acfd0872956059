"""The few private names that we use of other libraries, and what stands in for one. A new version may move them."""

import datasets
import pytest
import transformers
from lm_eval.tasks import TaskManager

from lora_kit import LoraKitError
from lora_kit.builtin.readers.arrow_data import HubData
from lora_kit.builtin.sandbox.metering import run_template
from lora_kit_lm_eval.repairs import repair_tasks
from lora_kit_transformers.packing import attention_of
from support import load


def test_a_hub_data_sets_fingerprint(monkeypatch):
    def fingerprint(loaded):
        monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: loaded)
        return HubData("owner/name", None, "train").fingerprint()

    first, again, other = (fingerprint(datasets.Dataset.from_dict({"text": [text]})) for text in "aab")
    assert first == again != other
    with pytest.raises(LoraKitError, match="This version of datasets"):
        fingerprint(object())


def test_transformers_attention():
    config = transformers.LlamaConfig(attn_implementation="eager")
    assert [attention_of(config, switch_to="sdpa"), attention_of(config)] == ["eager", "sdpa"]
    with pytest.raises(LoraKitError, match="Upgrade plugin-transformers"):
        attention_of(object())


def test_lm_evals_task_factory():
    repair_tasks(TaskManager(include_defaults=False), {}, None)
    with pytest.raises(LoraKitError, match="Upgrade plugin-lm-eval"):
        repair_tasks(object(), {}, None)


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages %}\n  {% generation %}{{ m.content }}{% endgeneration %}\n{% endfor %}",
        "{% set n = namespace(all=0) %}{% for m in messages %}{% set n.all = n.all + 1 %}{% endfor %}{{ n }}",
        "{% set n = namespace(s='') %}{% for _ in range(3000) %}{% set n.s = n.s + '12345678' %}{% endfor %}{{ n.s }}",
        "{% for m in messages %}{{ m | tojson(indent=1) }}{% break %}{% endfor %}",
    ],
)
def test_templates_run_as_in_transformers(template):
    messages = [{"role": "user", "content": "<é>"}, {"role": "assistant", "content": "b"}]
    wanted = load().tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False)
    assert wanted and run_template(template, {"messages": messages}) == wanted
