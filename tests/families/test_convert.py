"""Causal checkpoints as diffusion models, and tokens that a base lacks."""

import json

import numpy as np
import peft
import pytest
import torch
import transformers

import lora_kit
from lora_kit import Engine, LoraKitError
from lora_kit.objectives import likelihood_draw, masked, token_losses
from support import IDS, cli, close, copy, edit_json, example, gradients, load, logits, randomize, toy_data, write_rows
from toy_models import stock_logits

WORDS = ["<city>", "<year>"]


@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen2", "qwen3"])
def test_in_blocks_of_one_it_is_the_causal_model(kind, toys, caplog):
    theirs = transformers.AutoModelForCausalLM.from_pretrained(toys(kind))
    model, one = load(toys(kind), backbone="block-diffusion", block_size=1), example(5, 9)
    close(logits(model), stock_logits(theirs, IDS))
    wanted = torch.nn.functional.cross_entropy(
        stock_logits(theirs, [one.ids.tolist()])[4:-1], torch.from_numpy(one.ids[5:]), reduction="none"
    )
    close(token_losses(model, [masked(model, one, one.answer, 1.0)])[0], wanted)
    options = {"max_new_tokens": 6, "end_penalty": 99}
    causal = load(toys(kind))
    causal.allowed_tokens = model.allowed_tokens
    assert model.generate_ids(IDS, **options) == causal.generate_ids(IDS, **options)
    everything = torch.zeros(1, 1, len(IDS[1]), len(IDS[1]))
    full = load(toys(kind), backbone="diffusion")
    close(full.logits(IDS)[1], theirs(torch.tensor(IDS[1:]), attention_mask=everything).logits[0])
    assert "does not read" not in caplog.text


def test_what_cannot_be_converted(toys, tmp_path):
    with pytest.raises(LoraKitError, match="model_type='gemma'"):
        load(toys("gemma"), backbone="diffusion")
    edit_json(copy(toys("qwen3"), tmp_path / "qwen") / "config.json", use_sliding_window=True)
    with pytest.raises(LoraKitError, match="use_sliding_window"):
        load(tmp_path / "qwen", backbone="diffusion")
    edit_json(copy(toys("mistral"), tmp_path / "mistral") / "config.json", sliding_window=16)
    with pytest.raises(LoraKitError, match="the model takes 16"):
        logits(load(tmp_path / "mistral", backbone="diffusion"))
    config = json.loads((tmp_path / "mistral/config.json").read_text()) | {"max_position_embeddings": 9000}
    del config["sliding_window"]
    for window, longest in (({}, transformers.MistralConfig().sliding_window), ({"sliding_window": None}, 9000)):
        (tmp_path / "mistral/config.json").write_text(json.dumps(config | window))
        assert load(tmp_path / "mistral", backbone="diffusion").max_length == longest


def seen_while_decoding(model, clean, noisy, position):
    """The logits for a position, from a plain pass over the finished blocks and its own."""
    start = position // model.block_size * model.block_size
    ids = np.concatenate([clean[:start], noisy[start : start + model.block_size]])
    return model.logits([ids])[0][max(position - 1, 0)]


@torch.no_grad()
@pytest.mark.parametrize("prompt", [0, 4, 6])
def test_shifted_training_and_likelihood_see_what_decoding_sees(prompt, toys):
    model, one = load(toys("qwen3"), backbone="block-diffusion", block_size=4), example(prompt, 14)
    drawn = likelihood_draw(model, one, np.random.default_rng(0))
    at = np.sort(np.array([np.flatnonzero(one.ids == target)[-1] for target in drawn.targets]))
    masks = [one.answer, one.answer & (np.arange(len(one)) % 8 == 0), np.isin(np.arange(len(one)), at)]
    for mask, item in zip(masks, [*(masked(model, one, mask, 1.0) for mask in masks[:2]), drawn], strict=True):
        noisy = np.where(mask, model.mask_id, one.ids)
        wanted = [seen_while_decoding(model, one.ids, noisy, position) for position in np.flatnonzero(mask)]
        close(model.head(model.states([item.segment])), torch.stack(wanted))


@torch.no_grad()
def test_shifted_decoding_equals_plain_passes_with_and_without_shared_keys(toys):
    model = load(toys("qwen3"), backbone="block-diffusion", block_size=4)
    barred = ~model.allowed_tokens
    barred[list(model.stop_ids)] = True
    engine = Engine(model)
    for length in (8, 8, 10, 3):
        ids = np.array([*range(20, 20 + length), *[model.mask_id] * (20 - length)])
        made = engine.add(ids[:length].copy(), max_new_tokens=20 - length, steps=20 - length, end_penalty=1e9)
        list(engine.run())
        while len(masks := np.flatnonzero(ids == model.mask_id)):
            masks = masks[masks // 4 == masks[0] // 4]
            rows = torch.stack([seen_while_decoding(model, ids, ids, position) for position in masks])
            best = rows.masked_fill(barred, -torch.inf).softmax(-1).max(-1)
            ids[masks[best.values.argmax()]] = best.indices[best.values.argmax()]
        assert made.ids == ids[length:].tolist()


@pytest.mark.filterwarnings("error:Found (missing|unexpected) adapter keys")
@pytest.mark.parametrize(("kind", "spare"), [("llama", False), ("qwen3", False), ("qwen3", True)])
def test_the_mask_and_added_tokens_are_trained_and_kept(kind, spare, unmasked, tmp_path):
    folder = unmasked(kind, spare)
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "<city>?", "completion": "In <year>."}] * 4)
    options = {"backbone": "block-diffusion", "add_tokens": WORDS}
    start = load(folder, **options)
    ids = start.tokenizer.convert_tokens_to_ids(["<|mask|>", *WORDS])
    assert ids == [303, 304, 305] and start.mask_id == 303 and start.vocabulary_size == (320 if spare else 306)
    model = lora_kit.train(folder, data, tmp_path / "run", steps=2, lr=0.02, dtype="fp32", **options).model
    sequences = [[5, *ids, 9, 303]]
    wanted = model.logits(sequences)[0].detach()

    assert lora_kit.merge(tmp_path / "run", tmp_path / "merged", verify=True).logit_drift < 1e-4
    merged = load(tmp_path / "merged")
    for end, trained in (("input", ids), ("output", ids if kind == "llama" else ids[1:])):
        before, after = (getattr(each.module, f"get_{end}_embeddings")().weight for each in (start, merged))
        assert (before != after).any(1).nonzero().flatten().tolist() == trained
    start.load_adapter(tmp_path / "run")
    for again in (merged, start, load(tmp_path / "run"), load(tmp_path / "run", merge=True)):
        close(again.logits(sequences)[0], wanted)
        assert again.mask_id == 303 and again.chat.vocabulary.encode_text("<city><year>") == ids[1:]

    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run")
    close(stock_logits(theirs, sequences), load(tmp_path / "run", block_size=1).logits(sequences)[0])
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "merged").mask_token_id == 303


def test_a_model_in_blocks_can_go_on_as_one_with_full_attention(unmasked, tmp_path):
    model = load(unmasked("qwen3", False), backbone="block-diffusion", block_size=4)
    model.add_adapter()
    model.save_adapter(tmp_path / "blocks")
    data, output = toy_data(tmp_path / "d.jsonl", 2), tmp_path / "full"
    shown = cli("train", tmp_path / "blocks", "--backbone", "diffusion", "--data", data, "--output", output)
    assert shown.err.count("was trained with --backbone block-diffusion") == 1
    assert (load(output).pattern, load(output).mask_id) == ("full", model.mask_id)


def test_rows_have_the_gradients_of_a_whole_table(unmasked):
    model = load(unmasked("llama", False), backbone="diffusion", add_tokens=WORDS)
    one = example(3, 6)
    one.ids[[1, 4, 5]] = 304, 305, 304

    def gradient(key):
        token_losses(model, [masked(model, one, one.answer & (np.arange(9) != 5), 1.0)])[0].sum().backward()
        return next(value for name, value in gradients(model).items() if key in name)

    model.add_adapter("rows")
    rows = gradient("trainable_tokens")
    model.remove_adapter("rows")
    model.add_adapter("whole", modules_to_save="embedding,head")
    assert rows.abs().amax(1).min() > 1e-3
    close(rows, gradient("embed_tokens.weight")[303:])


@pytest.mark.parametrize(
    ("kind", "plan"),
    [
        ("llama", {"targets": "query,head"}),
        ("llama", {"modules_to_save": "embedding,head"}),
        ("qwen3", {"targets": "query,head"}),
        ("qwen3", {"modules_to_save": "embedding"}),
    ],
    ids=str,
)
def test_new_rows_go_with_other_plans(kind, plan, unmasked, tmp_path):
    model = load(unmasked(kind, False), backbone="block-diffusion", block_size=1, add_tokens=WORDS)
    model.add_adapter(**plan)
    randomize(model).save_adapter(tmp_path / "adapter")
    sequences = [[303, 304, 305]]
    lora_kit.merge(tmp_path / "adapter", tmp_path / "merged")
    for name in ("adapter", "merged"):
        close(load(tmp_path / name).logits(sequences), model.logits(sequences))
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    close(stock_logits(theirs, sequences), model.logits(sequences)[0])


def test_a_plan_may_not_leave_new_rows_of_a_tied_table_untrained(unmasked):
    model = load(unmasked("llama", False), backbone="diffusion", add_tokens=WORDS)
    for plan in ({"targets": "embedding"}, {"modules_to_save": "embedding"}, {"modules_to_save": "head"}):
        with pytest.raises(LoraKitError, match="Name both embedding and head"):
            model.add_adapter(**plan)


@pytest.mark.parametrize("name", ["gpt2", "llada2"])
def test_any_backbone_takes_new_tokens(name, toys, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "<city>?", "completion": "<year>"}])
    run = "train", toys(name), "--data", data, "--output", tmp_path / "run"
    cli(*run, "--add-tokens", "<city>,<year>", "--steps", 1)
    cli("train", "--config", tmp_path / "run/config.toml", "--steps", 2, "--resume")
    model = load(tmp_path / "run")
    assert len(model.chat.vocabulary.encode_text("<city><year>")) == 2
    assert any("trainable_tokens" in key for key in model.adapter_parameters())
    assert ["token", "rows", "2"] in map(str.split, cli("inspect", tmp_path / "run").out.splitlines())
    with pytest.raises(LoraKitError, match="not trained with these --add-tokens"):
        load(tmp_path / "run", add_tokens="<other>")
    with pytest.raises(LoraKitError, match="a control token already"):
        load(toys(name), add_tokens="<|endoftext|>")


def test_a_run_says_which_backbone_and_loss_it_took(toys, unmasked, tmp_path):
    def train(model, *options):
        return cli("train", model, "--data", toy_data(tmp_path / "d.jsonl", 2), "--output", tmp_path / "run", *options)

    causal = train(toys("qwen3"), "--dry-run")
    assert "causal-lm" in causal.out and "next-token prediction" in causal.out
    assert "--backbone causal-diffusion or --backbone block-diffusion or --backbone diffusion" in causal.err
    assert "No installed backbone converts gpt2" in train(toys("gpt2"), "--dry-run").err
    assert "masked diffusion" in train(toys("dream"), "--dry-run").out
    shown = train(unmasked("qwen3", True), "--backbone", "block-diffusion")
    assert "Backbone: block-diffusion. Loss: block diffusion in blocks of 8" in shown.err
    assert "rows of <|mask|>" in shown.err and "trains a causal model" not in shown.err
    assert json.loads((tmp_path / "run/adapter_config.json").read_text())["trainable_token_indices"] == [303]
    theirs = transformers.AutoModelForCausalLM.from_pretrained(unmasked("qwen3", True))
    peft.get_peft_model(theirs, peft.LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp_path / "theirs")
    continued = train(tmp_path / "theirs", "--backbone", "block-diffusion", "--dry-run", "--overwrite")
    assert "has no rows for <|mask|>" in continued.err


def test_a_conversion_that_is_far_too_short_says_so_before_it_starts(toys, tmp_path):
    data = write_rows(
        tmp_path / "rows.jsonl", [{"prompt": "a", "completion": "q" * 8}]
    )  # after a space, and before an end token

    def notices(model, *options):
        same = "--data", data, "--output", tmp_path / "new", "--batch-size", 2, "--template", "plain", "--dry-run"
        return cli("train", model, *same, *options).err

    def converting(backbone, steps, model=None):
        return notices(model or toys("llama"), "--backbone", backbone, "--steps", steps)

    short = converting("causal-diffusion", 100)
    assert "about 2,000 answer tokens" in short and "at least 20,000" in short and "give --backbone" not in short
    in_blocks = converting("block-diffusion", 10_000)
    assert "save few passes" in short and "far worse" in in_blocks and "give --backbone causal-diffusion" in in_blocks
    assert "This conversion" not in converting("causal-diffusion", 1000) + converting("causal-lm", 1)
    lora_kit.train(toys("llama"), data, tmp_path / "run", backbone="block-diffusion", steps=1)
    lora_kit.merge(tmp_path / "run", tmp_path / "merged")
    for converted in (tmp_path / "run", tmp_path / "merged"):
        assert "This conversion" not in notices(converted)
        assert "This conversion" in converting("diffusion", 1, converted)
