"""Exported files in the real llama.cpp: its tokens, logits and answers against ours."""

import json
import random

import pytest
import tokenizers
import torch
from transformers.convert_slow_tokenizer import bytes_to_unicode

import lora_kit
from exporting.llama_cpp import answer, last_logits, needs, run, tokenize
from lora_kit_gguf import export
from lora_kit_gguf.pre_tokenizers import NAMES
from support import REFERENCE, ROOT, base, cli, close, copy, edit_json, editing, load, randomize, shared, slow

pytestmark = needs("llama-diffusion-cli", "llama-tokenize", "llama-debug", "llama-quantize")
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}
TEXTS = [
    "Hello, world! It's 1953-07-22; they'LL've paid $1,234,567.89 (or 12345678).",
    "  two spaces,   three,\ttab, trailing   \nline\n\n\nlines \r\n windows\r\n\r\n  \n ",
    "def f(x):\n    return {'a': [x ** 2, x // 3]}  # why?\n\n\n        deep\\n\\t",
    "Größe naïve café Ελληνικά русский язык ١٢٣ العربية עברית हिन्दी ไทย",
    "你好，世界。日本語のテキスト 한국어 ２０２４年 ½ ² Ⅷ",
    "🙂 👩‍👩‍👧 🇫🇷 ❤️ — “quoted” … no\u00a0break\u2003wide\u200bzero",
    "https://example.org/a_b?c=1&d=%20#e <b>bold</b> !!!\n???\r\n'S 'Re ''",
]


def random_texts(count):
    rng, pieces = random.Random(0), [*"".join(TEXTS), *" ".join(TEXTS).split(" "), *["  ", "\n", " "] * 30]
    return ["".join(rng.choices(pieces, k=rng.randint(1, 24))) for _ in range(count)]


def check_tokens(path, model, count=200):
    """All in one call. Both sides cut the text at the end token between the cases."""
    controls = "a b".join(token.content for token in model.tokenizer.added_tokens_decoder.values())
    text = model.tokenizer.eos_token.join([*TEXTS, controls, *random_texts(count)])
    assert tokenize(path, text) == model.chat.vocabulary.encode(text)


def talkative(source, folder, **options):
    """A copy that predicts only ordinary tokens: llama.cpp neither avoids the others nor prints them."""
    model = load(copy(source, folder), **options)
    ordinary = model.allowed_tokens.clone()
    ordinary[list(model.tokenizer.added_tokens_decoder)] = False
    ordinary[model.chat.vocabulary.encode_text("\0")] = False  # which would end what it prints
    head = next(name for name, module in model.module.named_modules() if module is model.module.get_output_embeddings())
    for file in folder.glob("*.safetensors"):
        with editing(file) as tensors:
            if f"{head}.weight" in tensors:
                tensors[f"{head}.weight"][~ordinary] = 0
    return folder


def check_answer(model, result, *flags, system=None):
    """The command that was printed, on a short canvas."""
    prompt, canvas = "What is the answer?", 128
    messages = [{"role": "system", "content": system}] * bool(system) + [{"role": "user", "content": prompt}]
    ids = model.chat.vocabulary.encode(model.chat.render(messages, None, "A test", True))
    count = canvas - len(ids)
    (ours,) = model.generate_ids([ids], max_new_tokens=count, steps=count, order="left-to-right")
    assert len(ours) == count > 32 and len(set(ours)) > 1
    spelt = bytes(BYTE_OF[character] for token in model.tokenizer.convert_ids_to_tokens(ours) for character in token)
    assert answer(result.command, prompt, "-ub", canvas, "--diffusion-steps", canvas, *flags) == spelt
    return count


@pytest.mark.parametrize("family", ["dream", "llada", *slow("llada_moe")])
def test_a_toy_with_an_adapter_gives_our_tokens(family, tmp_path):
    folder, adapter = talkative(base(family), tmp_path / "base"), tmp_path / "adapter"
    model = load(folder)
    model.add_adapter(rank=4, targets="all,experts" if family == "llada_moe" else "all")
    randomize(model).save_adapter(adapter)
    check_answer(model, export(adapter, tmp_path / "toy.gguf", dtype="fp32"))


@pytest.mark.parametrize("template", ["plain", *slow("raw")])
def test_our_own_templates_prompt_it_as_in_training(template, tmp_path):
    folder = talkative(base("llada"), tmp_path / "base")
    result = export(folder, tmp_path / "toy.gguf", dtype="fp32", template=template)
    check_answer(load(folder, template=template), result, "-sys", "Be brief.", system="Be brief.")


@pytest.mark.parametrize("options", [None, *slow({"enable_thinking": False, "date_string": "Monday"})])
def test_llama_cpp_does_not_set_a_templates_variables(options, tmp_path):
    folder = talkative(base("dream"), tmp_path / "base")
    own = json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
    first = "\n{{ pad_token }}{{ eos_token }}{{ date_string }}{% if enable_thinking %}Think hard.{% endif %}"
    edit_json(folder / "tokenizer_config.json", chat_template=first + own)
    result = export(folder, tmp_path / "toy.gguf", dtype="fp32", template_options=options)
    check_answer(load(folder, template_options=options), result)


def check_logits(path, model, tolerance=1e-4):
    text = TEXTS[0]
    with torch.no_grad():
        (ours,) = model.logits([model.chat.vocabulary.encode(text)])
    close(last_logits(path, text, path.parent), ours[-1], tolerance)


@pytest.mark.parametrize("family", ["dream", "llada", "llada_moe"])
def test_the_reference_adapters_give_our_logits(family, tmp_path):
    adapter = REFERENCE / family / "adapter"
    result = export(base(family), tmp_path / "toy.gguf", adapter=adapter, dtype="fp32")
    check_logits(result.output, load(family, adapter=adapter))


@pytest.mark.parametrize(
    ("name", "plan"),
    [
        ("llama", {"dora": True}),  # tied, with no biases
        ("llama", {"targets": "all,head", "modules_to_save": "input_layernorm"}),
        ("qwen2", {}),
        pytest.param("mistral", {}, marks=pytest.mark.slow),
    ],
)
def test_a_converted_model_with_new_tokens_gives_our_logits(name, plan, unmasked, tmp_path):
    model = load(unmasked(name, False), backbone="diffusion", add_tokens="world")
    model.add_adapter(rank=4, **plan)
    randomize(model).save_adapter(tmp_path / "adapter")
    result = export(tmp_path / "adapter", tmp_path / "toy.gguf", dtype="fp32")
    check_logits(result.output, model)
    check_tokens(result.output, model)


@pytest.mark.parametrize(
    ("backbone", "changes"), [("llada1", {"n_kv_heads": 2}), ("llada-moe", {"tie_word_embeddings": True})]
)
def test_random_models_with_no_merges_give_our_logits(backbone, changes, tmp_path):
    (tmp_path / "changes.json").write_text(json.dumps(changes))
    folder = lora_kit.init(backbone, tmp_path / "toy", model_config=tmp_path / "changes.json")
    check_logits(export(folder, tmp_path / "toy.gguf", dtype="fp32").output, load(folder))


def test_block_diffusion_with_full_attention_gives_our_logits(toys, tmp_path):
    options = {"backbone": "block-diffusion", "full_attention": True, "dtype": "fp32"}
    check_logits(export(toys("qwen2"), tmp_path / "toy.gguf", **options).output, load(toys("qwen2"), **options))


@pytest.mark.parametrize("options", [{"dtype": "fp16"}, {"dtype": "bf16"}, {"quantize": "q8_0"}], ids=str)
@pytest.mark.parametrize("family", ["llada_moe", *slow("llada")])
def test_lower_precisions_stay_close(family, options, tmp_path):
    model, text = load(family), TEXTS[0]
    theirs = last_logits(export(base(family), tmp_path / "toy.gguf", **options).output, text, tmp_path)
    ours = model.logits([model.chat.vocabulary.encode(text)])[0][-1]
    assert (theirs - ours).norm() < 0.05 * ours.norm()


def test_what_llama_quantize_makes_is_never_replaced(tmp_path):
    export(base("dream"), tmp_path / "toy.gguf")
    run("llama-quantize", tmp_path / "toy.gguf", tmp_path / "small.gguf", "Q4_0", 1)
    refused = cli("export", base("dream"), "--output", tmp_path / "small.gguf", succeeds=False)
    assert "something other than an earlier export" in refused.err


@pytest.mark.parametrize(("rules", "name"), NAMES.items(), ids=NAMES.values())
def test_each_pre_tokenizer_splits_as_ours_does(rules, name, tmp_path):
    """Trained on unsplit text, the tokenizer has merges that would cross any boundary that llama.cpp misses."""
    expressions, ignore_merges = rules
    steps = tokenizers.pre_tokenizers
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=ignore_merges))
    tokenizer.pre_tokenizer = as_bytes = steps.ByteLevel(add_prefix_space=False, use_regex=False)
    special = {"special_tokens": ["<|endoftext|>", "<|mask|>"], "initial_alphabet": as_bytes.alphabet()}
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=1500, show_progress=False, **special)
    tokenizer.train_from_iterator([*TEXTS, *random_texts(200)], trainer)
    splits = [steps.Split(tokenizers.Regex(expression), "isolated") for expression in expressions]
    tokenizer.pre_tokenizer = steps.Sequence([*splits, as_bytes])
    stored = json.loads(tokenizer.to_str())
    stored["model"]["vocab"]["Ġreturn"] = stored["model"]["vocab"].get("Ġreturn", 1500)
    stored["model"]["merges"] = [pair for pair in stored["model"]["merges"] if "".join(pair) != "Ġreturn"]
    (folder := tmp_path / "tokenizer").mkdir()
    (folder / "tokenizer.json").write_text(json.dumps(stored))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|endoftext|>"}))
    check_tokens(*toy_with(folder, 1504, tmp_path))


def toy_with(tokenizer, size, folder, **options):
    (folder / "size.json").write_text(json.dumps({"vocab_size": size, "hidden_size": 32}))
    toy = lora_kit.init("dream", folder / "toy", tokenizer=tokenizer, model_config=folder / "size.json", **options)
    return export(toy, folder / "toy.gguf").output, load(toy)


@pytest.mark.slow
def test_dreams_vocabulary(tmp_path):
    check_tokens(*toy_with(shared("hub/Dream-v0-Instruct-7B"), 152064, tmp_path), count=2000)


@pytest.mark.real
@pytest.mark.slow
def test_smollm_gives_our_tokens_and_logits(tmp_path):
    options = {"backbone": "dream", "mask_token": "<empty_output>"}
    result, model = export(SMOLLM, tmp_path / "smol.gguf", dtype="fp32", **options), load(SMOLLM, **options)
    check_tokens(result.output, model, count=2000)
    check_logits(result.output, model, 1e-3)


@pytest.mark.real
@pytest.mark.slow
def test_the_demo_answers_dates(tmp_path):
    if not (ROOT / "runs/demo/adapter_model.safetensors").exists():
        pytest.skip("needs the run that `make demo` writes")
    result = export(ROOT / "runs/demo", tmp_path / "demo.gguf")
    for row in map(json.loads, (ROOT / "runs/dates/test.jsonl").read_text().splitlines()[:5]):
        quick = "-ub", 64, "--diffusion-steps", 4
        # It prints any stray token beyond the end token too, and not that token.
        assert answer(result.command, row["prompt"], *quick).decode().strip().startswith(row["completion"])
        one_pass = "-ub", 48, "--diffusion-steps", 1, "--diffusion-eps", 0.001, "--top-k", 1  # which leaves none
        assert answer(result.command[:3], row["prompt"], *one_pass).decode().strip() == row["completion"]
