"""Several noise draws, complementary masks, long canvases and LoRA+."""

import numpy as np
import pytest
import torch

import lora_kit
from lora_kit import LoraKitError
from lora_kit.commands import NoiseSettings
from lora_kit.model.scoring import with_shared_prefix
from lora_kit.objectives import Example, Step, Supervised, masked, token_losses
from lora_kit.training.resuming import fixed_facts
from support import base, close, load, toy_data


def example(model, length=90):
    ids = np.append(np.random.default_rng(length).integers(5, 200, length - 1), model.chat.end_id)
    return Example(ids, np.arange(length) >= 40)


def inputs_of(model, monkeypatch, examples, objective=Supervised, **noise):
    """What a step scores, and its metrics."""
    seen = []
    monkeypatch.setattr(
        "lora_kit.objectives.supervised.token_losses", lambda _, items: seen.extend(items) or token_losses(model, items)
    )
    step = Step(examples=examples, training=True, seed=1, first_place=0, token_budget=2048, backward=id, model=model)
    return seen, objective(NoiseSettings(**noise)).run(model, step)


def test_a_mask_and_its_complement_cover_the_answer_once_at_their_own_weights(monkeypatch):
    model = load()
    (first, second), metrics = inputs_of(model, monkeypatch, [example(model)], complementary=True)
    masks = [item.segment.ids == model.mask_id for item in (first, second)]
    assert ((masks[0] ^ masks[1]) == example(model).answer).all()
    assert 1 / first.weights[0] + 1 / second.weights[0] == pytest.approx(1.001)
    assert metrics["loss"].count == 2 * 50


def test_an_objective_with_its_own_noise_refuses_complements(monkeypatch):
    class Own(Supervised):
        def draw(self, step, index):
            return step.examples[index].answer, 1.0

    with pytest.raises(LoraKitError, match="Own draws its own noise"):
        inputs_of(model := load(), monkeypatch, [example(model)], Own, complementary=True)


@pytest.mark.parametrize(("name", "backbone"), [("llada2", None), ("qwen3", "block-diffusion")])
def test_draws_with_shared_prefix_have_the_losses_that_they_have_alone(name, backbone, toys):
    model, rng = load(toys(name), backbone=backbone, block_size=8), np.random.default_rng(0)
    whole = example(model)
    copies = [masked(model, whole, whole.answer & (rng.random(90) < level), level) for level in (0.08, 0.9, 0, 0.3)]
    (joined,) = with_shared_prefix(copies, 2048)
    assert (joined.segment.positions == 0).sum() == 1 and len(joined) <= 88 + 3 * 50
    together, apart = (token_losses(model, items) for items in ([joined], copies))
    close(*((losses * weights).sort().values for losses, weights in (together, apart)))
    assert len(with_shared_prefix(copies, 100)) == 3


def test_draws_differ_and_the_first_is_the_usual_one(monkeypatch):
    model = load()
    (usual,), _ = inputs_of(model, monkeypatch, [example(model)])
    found = [item.segment.ids.tobytes() for item in inputs_of(model, monkeypatch, [example(model)], noise_draws=3)[0]]
    assert len(set(found)) == 3 and usual.segment.ids.tobytes() in found


def test_a_long_canvas_pads_some_answers_with_end_tokens(monkeypatch):
    model = load()
    items, metrics = inputs_of(model, monkeypatch, [example(model, 45)] * 40, long_canvas=30, min_noise=1)
    padded = [item for item in items if len(item) > 45]
    assert 4 < len(padded) < 20 and 60 < max(map(len, items)) <= 70
    assert all((item.targets[4:] == model.chat.end_id).all() for item in padded)
    assert metrics["loss"].count == 40 * 5 and metrics["tokens"].total == sum(map(len, items))
    with pytest.raises(LoraKitError, match="for full attention"):
        inputs_of(blocks := load("llada2"), monkeypatch, [example(blocks)], long_canvas=30)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("llada2", {"long_canvas": 30}, "for full attention"),
        ("dream", {"long_canvas": 10**6}, "tokens that the model takes"),
        ("qwen3", {"objective": Supervised(NoiseSettings(noise_draws=2))}, "causal-lm has none"),
    ],
)
def test_noise_that_cannot_apply_is_refused_before_loading(name, options, message, toys, tmp_path):
    with pytest.raises(LoraKitError, match=message):
        lora_kit.train(toys(name), toy_data(tmp_path / "d.jsonl", 2), tmp_path / "run", dry_run=True, **options)


def test_loraplus_multiplies_the_steps_of_b_alone(tmp_path):
    data = toy_data(tmp_path / "d.jsonl", 2)

    def moved(name, **options):
        model = load("llada2")
        model.add_adapter(targets=["all", "experts", "embedding"])
        for parameter in model.adapter_parameters().values():
            torch.nn.init.constant_(parameter, 0.05)
        lora_kit.train(model, data, tmp_path / name, steps=1, lr=1e-3, **options)
        return {key: tensor - 0.05 for key, tensor in model.adapter_tensors().items()}

    plain, plus = moved("plain"), moved("plus", loraplus_ratio=4)
    assert max(each.abs().max() for each in plain.values()) > 5e-4
    close(plus, {key: each * (4 if "_B" in key else 1) for key, each in plain.items()}, 1e-6)


@pytest.mark.parametrize("option", [{"loraplus_ratio": 4}, {"complementary": True}])
def test_an_option_that_a_checkpoint_lacks_has_its_old_value(option, tmp_path, monkeypatch):
    data, facts = toy_data(tmp_path / "d.jsonl", 2), fixed_facts
    with monkeypatch.context() as patch:
        older = lambda spec: {name: value for name, value in facts(spec).items() if name not in option}  # noqa: E731
        patch.setattr("lora_kit.training.resuming.fixed_facts", older)
        lora_kit.train(base("dream"), data, tmp_path / "run", steps=1)
    with pytest.raises(LoraKitError, match=r"was (1.0|False), now (4.0|True)"):
        lora_kit.train(base("dream"), data, tmp_path / "run", steps=2, resume=True, **option)
    assert len(lora_kit.train(base("dream"), data, tmp_path / "run", steps=2, resume=True).metrics) == 2
