"""dllm's converted models."""

import pytest
import torch
import transformers

import lora_kit
import lora_kit_rl
from lora_kit import Engine, LoraKitError
from lora_kit.objectives import Supervised
from lora_kit.settings import DataSettings
from support import (
    IDS,
    assert_reference_loss,
    assert_reference_states,
    base,
    close,
    copy,
    edit_json,
    expected,
    load,
    load_adapted,
    logits,
    reference_batch,
    reference_generation,
    toy_data,
    training_step,
    write_rows,
)

TOY = "a2d_qwen3"
KINDS = pytest.mark.parametrize(("backbone", "prefix"), [("a2d", ""), ("a2d-block", "bd3lm.")])


@KINDS
def test_states_are_dllms(backbone, prefix):
    assert_reference_states(load(TOY, backbone=backbone), TOY, prefix=prefix)


def test_an_adapter_from_peft():
    assert_reference_states(load_adapted(TOY, backbone="a2d"), TOY, ["logits"], "adapter_")


@KINDS
def test_loss_and_gradients(backbone, prefix):
    model, (examples, masks) = load_adapted(TOY, backbone=backbone), reference_batch(TOY)

    class FixedNoise(Supervised):
        def draw(self, step, index):
            return masks[index], float(expected(TOY)[f"sft.t.{index}"])

    assert_reference_loss(model, TOY, FixedNoise().run(model, training_step(model, examples))["loss"], f"{prefix}sft")


@pytest.mark.parametrize("cached", [True, False])
@pytest.mark.parametrize(
    ("backbone", "key"), [("a2d", "generate"), ("a2d-block", "bd3lm.generate"), ("a2d-block", "bd3lm.aligned")]
)
def test_generation(backbone, key, cached):
    model = load(TOY, backbone=backbone)
    model.supports_cache = cached
    made = reference_generation(model, TOY, key, threshold=1)
    assert made.passes == len(made.ids)


def test_keys_are_shared_only_where_blocks_line_up():
    engine, prompt = Engine(load(TOY, backbone="a2d-block", block_size=4)), list(range(40, 51))

    def reused(ids):
        made = engine.add(ids, max_new_tokens=1)
        engine._admit()
        count = len(made.decoder.cached_ids)
        list(engine.run())
        return count

    assert [reused(ids) for ids in (prompt, prompt, [*prompt[:9], *[5] * 6], [*prompt, 5])] == [0, 11, 7, 0]


@pytest.mark.parametrize("parent", ["llama", "qwen2"])
def test_the_other_types_are_their_parents_without_causality(parent, toys, tmp_path):
    folder = copy(toys(parent), tmp_path / "mine-mdlm")
    edit_json(folder / "config.json", model_type=f"a2d-{parent}")
    stock = transformers.AutoModelForCausalLM.from_pretrained(toys(parent), dtype=torch.float32)
    with torch.no_grad():
        wanted = [stock(torch.tensor([ids]), attention_mask=torch.zeros(1, 1, len(ids), len(ids))) for ids in IDS]
    close(logits(load(folder)), torch.cat([each.logits[0] for each in wanted]))


def test_only_the_name_tells_the_two_apart(tmp_path):
    for name, backbone in (("Qwen3-0.6B-diffusion-mdlm-v0.1", "a2d"), ("mdlm/My-BD3LM", "a2d-block")):
        assert load(copy(base(TOY), tmp_path / name)).backbone.name == backbone
    for name in ("bd3lm/checkpoint-final", "mdlm-to-bd3lm"):
        with pytest.raises(LoraKitError, match=r"fits a2d .* or a2d-block .* Choose one with --backbone"):
            load(copy(base(TOY), tmp_path / name))
    lora_kit.train(tmp_path / "mdlm/My-BD3LM", toy_data(tmp_path / "rows.jsonl", 2), tmp_path / "run", steps=1)
    assert load(lora_kit.merge(tmp_path / "run", tmp_path / "merged").output).backbone.name == "a2d-block"


@pytest.mark.parametrize("backbone", ["diffusion", "block-diffusion", "causal-diffusion", "dream", "fast-dllm"])
def test_it_never_loads_with_a_shift(backbone):
    with pytest.raises(LoraKitError, match="model_type='a2d-qwen3'"):
        load(TOY, backbone=backbone)


def test_chats_do_not_think_unless_asked(tmp_path):
    def prompt(model):
        return model.tokenizer.decode(model.chat.encode([{"role": "user", "content": "Hi"}]))

    model, opening = load(TOY, backbone="a2d"), "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert prompt(model) == f"{opening}<think>\n\n</think>\n\n"
    assert prompt(load(TOY, backbone="a2d", template_options="enable_thinking=true")) == opening
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "Hi", "completion": "Yes"}])
    (one,) = Supervised().read(model, [str(rows)], DataSettings())
    assert model.tokenizer.decode(one.ids[~one.answer]) == prompt(model)
    lora_kit.train(model, rows, tmp_path / "run", steps=1)
    assert prompt(load(lora_kit.merge(tmp_path / "run", tmp_path / "merged").output)) == prompt(model)


def test_replay_is_refused_where_blocks_would_differ_from_decodings(tmp_path):
    rows, options = [{"prompt": "1?", "completion": "2"}], {"backbone": "a2d-block", "estimator": "replay"}
    with pytest.raises(LoraKitError, match="from the prompt's end"):
        lora_kit_rl.grpo(base(TOY), rows, tmp_path / "run", reward="exact", **options)
