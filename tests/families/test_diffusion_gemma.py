"""DiffusionGemma against transformers' own model. Its window here is 6 tokens, and its canvas 4."""

import copy
import math

import numpy as np
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file

import lora_kit
from images.seeing_toys import their_gemma
from lora_kit import LoraKitError
from lora_kit.layers import NF4Weight, open_blocks
from lora_kit.model.loading import resolve
from lora_kit.objectives import Example
from lora_kit.settings import DataSettings, ModelSettings
from lora_kit_diffusion_gemma import DIFFUSION_GEMMA, decoder
from lora_kit_diffusion_gemma.canvas_loss import CanvasLoss
from lora_kit_diffusion_gemma.options import CanvasOptions
from support import (
    base,
    cli,
    close,
    editing,
    example,
    gradients,
    load,
    perturb,
    randomize,
    shared,
    toy_data,
    training_step,
    write_rows,
)

CLEAN, CANVAS = np.random.default_rng(0).integers(5, 300, 23), np.array([9, 200, 31, 77])
ENCODER, DECODER = "model.encoder.language_model", "model.decoder"
WEIGHTS = "adapter_model.safetensors"


def their_class():
    if not hasattr(transformers, "DiffusionGemmaForBlockDiffusion"):
        pytest.skip("needs a transformers that has DiffusionGemma")
    return transformers.DiffusionGemmaForBlockDiffusion


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A checkpoint that transformers wrote, vision tower and all."""
    kind, path = their_class(), tmp_path_factory.mktemp("gemma")
    torch.manual_seed(0)
    layers = {"num_hidden_layers": 3, "layer_types": ["sliding_attention"] * 2 + ["full_attention"]}
    text = copy.deepcopy(DIFFUSION_GEMMA.toy_config["text_config"]) | layers | {"sliding_window": 6}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "position_embedding_size": 4}
    vision |= {"model_type": "gemma4_vision", "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
    module = kind(transformers.DiffusionGemmaConfig(text_config=text, vision_config=vision, canvas_length=4))
    perturb(module.state_dict(keep_vars=True).values())
    module.save_pretrained(path)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(base("nemotron"))
    tokenizer.add_tokens([f"<spare{n}>" for n in range(320 - len(tokenizer))])  # or only we would bar those rows
    tokenizer.save_pretrained(path)
    return path


def their_logits(module, clean=CLEAN, canvas=CANVAS, previous=None):
    """Of the clean text, and of the canvas."""
    ids = {"input_ids": torch.tensor(clean)[None], "decoder_input_ids": torch.tensor(canvas)[None]}
    output = module(**ids, self_conditioning_logits=None if previous is None else previous[None])
    return 30 * (module.lm_head(output.encoder_last_hidden_state[0]) / 30).tanh(), output.logits[0]


def our_logits(model, clean=CLEAN, previous=None):
    at, vectors = len(clean), None if previous is None else model.soft_embeddings(previous.softmax(-1))
    rows = {"clean_rows": np.arange(at), "open_rows": at + np.arange(4)}
    return model.head(model.states([open_blocks(clean, {at: CANVAS}, **rows, vectors=vectors)])).split([at, 4])


@torch.no_grad()
def test_logits_within_the_window_and_beyond_it(folder):
    model, module = load(folder), their_gemma(folder)
    for length in (1, 4, 5, 6, 7, 23):
        clean = CLEAN[:length]
        first = their_logits(module, clean)
        close(our_logits(model, clean), first)
        second = their_logits(module, clean, previous=first[1])
        close(our_logits(model, clean, previous=first[1]), second)
        assert (second[1] - first[1]).abs().max() > 0.01
    close(model.logits([CLEAN])[0], first[0])


def test_loss_and_gradients(folder, tmp_path):
    """Each canvas is compared with a pass that encodes only the text before it."""
    model = load(folder)
    model.add_adapter(rank=2)
    randomize(model).save_adapter(tmp_path / "adapter")
    module = peft.PeftModel.from_pretrained(their_gemma(folder), tmp_path / "adapter", is_trainable=True).eval()
    end = model.chat.end_id
    examples = [example(9, 12, seed) for seed in range(3)] + [example(3, 1).extended([end] * 3, True)]
    objective, step = CanvasLoss(CanvasOptions()), training_step(model, examples, token_budget=60, seed=1)
    draws = [objective.draw(model, each, step.rng(index)) for index, each in enumerate(examples)]
    assert {draw.is_conditioned for draw in draws} == {True, False} and len({draw.start for draw in draws}) > 2
    canvases, following = [], []
    for (each, start, canvas, is_conditioned), length in zip(draws, (21, 21, 21, 5), strict=True):
        ids = torch.tensor(each.ids)
        previous = their_logits(module, each.ids[:start], canvas)[1].detach() if is_conditioned else None
        logits = their_logits(module, each.ids[:start], canvas, previous)[1]
        canvases.append(F.cross_entropy(logits, ids[start : start + 4], reduction="none"))
        following.append(
            F.cross_entropy(their_logits(module, each.ids[: length - 1])[0], ids[1:length], reduction="none")
        )
    (wanted := torch.cat(canvases).mean() + torch.cat(following).mean()).backward()
    grads = {name.replace(".default", ""): p.grad for name, p in module.base_model.model.named_parameters()}
    summed = {key: grads[key] + grads[key.replace(DECODER, ENCODER)] for key in model.adapter_parameters()}
    for _ in range(2):
        loss = objective.run(model, step)["loss"]
        close(loss.total / loss.count, wanted)
        close(gradients(model), summed)
        model.enable_checkpointing()


def test_examples_fill_canvases_from_the_answers_start_and_noise_is_uniform(folder, tmp_path):
    model, objective = load(folder), CanvasLoss(CanvasOptions())
    examples = list(objective.read(model, [str(toy_data(tmp_path / "rows.jsonl", 12))], DataSettings()))
    assert {each.answer.sum() % 4 for each in examples} == {0} != {len(each) % 4 for each in examples}
    rng, one = np.random.default_rng(0), Example(np.arange(11), np.arange(11) >= 3)
    draws = [objective.draw(model, one, rng) for _ in range(1000)]
    assert {draw.start for draw in draws} == {3, 7}
    replaced = np.bincount([(draw.canvas != one.ids[draw.start :][:4]).sum() for draw in draws])
    assert replaced == pytest.approx([200] * 5, abs=45)


@pytest.mark.parametrize(("bound", "settled"), [(0.1, 0.005), (6.0, 0.005), (99.0, 99.0)])
def test_decoding(folder, monkeypatch, bound, settled):
    """Both sides get the same noise, which depends only on the pass, and take the likeliest token for their sample."""
    from transformers.models.diffusion_gemma import generation_diffusion_gemma as generation

    model, module, seen = load(folder), their_gemma(folder), {"ours": [], "theirs": []}

    def noise(side):
        return np.random.default_rng(len(seen[side])).integers(5, 300, 4)

    monkeypatch.setattr(decoder, "random_tokens", lambda *_: noise("ours"))
    monkeypatch.setattr(
        generation.EntropyBoundSampler, "initialize_canvas", lambda *_, **__: torch.tensor(noise("theirs"))[None]
    )
    monkeypatch.setattr(torch, "multinomial", lambda probabilities, num_samples: probabilities.argmax(-1, keepdim=True))
    module.model.decoder.embed_tokens.register_forward_pre_hook(
        lambda _, ids: seen["theirs"].append(ids[0][0].tolist())
    )
    model.module.parts().blocks[0].register_forward_pre_hook(
        lambda _, given: seen["ours"].append(given[1].ids[-4:].tolist())
    )
    sampler = generation.EntropyBoundSamplerConfig(entropy_bound=bound)
    rules = {"max_denoising_steps": 5, "sampler_config": sampler, "confidence_threshold": settled}
    wanted = module.generate(torch.tensor(CLEAN[:9])[None], max_new_tokens=12, **rules).sequences[0, 9:].tolist()
    options = {"max_new_tokens": 12, "steps": 5, "entropy_bound": bound, "settled_entropy": settled, "temperature": 0}
    assert model.generate_ids([CLEAN[:9]], **options) == [wanted]
    assert seen["ours"] == seen["theirs"]
    assert (len(seen["ours"]) < 15) == (settled > 1)


def test_an_answer_samples_by_its_seed_streams_and_stops_at_its_end(folder):
    model = load(folder)
    engine, options = lora_kit.Engine(model, batch_size=2), {"max_new_tokens": 10, "steps": 3, "entropy_bound": 99}
    made = [engine.add(CLEAN, **options, **more) for more in ({}, {"temperature": 0}, {}, {"end_penalty": -99})]
    sizes = [len(update.generation.ids) for update in engine.run() if update.generation is made[0]]
    assert sizes == [0, 0, 4, 4, 4, 8, 8, 8, 10]
    assert made[0].ids == made[2].ids != made[1].ids
    assert (made[3].finish_reason, len(made[3].ids)) == ("end", 1)


@pytest.mark.parametrize(
    "plan",
    [
        {"dora": True, "modules_to_save": "input_layernorm"},
        {"select": [{"targets": "query,down", "rank": 2}, {"targets": "experts", "layers": "0,2", "rank": 3}]},
        {"targets": "experts.gate_up_proj"},
    ],
    ids=["dora", "experts", "one stack"],
)
@torch.no_grad()
def test_our_adapter_loads_in_peft_comes_back_and_merges(folder, tmp_path, plan):
    model, saved = load(folder), tmp_path / "adapter"
    plain = our_logits(model)
    model.add_adapter(**plan)
    randomize(model).save_adapter(saved)
    wanted = our_logits(model)
    assert all((a - b).abs().max() > 0.01 for a, b in zip(plain, wanted, strict=True))
    close(our_logits(load(saved)), wanted, 0)
    assert lora_kit.inspect(saved)["adapter"]["parameters"] == sum(t.numel() for t in model.adapter_tensors().values())
    module = peft.PeftModel.from_pretrained(their_gemma(folder), saved)
    close(their_logits(module), wanted)
    module.save_pretrained(tmp_path / "again")
    assert load_file(tmp_path / "again" / WEIGHTS).keys() == load_file(saved / WEIGHTS).keys()
    close(our_logits(load(folder, adapter=tmp_path / "again")), wanted)
    merged = lora_kit.merge(saved, tmp_path / "merged").output
    close(their_logits(their_gemma(merged)), wanted)
    model.merge_adapter()
    close(our_logits(model), wanted)


@torch.no_grad()
def test_a_new_token_is_kept_by_peft_and_by_merging(folder, tmp_path):
    model, previous = load(folder, add_tokens="<new>"), torch.zeros(4, 321).index_fill(1, torch.tensor(320), 5)
    model.add_adapter(rank=2)
    randomize(model).save_adapter(tmp_path / "adapter")
    wanted = our_logits(model, clean := np.append(CLEAN, 320), previous)
    close(our_logits(load(tmp_path / "adapter"), clean, previous), wanted, 0)
    merged = lora_kit.merge(tmp_path / "adapter", tmp_path / "merged").output
    close(their_logits(their_gemma(merged), clean, previous=previous), wanted)
    (module := their_gemma(folder)).resize_token_embeddings(321, mean_resizing=False)
    # transformers cannot condition on previous logits once PEFT has wrapped its embedding.
    close(their_logits(peft.PeftModel.from_pretrained(module, tmp_path / "adapter"), clean), our_logits(model, clean))


@torch.no_grad()
def test_pefts_adapter_loads_only_if_it_is_the_same_in_both_roles(folder, tmp_path):
    targets = r".*(decoder|language_model)\.layers.*\.(q_proj|mlp\.down_proj)|.*vision_tower.*q_proj\.linear"
    config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
    peft.get_peft_model(their_gemma(folder), config).save_pretrained(tmp_path)
    with pytest.raises(LoraKitError, match=r"differs from .* one adapter serves both"):
        load(folder, adapter=tmp_path)
    with editing(tmp_path / WEIGHTS) as tensors:
        tensors |= {key.replace(DECODER, ENCODER): tensor.clone() for key, tensor in tensors.items() if DECODER in key}
    close(
        our_logits(load(folder, adapter=tmp_path)),
        their_logits(peft.PeftModel.from_pretrained(their_gemma(folder), tmp_path)),
    )
    with editing(tmp_path / WEIGHTS) as tensors:
        for key in [key for key in tensors if ENCODER in key]:
            del tensors[key]
    with pytest.raises(LoraKitError, match="has no counterpart"):
        load(folder, adapter=tmp_path)


@torch.no_grad()
def test_an_adapted_embedding_also_conditions_and_merges_only_in_memory(folder, tmp_path):
    model, previous = load(folder), torch.randn(4, 320, generator=torch.Generator().manual_seed(0))
    model.add_adapter(targets="embedding,self_conditioning.*")
    wanted = our_logits(randomize(model), previous=previous)
    model.save_adapter(tmp_path / "adapter")
    close(our_logits(load(tmp_path / "adapter", merge=True), previous=previous), wanted)
    with pytest.raises(LoraKitError, match="unmerged"):
        lora_kit.merge(tmp_path / "adapter", tmp_path / "merged")


@torch.no_grad()
def test_4_bits_cover_the_experts(folder):
    model, rounded = load(folder, quantize="nf4"), their_gemma(folder)
    weights = {name: each for name, each in model.module.named_modules() if isinstance(each, NF4Weight)}
    assert len(weights) == 3 * 9 - 1
    for name, weight in weights.items():
        stored = rounded.get_parameter(name.removesuffix(".weight").replace(".quantized", ".weight"))
        assert (weight.dequantize(torch.float32) - stored).norm() < 0.12 * stored.norm()
        stored.copy_(weight.dequantize(torch.float32))
    close(our_logits(model), their_logits(rounded))


def test_the_commands_in_4_bits(folder, tmp_path):
    data, run = toy_data(tmp_path / "rows.jsonl", 4), tmp_path / "run"
    options = "--quantize", "nf4", "--dtype", "bf16", "--checkpointing", "--targets", "all,experts", "--lr", 1e-2
    train = "train", folder, "--data", data, "--output", run, "--self-conditioning", 1, *options
    cli(*train, "--steps", 2)
    cli(*train, "--steps", 4, "--resume")
    before, after = (lora_kit.evaluate(each, data, max_new_tokens=4, steps=2) for each in (folder, run))
    assert after["loss"] < 0.9 * before["loss"] and after["passes"] == 2


def test_the_contract_is_kept():
    assert lora_kit.check_backbone("diffusion-gemma")


def test_what_its_method_cannot_do_is_refused(folder, tmp_path):
    from lora_kit_retrieval import Encoder

    pairs = write_rows(tmp_path / "pairs.jsonl", [{"prompt": "a", "chosen": "yes", "rejected": "no"}])
    refusals = {
        "needs a likelihood or a bound": lambda: lora_kit.dpo(folder, pairs, tmp_path / "run"),
        "Retrieval fills masks": lambda: Encoder(load(folder)),
        "no --full-attention": lambda: load(folder, full_attention=True),
        "has a window": lambda: load(folder, attention="flash2"),
        "--threshold is not supported": lambda: load(folder).generate(["a"], threshold=0.5),
    }
    for cause, attempt in refusals.items():
        with pytest.raises(LoraKitError, match=cause):
            attempt()


@pytest.mark.parametrize(
    "change",
    [
        {"use_bidirectional_attention": "all"},
        {"hidden_activation": "silu"},
        {"layer_types": ["full_attention", "sliding_attention"]},
        {"per_layer_config": {"0": {"head_dim": 16}}},
        {"top_k_experts": 5},
        {"attention_k_eq_v": False},
        {"enable_moe_block": False},
        {"sliding_window": 0},
    ],
    ids=lambda change: next(iter(change)),
)
def test_what_is_not_built_is_refused_by_name(tmp_path, change):
    config = write_rows(tmp_path / "config.json", [{"text_config": DIFFUSION_GEMMA.toy_config["text_config"] | change}])
    with pytest.raises(LoraKitError, match=f"in text_config, has {next(iter(change))}="):
        lora_kit.init("diffusion-gemma", tmp_path / "toy", model_config=config)


def test_the_real_config_gives_the_real_tensors(caplog):
    hub = shared("hub/diffusiongemma-26B-A4B-it")
    model = resolve(hub, ModelSettings(tokenizer=base("nemotron"))).meta_model()
    assert "does not read" not in caplog.text
    with torch.device("meta"):
        module = their_class()(transformers.AutoConfig.from_pretrained(hub))
    ours, all_names = ({k: v.shape for k, v in each.state_dict().items()} for each in (model.module, module))
    stored = {k: v for k, v in all_names.items() if k != "lm_head.weight" and (ENCODER not in k or "layer_scalar" in k)}
    assert (len(stored), 2 * sum(map(math.prod, stored.values()))) == (1047, 51_647_562_456)
    text = {name: shape for name, shape in stored.items() if "vision" not in name}
    assert ours == text | {"lm_head.weight": (262144, 2816)}
    assert (model.block_size, model.max_length) == (256, 262144)


def test_the_real_template_trains_the_answer_and_its_end(tmp_path):
    template = shared("hub/diffusiongemma-26B-A4B-it/chat_template.jinja").read_text()
    toy = lora_kit.init("diffusion-gemma", tmp_path / "toy")
    (toy / "chat_template.jinja").write_text(template)
    model, rows = load(toy), write_rows(tmp_path / "rows.jsonl", [{"prompt": "Hi", "completion": "Hello"}])
    (one,) = CanvasLoss(CanvasOptions()).read(model, [str(rows)], DataSettings())
    assert model.tokenizer.decode(one.ids[~one.answer]).endswith("Hi<turn|>\n<|turn>model\n")
    assert model.tokenizer.decode(one.ids[one.answer]) == "Hello<turn|>" + "<|endoftext|>" * 2


@torch.no_grad()
def test_bfloat16_is_near_float32(folder, native_bfloat16):
    previous = 5 * torch.randn(4, 320, generator=torch.Generator().manual_seed(0))
    exact, rounded = (our_logits(load(folder, dtype=dtype), CLEAN[:22], previous) for dtype in ("fp32", "bf16"))
    assert all((a - b).abs().median() < 0.05 * a.std() for a, b in zip(exact, rounded, strict=True))
