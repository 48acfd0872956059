import math

import pytest
import torch
import torch.nn.functional as F

import lora_kit
from lora_kit import LoraKitError
from lora_kit.builtin.preference.loss import Preference
from lora_kit.builtin.preference.settings import PreferenceSettings
from support import (
    REFERENCE,
    base,
    cli,
    close,
    example,
    gradients,
    load,
    load_adapted,
    logits,
    randomize,
    slow,
    toy_data,
    training_step,
    write_rows,
)

PAIRS = [(example(6, 5 + n, n), example(6, 9 - n, 10 + n)) for n in range(3)]
WEIGHTS = "adapter_model.safetensors"


@pytest.fixture
def data(tmp_path):
    rows = [{"prompt": f"say {n}", "chosen": f"yes {n}", "rejected": f"no, not {n}"} for n in range(8)]
    return write_rows(tmp_path / "pairs.jsonl", rows)


def run_step(model, budget=4096, **options):
    step = training_step(model, PAIRS, budget)
    return float(Preference(PreferenceSettings(**options)).run(model, step)["loss"].total) / len(PAIRS)


@pytest.mark.parametrize("name", ["dream", "llada2", "llama", *slow("llada", "roberta", "t5")])
@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_the_first_loss_is_ln_2_and_the_reference_never_moves(name, quantize, toys, data, tmp_path):
    model = load(toys(name), quantize=quantize)
    model.add_adapter()
    start = {key: tensor.clone() for key, tensor in randomize(model).adapter_parameters().items()}
    run = lora_kit.dpo(
        model, data, tmp_path / "run", eval_data=data, steps=5, batch_size=4, lr=3e-3, checkpointing=True
    )
    assert run.metrics[0]["loss"] == pytest.approx(math.log(2), abs=1e-9)
    last = run.metrics[-1]
    assert last["eval_accuracy"] >= 0.75 and last["eval_margin"] == pytest.approx(
        last["eval_chosen_reward"] - last["eval_rejected_reward"]
    )
    close(model.adapter_parameters("reference"), start, 0)
    assert not any(p.requires_grad for p in model.adapter_parameters("reference").values())
    close(logits(load(run.output, quantize=quantize)), logits(model), 0)


@pytest.mark.parametrize("options", [{}, {"beta": 0.5, "length_normalize": True, "sft_weight": 0.3}])
@pytest.mark.parametrize("budget", [1, 4096])
def test_the_causal_loss_equals_a_plain_two_model_computation(options, budget, toys):
    paired, policy, reference = (load(toys("llama")) for _ in range(3))
    for model in (paired, policy, reference):
        model.add_adapter(rank=2)
        randomize(model)
    lora_kit.make_pair(paired)
    for model in (paired, policy):
        randomize(model, seed=1)

    def likelihood(model, one):
        ids = torch.tensor(one.ids)[None]
        return -model.module(ids, labels=ids.masked_fill(~torch.tensor(one.answer), -100)).loss * one.answer.sum()

    wanted = 0
    for pair in PAIRS:
        ratios = [
            (likelihood(policy, one) - likelihood(reference, one).detach()) / (one.answer.sum() if options else 1)
            for one in pair
        ]
        supervised = -options.get("sft_weight", 0) * likelihood(policy, pair[0]) / pair[0].answer.sum()
        wanted += (supervised - F.logsigmoid(options.get("beta", 0.1) * (ratios[0] - ratios[1]))) / len(PAIRS)
    wanted.backward()
    assert run_step(paired, budget, **options) == pytest.approx(wanted.item(), abs=1e-5)
    close(gradients(paired), gradients(policy), 1e-5)


def test_the_replay_has_the_same_dropout():
    model, seen = load(), []
    model.add_adapter(dropout=0.5)
    lora_kit.make_pair(randomize(model))
    model.module.lm_head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].detach()))
    with model._adapters.using("policy", dropout=True):
        run_step(model)
    reference, scored, replayed = seen
    assert torch.equal(scored, replayed) and not torch.allclose(scored, reference)


def test_more_draws_make_more_passes_and_no_larger_ones():
    model, sizes = load_adapted("dream"), []
    lora_kit.make_pair(model)
    model.module.model.embed_tokens.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    run_step(model, budget=40, draws=16)
    assert max(sizes) <= 40 and sum(sizes) == 3 * 16 * sum(len(one) for pair in PAIRS for one in pair)


def test_the_pair(caplog):
    model = load_adapted("dream")
    wanted = logits(model)
    assert lora_kit.make_pair(model, policy_name="new", reference_name="old") == ("new", "old")
    randomize(model)
    with model.using_adapter("old"):
        close(logits(model), wanted, 0)
    assert "base model" not in caplog.text and list(model._adapters.layouts) == ["new", "old"]
    fresh = load()
    for options, message in [
        ({"policy_name": "reference"}, "different names"),
        ({"reference": REFERENCE / "llada/adapter"}, "does not fit"),
    ]:
        with pytest.raises(LoraKitError, match=message):
            lora_kit.make_pair(fresh, **options)
        assert not fresh._adapters.layouts
    lora_kit.make_pair(fresh, REFERENCE / "dream/adapter", rank=2)
    with fresh.using_adapter("reference"):
        close(logits(fresh), wanted, 0)


def test_dpo_resumes_against_the_first_reference(data, tmp_path):
    options = {"adapter": REFERENCE / "dream/adapter", "steps": 4, "batch_size": 3, "lr": 1e-2}
    lora_kit.dpo(base("dream"), data, tmp_path / "run", callbacks=[lambda _, line: line["step"] == 2], **options)
    with pytest.raises(LoraKitError, match="--beta"):
        lora_kit.dpo(base("dream"), data, tmp_path / "run", resume=True, beta=1, **options)
    cli("dpo", "--config", tmp_path / "run/config.toml", "--resume")
    lora_kit.dpo(base("dream"), data, tmp_path / "whole", **options)
    assert (tmp_path / "run" / WEIGHTS).read_bytes() == (tmp_path / "whole" / WEIGHTS).read_bytes()


def test_a_public_file_trains_as_it_is_against_the_base(public_data, tmp_path):
    options = "--output", tmp_path / "run", "--steps", 1, "--batch-size", 1
    done = cli("dpo", base("dream"), "--data", public_data("dpo_en_demo.json"), *options)
    assert "the reference is the base model" in done.err and "0.6931" in done.out


def test_each_run_on_a_live_model_has_its_own_reference(data, tmp_path):
    model, options = load_adapted("dream"), {"steps": 2, "batch_size": 2, "lr": 1e-2}
    runs = [lora_kit.dpo(model, data, tmp_path / name, **options) for name in ("first", "second")]
    prompts = toy_data(tmp_path / "d.jsonl", 3)
    runs.append(lora_kit.spin(model, prompts, tmp_path / "third", rounds=1, max_new_tokens=4, **options))
    assert [run.metrics[0]["loss"] for run in runs] == pytest.approx([math.log(2)] * 3, abs=1e-9)
    options["reference"] = tmp_path / "first"
    lora_kit.dpo(model, data, tmp_path / "fourth", callbacks=[lambda *_: True], **options)
    assert len(lora_kit.dpo(model, data, tmp_path / "fourth", resume=True, **options).metrics) == 2
    with pytest.raises(LoraKitError, match="reference lies in"):
        lora_kit.dpo(model, data, tmp_path / "first", overwrite=True, **options)


def test_a_reference_cannot_be_added_on_resuming(data, tmp_path):
    arguments = base("dream"), data, tmp_path / "run"
    lora_kit.dpo(*arguments, steps=2, callbacks=[lambda *_: True])
    with pytest.raises(LoraKitError, match="the reference adapter is different"):
        lora_kit.dpo(*arguments, steps=2, resume=True, reference=REFERENCE / "dream/adapter")


def test_later_stages_keep_the_canvas_unless_their_wanted_answers_need_more(tmp_path):
    def canvas_after(train, name, **row):
        data, options = write_rows(tmp_path / "d.jsonl", [{"prompt": "Q", **row}]), {"steps": 1, "end_tail": 0}
        train(
            model,
            data,
            tmp_path / name,
            **options | ({"end_penalty": 99, "rounds": 1} if train is lora_kit.spin else {}),
        )
        return load(tmp_path / name).decoding().max_new_tokens

    model = load()
    first = canvas_after(lora_kit.train, "first", completion="a b c d e f")
    assert canvas_after(lora_kit.train, "shorter", completion="a") == first
    assert canvas_after(lora_kit.dpo, "rejected", chosen="a", rejected="x y z " * 20) == first
    assert canvas_after(lora_kit.spin, "spin", completion="a") == first
    assert canvas_after(lora_kit.dpo, "chosen", chosen="x y z " * 20, rejected="a") > first


def test_end_tails_add_nothing_to_a_margin():
    model = load("dream")
    model.add_adapter()
    lora_kit.make_pair(model)
    randomize(model)
    pair = tuple(example(4, 5).extended([model.chat.end_id] * tail, True) for tail in (2, 5))
    metrics = Preference(PreferenceSettings()).run(model, training_step(model, [pair]))
    assert abs(metrics["margin"].total) < 1e-5 < abs(metrics["chosen_reward"].total)


def test_a_run_of_the_first_release_keeps_its_unequal_tails():
    model = load()
    lora_kit.make_pair(model)
    randomize(model)
    chosen, rejected = (example(3, 2, seed).extended([model.chat.end_id] * 4, True) for seed in range(2))

    def loss(side, state):
        objective = Preference(PreferenceSettings())
        objective.load_state_dict(objective.state_dict() if state is None else state)
        objective.load_state_dict(objective.state_dict())
        return float(objective.run(model, training_step(model, [(side, rejected.cut(6))]))["loss"].total)

    assert loss(chosen, None) == loss(chosen.cut(6), None) == loss(chosen.cut(6), {}) != loss(chosen, {})
