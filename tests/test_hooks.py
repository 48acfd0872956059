"""Plugins that offer only `backbones` and `load`, and so get core's defaults for the rest."""

import dataclasses
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lora_kit
from lora_kit import LoraKitError
from lora_kit.commands import DataSettings
from lora_kit.parts import parts_of
from lora_kit.plugin import Backbone, Loaded, register
from lora_kit.readers import Layout
from lora_kit.sources import load_tokenizer
from support import IDS, base, close, gradients, load, plugin_of, randomize, toy_data, write_rows


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.outer, self.calls = nn.Linear(32, 96), nn.Linear(32, 32), 0

    def forward(self, x, mask):
        self.calls += 1
        return x + self.outer(
            F.scaled_dot_product_attention(*self.inner(x)[:, None].chunk(3, -1), attn_mask=mask)[:, 0]
        )


class Tiny(nn.Module):
    def __init__(self, calls_head):
        super().__init__()
        torch.manual_seed(0)
        self.tokens, self.places, self.head = nn.Embedding(320, 32), nn.Embedding(256, 32), nn.Linear(32, 320)
        self.blocks, self.calls_head = nn.ModuleList([Block(), Block()]), calls_head

    def get_input_embeddings(self):
        return self.tokens

    def get_output_embeddings(self):
        return self.head

    def forward(self, input_ids, attention_mask, position_ids=None, output_hidden_states=False):
        x = self.tokens(input_ids) + self.places(
            torch.arange(input_ids.shape[1]) if position_ids is None else position_ids
        )
        for block in self.blocks:
            x = block(x, attention_mask if attention_mask.dim() == 4 else attention_mask[:, None, None].bool())
        logits = self.head(x) if self.calls_head else F.linear(x, self.head.weight, self.head.bias)
        return SimpleNamespace(logits=logits, hidden_states=[x] if output_hidden_states else None)


@pytest.fixture
def tiny(plugins):
    def install(mask_format=None, pattern="full", calls_head=True, **options):
        def load_tiny(request):
            return Loaded(module=Tiny(calls_head).to(request.device), tokenizer=load_tokenizer(request.source))

        backbone = Backbone(name="tiny", pattern=pattern, block_size=8)
        register(plugin_of(backbone, load=load_tiny, mask_format=lambda: mask_format), "tiny")
        return load(base("llada2"), backbone="tiny", **options)

    return install


@pytest.mark.parametrize("mask_format", [None, "4d"])
@pytest.mark.parametrize("calls_head", [True, False])
def test_defaults(tiny, mask_format, calls_head):
    model = tiny(mask_format, calls_head=calls_head)
    for ids, ours in zip(IDS, model.logits(IDS), strict=True):
        close(ours, model.module(torch.tensor([ids]), torch.ones(1, len(ids))).logits[0])
    assert parts_of(model).network.targets.default == [
        f"blocks.{n}.{name}" for n in range(2) for name in ("inner", "outer")
    ]
    model.add_adapter()
    randomize(model).logits(IDS)[0].square().mean().backward()
    wanted, model.module.blocks[0].calls = gradients(model), 0
    model.enable_checkpointing()
    model.logits(IDS)[0].square().mean().backward()
    close(gradients(model), wanted)
    assert model.module.blocks[0].calls == 2


@pytest.mark.parametrize(("mask_format", "pattern"), [(None, "full"), ("4d", "block-causal"), ("4d", "causal")])
def test_they_train_and_generate(tiny, mask_format, pattern, tmp_path):
    data = toy_data(tmp_path / "d.jsonl")
    run = lora_kit.train(tiny(mask_format, pattern), data, tmp_path / "run", eval_data=data, steps=15, lr=1e-2)
    assert run.metrics[-1]["eval_loss"] < run.metrics[0]["start_eval_loss"] - 1
    assert len(run.model.generate_ids(IDS, max_new_tokens=5, end_penalty=99)[0]) == 5


def test_what_a_plugin_cannot_do_is_refused(tiny, tmp_path):
    with pytest.raises(LoraKitError, match="2d mask, which cannot express"):
        lora_kit.train(tiny(pattern="block-causal"), toy_data(tmp_path / "d.jsonl"), tmp_path / "run")
    with pytest.raises(LoraKitError, match="did not quantise"):
        tiny(quantize="nf4")
    with pytest.raises(LoraKitError, match="mask format of the tiny backbone cannot be '4D'"):
        tiny("4D")
    with pytest.raises(LoraKitError, match=r"cannot be 'block_causal'. Did you mean 'block-causal'"):
        tiny(pattern="block_causal")


@pytest.mark.parametrize("has_file", [True, False])
def test_examples_follow_the_layouts_that_are_registered(has_file, plugins, tmp_path):
    model, data = load(), write_rows(tmp_path / "rows.jsonl", [{"front": "Peru", "back": "Lima"}])
    for asked, answer, wanted in (("front", "back", "Lima"), ("back", "front", "Peru")):

        def rewrite(_, row, asked=asked, answer=answer):
            return dataclasses.replace(row, fields={"prompt": row.text(asked), "completion": row.text(answer)})

        members = {"rewrite": rewrite, "__module__": __name__ if has_file else "a notebook"}
        layout = type(asked if has_file else "Cards", (Layout,), members)
        register(plugin_of(readers=lambda layout=layout: [layout]), "cards")
        (found,) = model.objective.read(model, [data], DataSettings())
        assert model.tokenizer.decode(found.ids[found.answer], skip_special_tokens=True).startswith(wanted)


def test_a_monitor_evaluates_in_a_run_and_in_each_round(plugins, tmp_path):
    class Wide(lora_kit.Monitor):
        evaluates = True

        def evaluate(self, model):
            return {"width": model.width}

    register(plugin_of(monitors=lambda: [Wide]), "wide")
    data = toy_data(tmp_path / "rows.jsonl", 2)
    run = lora_kit.train(base("dream"), data, tmp_path / "run")
    played = lora_kit.spin(run.output, data, tmp_path / "spin", rounds=1, max_new_tokens=2)
    assert run.metrics[-1]["eval_width"] == played.metrics[-1]["eval_width"] == run.model.width


def test_a_models_attributes_can_be_patched():
    model = load()
    before = model.max_length, model.width
    with mock.patch.multiple(model, max_length=5, width=1), pytest.raises(LoraKitError, match="the model takes 5"):
        model.logits([[7] * 6])
    assert (model.max_length, model.width) == before
