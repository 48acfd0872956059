"""Plugins that bring an objective or a decoder."""

import json
import subprocess
from typing import Literal

import numpy as np
import pytest
from pydantic import Field

import lora_kit
import lora_kit_dream
import lora_kit_uniform
from lora_kit import LoraKitError
from lora_kit.commands import DecodeSettings
from lora_kit.decoding import CanvasDecoder, Decoder
from lora_kit.layers import ConfigReader, LlamaAttention, LlamaBlock, LlamaModel, load_packed
from lora_kit.objectives import Supervised, masked
from lora_kit.plugin import Backbone, Method, packed, register
from support import COMMAND, IDS, base, cli, close, install, load, logits, plugin_of, write_rows

ROWS = [{"prompt": "one", "completion": "[b]1"}, {"prompt": "another", "completion": "two 2"}]
PAIR = [{"prompt": "1 + 1?", "chosen": "2", "rejected": "3"}]


@pytest.fixture
def uniform(plugins, tmp_path):
    register(lora_kit_uniform, "uniform")
    return lora_kit.init("uniform", tmp_path / "toy")


def test_the_example_trains_generates_and_evaluates_in_its_own_way(uniform, tmp_path):
    data = write_rows(tmp_path / "d.jsonl", ROWS)
    before = lora_kit.evaluate(uniform, data, max_new_tokens=8)
    run = lora_kit.train(uniform, data, tmp_path / "run", steps=200, batch_size=8, lr=1e-2, end_tail=0, least_noise=0.5)
    after = lora_kit.evaluate(run.output, data, end_tail=0)
    assert (before["exact_match"], after["exact_match"]) == (0, 1) and after["loss"] < before["loss"] / 2
    assert run.model.mask_id is None and "cross_entropy" not in run.metrics[0]
    assert run.model.generate(["another"], keep_above=0.5) == ["two 2"]
    with pytest.raises(LoraKitError, match=r"--least-noise was 0\.5, now 0\.1"):
        lora_kit.train(uniform, data, run.output, steps=200, batch_size=8, lr=1e-2, end_tail=0, resume=True)


def test_the_example_keeps_the_contract(uniform):
    assert lora_kit.check_backbone("uniform")


def test_its_options_are_flags(uniform, tmp_path):
    environment, data = install(tmp_path, "uniform", "lora_kit_uniform"), write_rows(tmp_path / "d.jsonl", ROWS)

    def run(*arguments):
        done = subprocess.run([*COMMAND, *map(str, arguments)], env=environment, capture_output=True, text=True)
        assert done.returncode == 0 and "leaked" not in done.stderr, done.stderr  # as Triton says at an unclean exit
        return done.stdout

    assert "--least-noise" in run("train", "--help") and "--keep-above" in run("spin", "--help")
    assert json.loads(run("eval", uniform, "--data", data, "--keep-above", 0, "--max-new-tokens", 2, "--json"))["loss"]


def test_what_a_method_cannot_do_is_refused(uniform, tmp_path):
    data, dream = write_rows(tmp_path / "d.jsonl", ROWS), load()
    for attempt, message in (
        (lambda: load(uniform).generate(["a"], threshold=0.5), "--threshold .* decoder 'refine'"),
        (lambda: load(uniform).generate(["a"], keep_above=2), "--keep-above cannot be 2"),
        (lambda: load(uniform).generate(["a"], decoder="confidence"), "Use: refine"),
        (lambda: dream.generate(["a"], keep_above=0.5), "--keep-above .* another decoder than 'confidence'"),
        (lambda: lora_kit.train(dream, data, tmp_path / "run", least_noise=0.5), "--least-noise does not apply"),
        (lambda: lora_kit.train(uniform, data, tmp_path / "run", weighting="none"), "--weighting does not apply"),
        (lambda: lora_kit.dpo(uniform, write_rows(data, PAIR), tmp_path / "run"), "needs a likelihood or a bound"),
    ):
        with pytest.raises(LoraKitError, match=message):
            attempt()
    assert not (tmp_path / "run").exists()
    register(plugin_of(like=lora_kit_uniform, decoders=lambda: None), "uniform")
    with pytest.raises(LoraKitError, match="needs the `decoders` hook"):
        load(uniform).generate(["a"])


class AllAtOnce(Supervised):
    def likelihood(self, model, example, rng):
        self.asked.append(len(example))
        return masked(model, example, example.answer, 1.0)


def test_preference_tuning_takes_the_backbones_likelihood(plugins, tmp_path, monkeypatch):
    monkeypatch.setattr(AllAtOnce, "asked", [], raising=False)
    register(plugin_of(like=lora_kit_dream, objective=lambda: Method("all", AllAtOnce)), "dream")
    lora_kit.dpo(base("dream"), write_rows(tmp_path / "d.jsonl", PAIR), tmp_path / "run", draws=3)
    assert len(AllAtOnce.asked) >= 6


class Guided(Decoder):
    """Two segments in a pass, and its own use of their logits."""

    def segments(self):
        ids = [*self.request.prompt, self.model.mask_id]
        return [self.model.segment(each, [len(each) - 1]) for each in (ids, ids[-1:])]

    def choose(self, logits):
        return (logits[0] - logits[1]).topk(2).indices, logits[0] > 0

    def update(self, choice):
        best, signs = choice
        assert (best.dtype, signs.dtype, signs.shape) == (np.int64, np.bool_, (320,))
        self.answer = best.tolist()


def test_a_plugin_with_no_backbone_offers_its_decoder_to_all(plugins):
    model, before = load("llada"), load("llada").generate_ids(IDS, max_new_tokens=4)
    register(plugin_of(decoders=lambda: [Method("guided", Guided, default=True)]), "guided")
    whole, alone = model.logits([[*IDS[0], model.mask_id], [model.mask_id]])
    assert model.generate_ids(IDS[:1], decoder="guided") == [(whole[-1] - alone[-1]).topk(2).indices.tolist()]
    assert model.generate_ids(IDS, max_new_tokens=4) == before
    assert (
        "decoder cannot be 'gided'. Did you mean"
        in cli("generate", base("llada"), "--prompt", "a", "--decoder", "gided", succeeds=False).err
    )


def test_the_checkpoint_can_decide_the_default_decoder(plugins):
    def decoders(source):
        return [Method("guided", Guided, default=bool(source and source.config["hidden_size"] == 64))]

    register(plugin_of(like=lora_kit_dream, decoders=decoders), "dream")
    assert (load().decoding().decoder, load().decoding(decoder="confidence").decoder) == ("guided", "confidence")


def test_one_engine_runs_any_mix_of_decoders(plugins):
    register(plugin_of(decoders=lambda: [Method("guided", Guided), Method("canvas", CanvasDecoder)]), "more")
    model = load("llada2", block_size=4)

    def answers(batch_size):
        engine, names = lora_kit.Engine(model, batch_size=batch_size), ("confidence", "guided", "canvas", "confidence")
        made = [
            engine.add(np.arange(9, 20 + n), decoder=name, max_new_tokens=5 + n, end_penalty=99)
            for n, name in enumerate(names)
        ]
        list(engine.run())
        return [each.ids for each in made]

    assert answers(4) == answers(1) and all(answers(4))


def test_the_llama_block_with_query_and_key_norms_equals_transformers_qwen3(plugins, toys):
    def load_qwen3(request):
        shape = ConfigReader(request.source, "own").shape()
        return load_packed(lambda: LlamaModel(shape, lambda s: LlamaBlock(s, LlamaAttention(s, qk_norm=True))), request)

    register(plugin_of(Backbone(name="own", pattern="causal"), like=packed, load=load_qwen3), "own")
    ours, theirs = load(toys("qwen3"), backbone="own"), load(toys("qwen3"))
    close(logits(ours), logits(theirs))
    assert ours.generate_ids(IDS, max_new_tokens=6) == theirs.generate_ids(IDS, max_new_tokens=6)


def test_one_plugins_options_never_harm_another(plugins, caplog):
    class Odd(DecodeSettings):
        levels: list[int] = Field(default_factory=list)
        needed: int
        style: Literal["a"] = "a"

    class Other(DecodeSettings):
        style: Literal["b"] = "b"

    class Clashing(DecodeSettings):
        alpha: float = 0.5

    offers = {"odd": lambda: [Method("odd", Guided, Odd)], "other": lambda: [Method("other", Guided, Other)]}
    for name, hook in offers.items():
        register(plugin_of(decoders=hook), name)
    register(plugin_of(like=lora_kit_uniform, decoders=lambda: [Method("clash", Guided, Clashing)]), "clash")
    model = load()
    assert model.decoding(decoder="other", style="b").style == "b" and model.decoding().decoder == "confidence"
    assert model.decoding(decoder="odd", needed="3").needed == 3
    with pytest.raises(LoraKitError, match="--needed is required"):
        model.decoding(decoder="odd")
    assert "clash adds the option --alpha" in caplog.text


@pytest.mark.parametrize(
    ("answer", "message"), [(Method("x", Guided), "must return a list"), ([Method("x", "nowhere:X")], "nowhere:X")]
)
def test_a_wrong_answer_to_the_hook_is_named(answer, message, plugins):
    register(plugin_of(decoders=lambda: answer), "wrong")
    with pytest.raises(LoraKitError, match=message):
        load().generate(["a"], decoder="x")
