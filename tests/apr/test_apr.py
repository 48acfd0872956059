import contextlib
import json
import struct
import tracemalloc
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

import lora_kit
from apr.writer import adjacent_pairs, file_bytes, gguf_name, imported, own_4_bit, own_8_bit, plain
from lora_kit import LoraKitError
from lora_kit.model.loading import resolve
from lora_kit.settings import ModelSettings
from lora_kit.sources import load_tokenizer
from lora_kit_apr.container import Entry
from lora_kit_apr.dtypes import decoder
from support import base, cli, close, copy, editing, load, logits, randomize, shared, slow, toy_data, write_rows

TEXT = "It's 12,345 km  to Zürich.\n\n\tdef f(x): return x**2 # 日本語 🙂 <|im_end|> e\u0301 <b>"
UP = "model.layers.0.mlp.up_proj.weight"


@pytest.fixture(scope="module")
def original(toys):
    return load(toys("llama"))


@pytest.fixture
def parts(toys, original):
    return imported(toys("llama"), original.tokenizer)


@pytest.fixture
def write(tmp_path):
    def write(*parts, name="model.apr", **options):
        (tmp_path / name).write_bytes(file_bytes(*parts, **options))
        return tmp_path / name

    return write


def source(path, **options):
    return resolve(path, ModelSettings(**options)).source


@pytest.mark.parametrize("name", ["llama", "qwen2"])
@pytest.mark.parametrize(
    "rename", [str, lambda name: name.removeprefix("model."), gguf_name], ids=["hub", "bare", "gguf"]
)
def test_the_same_model_in_each_style_of_name(toys, write, name, rename):
    model = load(toys(name))
    metadata, tensors = imported(toys(name), model.tokenizer)
    if rename is gguf_name and name == "llama":
        tensors = adjacent_pairs(tensors, 16)
    path = write(
        metadata, {rename(key): value for key, value in tensors.items()} | {"__training__.m": (6, (2,), b"ab")}
    )
    ours = load(path)
    assert ours.backbone.name == "causal-lm" and ours.origin()["base"]["weights"] == model.origin()["base"]["weights"]
    close(logits(ours), logits(model), 0)
    close(logits(load(path, backbone="dream")), logits(load(toys(name), backbone="dream")), 0)


@pytest.mark.parametrize("options", [{"footer": False}, {"checksum": False}, {"magic": b"APR2"}, {"flags": 0}])
def test_what_other_writers_do(parts, write, original, options):
    metadata, tensors = parts
    metadata |= {"n_heads": metadata.pop("num_heads"), "model.norm_eps": metadata.pop("rms_norm_eps")}
    metadata["model_config"] = json.dumps({"rope_theta": metadata.pop("rope_theta")})
    guessed = {name: (0, (len(raw) // 256, 64), raw) for name, (_, _, raw) in tensors.items()}
    close(logits(load(write(metadata, guessed, **options))), logits(original), 0)


@pytest.mark.parametrize(
    "sign", [{"original_format": "gguf"}, {"original_format": "GGUF"}, {"tokenizer.model": "gpt2"}]
)
def test_rows_from_gguf_are_reordered(parts, write, original, sign):
    path = write(parts[0] | sign, adjacent_pairs(parts[1], 16))
    close(logits(load(path)), logits(original), 0)
    assert not source(path).earlier_readings()


def test_rows_from_safetensors_are_reordered_only_on_request(parts, write, original, tmp_path):
    assert parts[0]["rope_type"] == 0
    close(logits(load(write(parts[0] | {"original_format": "safetensors"}, parts[1]))), logits(original), 0)
    (config := tmp_path / "config.json").write_text('{"rope_type": 0}')
    path = write(parts[0], adjacent_pairs(parts[1], 16), name="adjacent.apr")
    close(logits(load(path, model_config=config)), logits(original), 0)


@pytest.mark.parametrize("shape", [(320, 64), (0,)])
def test_a_tied_head_of_no_bytes(toys, original, write, tmp_path, shape):
    with editing(copy(toys("llama"), tmp_path / "bf16") / "model.safetensors") as stored:
        stored.update({name: tensor.bfloat16() for name, tensor in stored.items()})
    metadata, tensors = imported(tmp_path / "bf16", original.tokenizer)
    assert tensors["lm_head.weight"][2] == b""
    tensors["lm_head.weight"] = 30, shape, b""
    close(logits(load(write(metadata, tensors))), logits(load(tmp_path / "bf16")), 0)
    with pytest.raises(LoraKitError, match="not tied"):
        load(write(metadata | {"tied_embeddings": False}, tensors, name="untied.apr"))


def test_a_missing_chat_template_is_mentioned_once(parts, write, toys, tmp_path):
    data = toy_data(tmp_path / "d.jsonl", 1)
    assert cli("eval", write(*parts), "--data", data).err.count("has no chat template") == 1
    assert (
        "no chat template"
        not in cli("preview", tmp_path / "model.apr", "--data", data, "--tokenizer", base("llada2")).err
    )
    path = write(parts[0] | {"chat_format": "chatml"}, parts[1], name="chat.apr")
    shown = cli("preview", path, "--data", data)
    assert "no chat template" not in shown.err and "im_start" in shown.out


EARLIER = Path(__file__).parent / "earlier"
"""A run that 0.1.0 stopped after two of its four steps on model.apr, and its logits then and had it finished."""


def earlier_logits(model):
    with torch.no_grad():
        return model.logits([[5, 17, 200, 31, 8, 99, 4]])[0]


def test_an_adapter_trained_on_reordered_rows_loads_and_merges_as_it_was_trained(tmp_path, caplog):
    path, run, wanted = EARLIER / "model.apr", EARLIER / "run", load_file(EARLIER / "logits.safetensors")["stopped"]
    model = load(path, adapter=run)
    close(earlier_logits(model), wanted)
    assert caplog.text.count("wrongly reordered") == 1
    model.save_adapter(tmp_path / "again")
    close(earlier_logits(load(tmp_path / "again")), wanted)
    lora_kit.merge(path, tmp_path / "merged", adapter=run, dtype="fp32")
    close(earlier_logits(load(tmp_path / "merged")), wanted)
    close(earlier_logits(load(tmp_path / "again", no_adapter=True)), earlier_logits(load(path)), 0)
    with pytest.raises(LoraKitError, match=r"wrongly reordered.*adapter="):
        load(path).load_adapter(run)


def test_a_run_begun_on_reordered_rows_resumes_to_what_it_would_have_become(tmp_path):
    options = {"targets": ["qv"], "rank": 2, "steps": 4, "batch_size": 2, "lr": 0.01, "save_every": 2, "dtype": "fp32"}
    run = copy(EARLIER / "run", tmp_path / "run")
    resumed = lora_kit.train(EARLIER / "model.apr", EARLIER / "data.jsonl", run, resume=True, **options)
    close(earlier_logits(resumed.model), load_file(EARLIER / "logits.safetensors")["finished"])


def decoded(code, shape, raw):
    return decoder(Entry(code, shape, 0, len(raw)))(np.frombuffer(raw, np.uint8)).view(shape).float()


def test_plain_and_own_dtypes():
    values = torch.randn(5, 9, generator=torch.Generator().manual_seed(0))
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        close(decoded(*plain(values.to(dtype))), values.to(dtype).float(), 0)
    close(decoded(2, *plain(values.bfloat16())[1:]), values.bfloat16().float(), 0)
    for encode, codes, levels in ((own_4_bit, (8, 128), 7), (own_8_bit, (9, 129), 127)):
        for code in codes:
            close(decoded(code, *encode(values)[1:]), values, 0.51 * float(values.abs().max()) / levels)
    assert decoded(128, (2,), struct.pack("<e", 0.5) + b"\x1f" + bytes(15)).tolist() == [3.5, -3.5]
    assert not decoded(128, (2,), struct.pack("<e", np.inf) + bytes(16)).any()


@pytest.mark.parametrize(("code", "kind"), [(12, "Q4_K"), (14, "Q6_K"), (2, "Q4_0"), (8, "Q8_0")])
def test_ggml_blocks_whole_and_with_padded_rows(code, kind):
    kind = gguf.GGMLQuantizationType[kind]
    size, length = gguf.GGML_QUANT_SIZES[kind]
    raw = np.random.default_rng(0).integers(0, 60, (4, 2 * length), dtype=np.uint8)
    wanted = torch.from_numpy(gguf.dequantize(raw, kind))
    for shape in ((4, 2 * size), (16, size // 2)):
        close(decoded(code, shape, raw.tobytes()), wanted.view(shape), 0)
    close(decoded(code, (4, size + 7), raw.tobytes()), wanted[:, : size + 7], 0)


def test_every_command(parts, write, tmp_path):
    metadata, tensors = parts
    tensors[UP] = own_4_bit(decoded(*tensors[UP]))
    path, data, run = write(metadata, tensors), toy_data(tmp_path / "d.jsonl", 4), tmp_path / "run"
    cli("preview", path, "--data", data)
    cli("train", path, "--data", data, "--output", run, "--steps", 2, "--lr", 0.01, "--quantize", "nf4")
    cli("spin", run, "--data", data, "--output", tmp_path / "spin", "--rounds", 1)
    cli("eval", run, "--data", data)
    assert json.loads(cli("inspect", run, "--json").out)["model"]["source"] == str(path)
    cli("merge", run, "--output", tmp_path / "merged", "--dtype", "fp32")
    close(logits(load(tmp_path / "merged")), logits(load(run)))
    corpus = write_rows(tmp_path / "c.jsonl", [{"id": "a", "text": "wing lift"}])
    cli("retrieval", "encode", path, "--backbone", "dream", "--data", corpus, "--output", tmp_path / "index")
    assert "wing lift" in cli("retrieval", "search", tmp_path / "index", "--query", "lift").out


def test_what_the_file_lacks_is_supplied_and_remembered(parts, write, toys, original, tmp_path):
    path = write({}, parts[1])
    config, tokenizer = toys("llama") / "config.json", toys("llama")
    with pytest.raises(LoraKitError, match=r"architecture.*--model-config"):
        load(path)
    with pytest.raises(LoraKitError, match=r"no embedded vocabulary.*model\.tokenizer\.json"):
        load(path, model_config=config)
    model = load(path, model_config=config, tokenizer=tokenizer)
    close(logits(model), logits(original), 0)
    model.add_adapter()
    randomize(model).save_adapter(tmp_path / "adapter")
    for loaded in (load(tmp_path / "adapter"), load(path, adapter=tmp_path / "adapter")):
        close(logits(loaded), logits(model), 0)
    path.with_suffix(".tokenizer.json").write_bytes((tokenizer / "tokenizer.json").read_bytes())
    assert load(path, model_config=config).tokenizer.encode(TEXT) == original.tokenizer.encode(TEXT)


@pytest.mark.parametrize("is_real", [False, *slow(True)])
def test_qwen2s_vocabulary(is_real, toys, write):
    real = transformers.Qwen2Tokenizer.from_pretrained(shared("hub/Dream-v0-Instruct-7B") if is_real else base("dream"))
    ours = load_tokenizer(source(write(*imported(toys("qwen2"), real))))
    text = f"{TEXT}<tool_call><|mask|>"
    assert ours.encode(text) == real.encode(text) and ours.eos_token == real.eos_token


def test_sentencepiece_style(parts, write):
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{n:02X}>" for n in range(256)), "▁", "a", "b", "▁a", "▁ab"]
    own = {"vocabulary": tokens, "merges": ["▁ a", "▁a b"], "bos_token_id": 1, "eos_token_id": 2}
    ours = load_tokenizer(source(write(parts[0] | {f"tokenizer.{k}": v for k, v in own.items()}, parts[1])))
    assert ours.convert_ids_to_tokens(ours.encode("ab a\n</s>")) == ["<s>", "▁ab", "▁a", "<0x0A>", "</s>"]


@pytest.mark.real
@pytest.mark.slow
def test_smollm2(write):
    model = load("HuggingFaceTB/SmolLM2-135M-Instruct")
    ours = load(write(*imported(model.source.folder, model.tokenizer)))
    text = model.tokenizer.apply_chat_template([{"role": "user", "content": TEXT}], tokenize=False)
    ids = model.tokenizer.encode(text)
    assert ours.tokenizer.encode(text) == ids
    assert ours.chat.vocabulary.control_ids == model.chat.vocabulary.control_ids
    with torch.no_grad():
        close(ours.logits([ids]), model.logits([ids]), 0)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        *(
            ({"flags": bit}, cause)
            for bit, cause in {1: "LZ4", 2: "zstd", 4: "encrypted", 16: "sharded", 2048: "column"}.items()
        ),
        ({"magic": b"APR1"}, "older"),
        ({"magic": b"APRN"}, "classical"),
        ({"magic": b"GGUF"}, "not an .apr"),
    ],
)
def test_kinds_that_are_refused(parts, write, options, cause):
    assert cause in cli("inspect", write(*parts, **options), succeeds=False).err


@pytest.mark.parametrize(
    ("metadata", "tensors", "cause"),
    [
        ({"architecture": "whisper", "model_type": "llama"}, {}, "whisper"),
        ({"rope_theta": None}, {}, "does not say its rope_theta"),
        ({"num_layers": 10**9}, {}, "its tensors show 2"),
        ({"num_heads": "four"}, {}, "num_attention_heads='four'"),
        ({"rope_theta": 5e5, "max_position_embeddings": 131072}, {}, "rope_scaling"),
        ({"tokenizer.merges": ["no such"]}, {}, "do not fit its vocabulary"),
        ({"tokenizer.merges": []}, {}, "no embedded vocabulary with merges"),
        ({"tied_embeddings": False}, {"lm_head.weight": None}, "not tied"),
        ({"tokenizer.pre_type": "new"}, {}, "pre-tokenizer 'new'"),
        ({}, {UP: (0, (2**40, 2**40), bytes(8))}, "do not fit its shape"),
        ({}, {UP: (77, (1,), bytes(8))}, "dtype 77"),
        ({}, {UP: plain(torch.ones(64, 128).half())}, "misshapen"),
        ({}, {UP: plain(torch.full((128, 64), torch.nan))}, "not finite"),
        ({}, {"rope_freqs.weight": plain(torch.ones(8))}, "surplus"),
    ],
)
def test_contents_that_are_refused(parts, write, metadata, tensors, cause):
    with pytest.raises(LoraKitError, match=cause):
        load(write(parts[0] | metadata, {name: t for name, t in (parts[1] | tensors).items() if t}))


@pytest.fixture(scope="module")
def fuzzed(toys, original, tmp_path_factory):
    """Opens bytes as a model, and reads all of it."""
    path = tmp_path_factory.mktemp("fuzz") / "model.apr"

    def read(data):
        path.unlink(missing_ok=True)  # earlier maps of it may be alive
        path.write_bytes(data)
        tracemalloc.start()
        try:
            opened = source(path)
            return [opened.read(name) for name in opened.tensors()], opened.tokenizer_folder()
        finally:
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            assert peak < 64 << 20

    parts = imported(toys("llama"), original.tokenizer)
    read(file_bytes(*parts))
    return read, parts


@settings(max_examples=100)
@given(st.data())
def test_any_damage_is_noticed_given_checksums(fuzzed, data):
    read, whole = fuzzed[0], bytearray(file_bytes(*fuzzed[1]))
    at = data.draw(st.integers(0, 8000) | st.integers(0, len(whole) - 5))
    if data.draw(st.booleans()):
        del whole[at:]
    else:
        whole[at] ^= data.draw(st.integers(1, 255))
    with pytest.raises(LoraKitError):
        read(whole)


@settings(max_examples=150)
@given(st.data())
def test_without_checksums_damage_causes_no_other_error(fuzzed, data):
    read, whole = fuzzed[0], bytearray(file_bytes(*fuzzed[1], footer=False, checksum=False))
    index_at, data_at = struct.unpack_from("<QQ", whole, 24)
    for at in data.draw(st.lists(st.integers(4, 39) | st.integers(index_at, data_at), min_size=1, max_size=3)):
        whole[at] = data.draw(st.integers(0, 255))
    with contextlib.suppress(LoraKitError):
        assert read(whole)[0]


@settings(max_examples=150)
@given(st.data())
def test_odd_metadata_causes_no_other_error(fuzzed, data):
    read, (metadata, tensors) = fuzzed
    others = (
        "rope_type",
        "special_tokens",
        "model_config",
        "tokenizer.token_type",
        "tokenizer.bos_token_id",
        "head_dim",
    )
    leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3)
    values = leaves | st.lists(leaves, max_size=2) | st.dictionaries(st.just("eos_token"), leaves)
    changes = data.draw(st.dictionaries(st.sampled_from([*metadata, *others]), values, min_size=1, max_size=2))
    with contextlib.suppress(LoraKitError):
        assert read(file_bytes(metadata | changes, tensors))[0]
