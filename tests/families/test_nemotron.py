"""Nemotron-Labs-Diffusion against its reference values, and with everything that a backbone must work with."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import lora_kit
from lora_kit import LoraKitError
from lora_kit.layers import KeyValueCache, open_blocks
from lora_kit.objectives import masked, token_losses
from lora_kit_nemotron.joint_loss import JointLoss
from lora_kit_nemotron.model import YarnRotary
from lora_kit_nemotron.options import JointOptions
from lora_kit_nemotron.speculation import SelfSpeculation
from support import (
    REFERENCE,
    assert_reference_loss,
    base,
    cli,
    close,
    copy,
    example,
    expected,
    load,
    reference_batch,
    shared,
    toy_data,
    training_step,
    write_rows,
)

MODEL, ADAPTER = base("nemotron"), REFERENCE / "nemotron/adapter"
VALUES = expected("nemotron")
SEQUENCES = [VALUES[f"ids.{n}"].tolist() for n in range(3)]


def joined(kind):
    return torch.cat([VALUES[f"{kind}.{n}"] for n in range(3)])


@pytest.mark.parametrize("full_attention", [False, True])
def test_hidden_states_and_logits(full_attention):
    model = load(MODEL, full_attention=full_attention)
    close(torch.cat(model.hidden(SEQUENCES)), joined("hidden"))
    close(torch.cat(model.logits(SEQUENCES)), joined("logits"))
    close(model.states([model.segment(ids, pattern="causal") for ids in SEQUENCES]), joined("causal_hidden"))
    model.load_adapter(ADAPTER)
    close(torch.cat(model.logits(SEQUENCES)), joined("adapter_logits"))


@pytest.mark.parametrize(("checkpointing", "budget"), [(False, 4096), (True, 1)])
def test_loss_and_gradients(checkpointing, budget):
    model = load(MODEL, adapter=ADAPTER)
    if checkpointing:
        model.enable_checkpointing()
    examples, masks = reference_batch("nemotron")
    noise = [(mask, float(VALUES[f"sft.t.{n}"])) for n, mask in enumerate(masks)]

    class FixedNoise(JointLoss):
        def draw(self, step, index):
            return noise[index]

    loss = FixedNoise(JointOptions()).run(model, training_step(model, examples, budget))["loss"]
    assert_reference_loss(model, "nemotron", loss)
    # The bound, and so preference tuning, sees the same blocks.
    losses, weights = token_losses(
        model, [masked(model, e, m, 1 / t) for e, (m, t) in zip(examples, noise, strict=True)]
    )
    close(0.3 * (losses @ weights) / len(losses), VALUES["sft.diffusion_part"])


def test_generation():
    prompt, output = (VALUES[f"generate.{part}"].tolist() for part in ("prompt", "output"))
    model, options = load(MODEL), {"max_new_tokens": len(output), "steps": len(output)}
    assert model.generate_ids([prompt], **options) == [output]
    assert model.generate_ids([[7], prompt, list(range(50)), prompt], **options, batch_size=3)[1::2] == [output] * 2
    assert model.generate_ids([prompt], max_new_tokens=10, threshold=1) == [output[:10]]
    model.supports_cache = False
    assert model.generate_ids([prompt], **options) == [output]


def test_a_block_takes_one_causal_pass_and_as_few_others_as_the_threshold_allows():
    engine = lora_kit.Engine(load(MODEL))
    quick, single = (
        engine.add([5, 6], max_new_tokens=16, threshold=1e-9, end_penalty=99, block_length=n) for n in (8, 1)
    )
    list(engine.run())
    assert (quick.passes, single.passes) == (4, 16)
    assert quick.ids[0] == single.ids[0]


def test_an_example_with_no_mask_still_teaches_its_next_tokens():
    model = load(MODEL, adapter=ADAPTER)
    one = example(5, 11)
    loss = JointLoss(JointOptions(min_noise=1e-9, max_noise=1e-9)).run(model, training_step(model, [one]))["loss"]
    states = model.states([model.segment(one.ids, np.arange(4, 15), pattern="causal")])
    close(loss.total, model.cross_entropy(states, one.ids[5:]).mean())


@pytest.mark.parametrize("factor", [16.0, 0.25])
def test_yarn_at_the_real_size(factor):
    from transformers import LlamaConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope = {"rope_type": "yarn", "rope_theta": 1e6, "factor": factor, "original_max_position_embeddings": 16384}
    config = LlamaConfig(head_dim=128, max_position_embeddings=int(16384 * factor), rope_parameters=rope)
    wanted, _ = ROPE_INIT_FUNCTIONS["yarn"](config, "cpu")
    torch.testing.assert_close(YarnRotary(128, 1e6, factor, 16384).frequencies(), wanted, rtol=1e-6, atol=0)


def test_the_contract_is_kept():
    assert lora_kit.check_backbone("nemotron")


def test_training_in_4_bits_then_preferences_and_retrieval(tmp_path):
    from lora_kit_retrieval import Encoder

    data, run = toy_data(tmp_path / "rows.jsonl", 4), tmp_path / "run"
    plan = "--targets", "attention", "--layers", "1", "--diffusion-weight", "0.5", "--block-size", "4"
    cli("train", MODEL, "--data", data, "--output", run, "--steps", 2, "--quantize", "nf4", *plan)
    assert "diffusion_weight = 0.5" in (run / "config.toml").read_text()
    model = load(run)
    assert (model.block_size, len(model.adapter_tensors())) == (4, 8)
    pairs = write_rows(tmp_path / "pairs.jsonl", [{"prompt": "a", "chosen": "yes", "rejected": "no"}])
    first, *_, last = lora_kit.dpo(model, pairs, tmp_path / "dpo", steps=4, lr=1e-2).metrics
    assert last["loss"] < first["loss"] == pytest.approx(np.log(2))
    encoders = (Encoder(load(MODEL, full_attention=is_full)) for is_full in (False, True))
    close(*(encoder.encode_queries(["wings lift"]).dense for encoder in encoders), 0)


def test_full_attention_makes_it_a_plain_masked_model(tmp_path):
    with pytest.raises(LoraKitError, match="Leave out --noise-draws"):
        lora_kit.train(MODEL, [example(5, 11)], tmp_path / "run", noise_draws=2)
    with pytest.raises(LoraKitError, match="use --full-attention"):
        load(MODEL).infill("a <mask:2> b")
    model = load(MODEL, full_attention=True, adapter=ADAPTER)
    assert model.decoding().decoder == "confidence" and model.infill("a <mask:2> b")[0].endswith(" b")
    step = training_step(model, [example(5, 11)])
    assert JointLoss(JointOptions()).run(model, step) == lora_kit.objectives.Supervised().run(model, step)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("sliding_window", 8),
        ("dlm_paradigm", "autoregressive"),
        ("attention_bias", True),
        ("mscale", 0.7),
        ("attention_factor", 2.0),
        ("factor", 0),
    ],
)
def test_what_is_not_built_is_refused_by_name(tmp_path, key, value):
    config = json.loads((MODEL / "config.json").read_text())
    change = {key: value} if key in config else {"rope_parameters": config["rope_parameters"] | {key: value}}
    with pytest.raises(LoraKitError, match=f"{key}={value!r}"):
        load(MODEL, model_config=write_rows(tmp_path / "config.json", [change]))


def test_the_real_config(caplog):
    described = lora_kit.inspect(shared("hub/Nemotron-Labs-Diffusion-8B"), tokenizer=MODEL)["model"]
    assert (described["backbone"], described["layers"]) == ("nemotron", 34)
    assert described["parameters"] == 2 * 131072 * 4096 + 4096 + 34 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336 + 2)
    assert "does not read" not in caplog.text


def with_drafter(folder):
    """The checkpoint with a `linear_spec_lora` as its makers save theirs."""
    (own := copy(MODEL, folder) / "linear_spec_lora").mkdir()
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 16, "target_modules": ["o_proj"]}
    (own / "adapter_config.json").write_text(json.dumps(config))
    generator, tensors = torch.Generator().manual_seed(0), {}
    for name, weight in load_file(MODEL / "model.safetensors").items():
        for factor, shape in {"A": (4, weight.shape[-1]), "B": (len(weight), 4)}.items() if "o_proj" in name else ():
            key = f"base_model.model.{name.removesuffix('weight')}lora_{factor}.weight"
            tensors[key] = 0.1 * torch.randn(shape, generator=generator)
    save_file(tensors, own / "adapter_model.safetensors")
    return folder


@torch.no_grad()
def speculated(model, drafter, prompt, length, size):
    """The makers' steps with no cache of ours across them: the answer, and each block of drafts."""

    def next_tokens(ids, rows):
        states = model.states([model.segment(ids, rows, pattern="causal")], cache)
        return model.head(states).masked_fill(~model.allowed_tokens, -torch.inf).argmax(-1).tolist()

    cache, drafts = KeyValueCache(99), []
    ids = prompt + next_tokens(prompt, [len(prompt) - 1])
    while len(ids) - len(prompt) < length:
        last = len(ids) - 1
        block = {last: np.array([ids[-1]] + [model.mask_id] * (size - 1))}
        with model.using_adapter(drafter):
            states = model.states(
                [open_blocks(np.array(ids[:-1]), block, open_rows=range(last + 1, last + size), cached=last)], cache
            )
        drafts.append(model.head(states).masked_fill(~model.allowed_tokens, -torch.inf).argmax(-1).tolist())
        for chosen, draft in zip(
            next_tokens(ids + drafts[-1], range(last, last + size)), [*drafts[-1], None], strict=True
        ):
            ids.append(chosen)
            if chosen != draft:
                break
    return ids[len(prompt) :][:length], drafts


@pytest.mark.parametrize("has_drafter", [True, False])
def test_self_speculation_follows_the_makers_steps(has_drafter, tmp_path, monkeypatch, caplog):
    folder = with_drafter(tmp_path / "model") if has_drafter else copy(MODEL, tmp_path / "model")
    model, other, drafts, update = load(folder), load(folder), [], SelfSpeculation.update
    for each in (model, other):  # with three tokens to choose from, drafts are often right
        each.allowed_tokens = torch.isin(torch.arange(320), torch.tensor([5, 6, 7]))

    def note(self, choice):
        drafts.extend([choice.tokens.tolist()] * (len(choice) == 1))
        update(self, choice)

    monkeypatch.setattr(SelfSpeculation, "update", note)
    options = {"decoder": "self-speculation", "max_new_tokens": 24, "end_penalty": 99}
    (found,) = model.generate_ids([SEQUENCES[0][:9]], block_length=6, **options)
    assert ("has no linear_spec_lora" in caplog.text) != has_drafter and "could not be verified" not in caplog.text
    if has_drafter:
        other.load_adapter(folder / "linear_spec_lora")
        other.set_adapter(None)
    wanted, blocks = speculated(other, "default" if has_drafter else None, SEQUENCES[0][:9], 24, 6)
    assert found == wanted and drafts == blocks[: len(drafts)] and len(blocks) - 1 <= len(drafts) < 20
    sampled = [
        model.generate_ids([[5, 9], [8] * 20], block_length=size, temperature=1, **options) for size in (1, 5, 10**9)
    ]
    assert sampled[0] == sampled[1] == sampled[2]
