"""`train-drafter`, and what it writes."""

import dataclasses
import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import lora_kit
from lora_kit import LoraKitError
from lora_kit.builtin.sharing.push import _shared_record
from lora_kit.layers import KeyValueCache
from lora_kit.objectives import Example
from lora_kit_rl import grpo
from lora_kit_speculative import train_drafter
from lora_kit_speculative.objective import Drafting
from speculative.drafters import add_drafter
from support import ROOT, cli, close, copy, example, load, logits, randomize, read_rows, slow, toy_data, training_step

SHORT = {"steps": 2, "batch_size": 2, "max_new_tokens": 8, "rank": 2}


@pytest.fixture(scope="module")
def trained(toys, tmp_path_factory):
    root = tmp_path_factory.mktemp("drafter")
    flags = "--steps", 40, "--batch-size", 2, "--max-new-tokens", 16, "--lr", 1e-2, "--rank", 8, "--eval-every", 40
    done = cli(
        "train-drafter", toys("llama"), "--data", toy_data(root / "rows.jsonl"), "--output", root / "run", *flags
    )
    return root / "run", done


def slow_loss(model, objective, examples, step):
    """A pass for each block, on all the text before it."""
    total, count, weights = 0, 0, 0.7 ** torch.arange(3) / (0.7 ** torch.arange(3)).mean()
    for index, each in enumerate(examples):
        item, wanted = (
            objective.noised(model, each, step.rng(index)),
            (model.logits([each.ids])[0].detach() * 2).softmax(-1),
        )
        for noisy, own in ((one, span.queries) for one in item.noisy for span in one.spans):
            at, cache = noisy.positions[own], KeyValueCache(99)
            assert len(at) <= 3 and each.answer[at].all() and each.answer[at + 1].all()
            with torch.no_grad():
                model.states([model.segment(each.ids[: at[0]], [0])], cache)
            block = model.segment(noisy.ids[own])
            spans = (block.spans[0]._replace(keys=(range(at[-1] + 1),)),)
            found = model.head(
                model.states([dataclasses.replace(block, positions=at, spans=spans, adapter=noisy.adapter)], cache)
            )
            total, count = (
                total - ((wanted[at] * found.log_softmax(-1)).sum(-1) * weights[: len(at)]).sum(),
                count + len(at),
            )
    return total / count


@pytest.mark.parametrize("case", ["beneath", "checkpointing", *slow("bare", "dora")])
def test_the_loss_and_its_gradient(case, toys):
    model, objective = load(toys("llama")), Drafting(3, 2)
    if case != "bare":
        model.add_adapter(
            rank=2, dora=case == "dora", dropout=0.5, targets=["all", "head"] if case == "beneath" else "all"
        )
        randomize(model)
    parameters = model.adapter_parameters(add_drafter(model, objective.adapter_name)).values()
    two_turns = Example(example(9, 9, 1).ids, np.isin(np.arange(18), [3, 4, 5, 6, 7, 12, 13, 14, 15]))
    step = training_step(model, examples := [example(5, 9), two_turns, example(1, 2)], token_budget=70)
    wanted = slow_loss(model, objective, examples, step)
    gradients = torch.autograd.grad(wanted, list(parameters))
    if case == "checkpointing":
        model.enable_checkpointing()
    with model.using_adapter(model.active_adapter, dropout=True):
        loss = objective.run(model, step)["loss"]
    assert loss.total / loss.count == pytest.approx(wanted.item(), rel=1e-4)
    close([each.grad for each in parameters], list(gradients), 1e-5)
    assert case == "bare" or all(p.grad is None and p.requires_grad for p in model.adapter_parameters().values())


def test_acceptance_counts_a_draft_only_after_those_before_it():
    is_right, places = np.array([[1, 1, 0, 0, 1, 1, 1]], bool), np.array([[0, 1, 2, 0, 1, 2, 0]])
    assert [each.tolist() for each in Drafting(3, 1)._accepted(is_right, places)] == [[1, 0, 1], [1, 0], [0, 0]]


def test_a_trained_drafter_saves_passes_and_says_so(trained, toys, tmp_path):
    run, done = trained
    assert "eval accepted 4" in done.err and "Holding out 3 of the 24 rows" in done.err
    assert all(fact in done.out for fact in ("accepted, by place", "tokens a pass", "speed against plain decoding"))
    asked = "generate", toys("llama"), "--data", run.parent / "rows.jsonl", "--max-new-tokens", 16, "--batch-size", 1
    cli(*asked, "--output", tmp_path / "plain.jsonl")
    notices = cli(*asked, "--output", tmp_path / "drafted.jsonl", "--drafter", run, "--no-draft-lookup").err
    plain, drafted = (read_rows(tmp_path / f"{name}.jsonl") for name in ("plain", "drafted"))
    assert sum(row.pop("passes") for row in drafted) < 0.6 * sum(row.pop("passes") for row in plain)
    assert drafted == plain and "on top of" not in notices


def test_it_is_saved_as_sglang_reads_it(trained):
    config = json.loads((trained[0] / "adapter_config.json").read_text())
    assert sorted(config["target_modules"]) == [f"{name}_proj" for name in ("down", "gate", "k", "o", "q", "up", "v")]
    assert not any(
        config[key] for key in ("rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "modules_to_save")
    )
    a = load_file(trained[0] / "adapter_model.safetensors")[
        "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight"
    ]
    assert (config["r"], config["lora_alpha"], len(a)) == (8, 16, 8)


def test_it_is_not_taken_for_an_ordinary_adapter(trained, toys, tmp_path):
    run, model = trained[0], load(toys("llama"))
    for use in (
        lambda: load(run),
        lambda: load(toys("llama"), adapter=run / "round-1/best"),
        lambda: model.load_adapter(run),
        lambda: lora_kit.merge(run, tmp_path / "merged"),
        lambda: lora_kit.combine([run, run], tmp_path / "combined"),
        lambda: lora_kit.train(run, run.parent / "rows.jsonl", tmp_path / "more"),
    ):
        with pytest.raises(LoraKitError, match=r"is a drafter.*Give it as --drafter"):
            use()
    assert lora_kit.inspect(run)["adapter"]["stacked_on"] == "no adapter"
    assert "--drafter" in (card := (run / "README.md").read_text()) and "library_name: peft" not in card
    with pytest.raises(LoraKitError, match="different base"):
        load(toys("gemma")).decoding(drafter=run)
    model.add_adapter()
    model.save_adapter(tmp_path / "plain")
    with pytest.raises(LoraKitError, match="an ordinary adapter"):
        model.decoding(drafter=tmp_path / "plain")


def test_on_a_tuned_adapter_which_stays_as_it_is(toys, tmp_path, caplog):
    model, data = load(toys("llama"), add_tokens=["<new>"]), toy_data(tmp_path / "rows.jsonl", 4)
    model.add_adapter(rank=2)
    before = logits(randomize(model))
    model.save_adapter(tmp_path / "tuned")
    run = train_drafter(model, data, tmp_path / "run", own_answers=True, **SHORT)
    assert run.tokens_per_pass >= 1 and not (tmp_path / "run/round-1/generations.jsonl").exists()
    assert torch.equal(logits(model), before) and list(model.adapter_info) == [None, "default"]
    (again := load(tmp_path / "tuned")).generate(["hi"], drafter=run.output, max_new_tokens=4)
    assert "on top of" not in caplog.text
    with again.using_adapter(None):
        again.generate(["hi", "ho"], drafter=run.output, max_new_tokens=4)
    assert caplog.text.count("with an unsaved adapter beneath it, and now has no adapter.") == 1


def test_resuming_gives_the_same_drafter_and_needs_the_same_adapter_beneath(toys, tmp_path, monkeypatch):
    model, data = load(toys("llama")), toy_data(tmp_path / "rows.jsonl", 9)
    model.add_adapter(rank=2)
    randomize(model).save_adapter(tuned := tmp_path / "tuned")
    train_drafter(tuned, data, tmp_path / "whole", **SHORT)
    train_drafter(tuned, data, run := tmp_path / "run", callbacks=[lambda *_: True], **SHORT)
    assert len(read_rows(run / "round-1/generations.jsonl")) == 4  # all that its steps read
    assert "Resuming after step 1" in cli("train-drafter", "--config", run / "config.toml", "--resume").err
    close(*(load_file(folder / "adapter_model.safetensors") for folder in (run, tmp_path / "whole")), 0)
    monkeypatch.setattr("lora_kit.builtin.sharing.push.small_files", lambda _: tmp_path)
    assert str(tmp_path) not in json.dumps(_shared_record(lora_kit.adapter_record(run), run, "owner/base"))
    randomize(model).save_adapter(tuned)
    with pytest.raises(LoraKitError, match="the adapter beneath is different"):
        train_drafter(tuned, data, run, resume=True, **SHORT)


def test_a_drafter_that_is_saved_again_is_read_again(trained, toys, tmp_path, caplog):
    model, folder = load(toys("llama")), copy(trained[0], tmp_path / "run")
    name = model.stack_adapter(folder)
    assert (
        model.adapter_parameters(name).popitem()[1]
        is model.adapter_parameters(model.stack_adapter(folder)).popitem()[1]
    )
    (folder / "adapter_config.json").unlink()
    assert model.stack_adapter(folder) == name
    assert model.generate(["hi"], max_new_tokens=4, drafter=folder) == model.generate(["hi"], max_new_tokens=4)
    with pytest.raises(LoraKitError, match="has not finished"):
        load(toys("llama")).decoding(drafter=folder)
    (folder / "adapter_config.json").write_text("{")
    assert model.stack_adapter(folder) == name and "stays in use" in caplog.text
    shutil.rmtree(folder)
    train_drafter(model, trained[0].parent / "rows.jsonl", folder, **SHORT)
    assert model.stack_adapter(folder) == name and len(next(iter(model.adapter_tensors(name).values()))) == 2


def test_rollouts_are_the_same_with_a_drafter(trained, toys, tmp_path, monkeypatch):
    def rollouts(name, **drafting):
        options = {"steps": 2, "batch_size": 1, "group_size": 2, "max_new_tokens": 8, "lr": 1e-2} | drafting
        grpo(
            toys("llama"),
            trained[0].parent / "rows.jsonl",
            tmp_path / name,
            reward=lambda completion_ids: list(map(sum, completion_ids)),
            **options,
        )
        return load_file(tmp_path / name / "adapter_model.safetensors")

    monkeypatch.chdir(trained[0].parent)
    close(rollouts("drafted", drafter="run"), rollouts("plain"), 0)
    assert f'drafter = "{trained[0]}"' in (tmp_path / "drafted/config.toml").read_text()
    rollouts("drafted", drafter="lookup", resume=True)


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("dream", {}, "for causal models"),
        ("llama", {"dora": True}, "plain LoRA"),
        ("llama", {"targets": "all,head"}, "plain LoRA"),
        ("llama", {"rslora": True}, "takes no rslora"),
        ("llama", {"max_new_tokens": 1}, "nothing to draft"),
        ("llama", {"max_length": 9}, "leave no room"),
    ],
)
def test_refusals(family, options, message, toys, tmp_path):
    with pytest.raises(LoraKitError, match=message):
        train_drafter(toys(family), toy_data(tmp_path / "rows.jsonl", 4), tmp_path / "run", **SHORT | options)


def test_a_stored_drafter_of_version_1_drafts(toys):
    model, sample = load(toys("llama"), allow_different_base=True), ROOT / "tests/speculative/drafter-v1"
    assert model.generate(["hi"], max_new_tokens=9, drafter=sample) == model.generate(["hi"], max_new_tokens=9)
    info = model.adapter_info[model.stack_adapter(sample)]
    assert info.training["draft_block"] == 3 and lora_kit.inspect(sample)["adapter"]["stacked_on"] == "runs/tuned"
