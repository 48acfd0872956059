"""--trace, and a decoder that is given as its class."""

import json

import pytest

import lora_kit
from lora_kit import LoraKitError
from lora_kit.decoding import CanvasDecoder
from support import base, cli, load, read_rows, toy_data

OPTIONS = {"max_new_tokens": 6, "end_penalty": 99}


def test_a_trace_has_each_pass_with_the_models_own_confidences(tmp_path):
    model, trace = load("llada"), tmp_path / "trace.jsonl"
    (text,) = model.generate(["Hi"], trace=trace, trace_plot=tmp_path / "order.png", steps=3, **OPTIONS)
    lines, prompt = read_rows(trace), model.chat.encode([{"role": "user", "content": "Hi"}])
    assert [text] == model.generate(["Hi"], steps=3, **OPTIONS) == [model.chat.vocabulary.decode(lines[-1]["canvas"])]
    canvas = [model.mask_id] * 6
    for number, line in enumerate(lines, 1):
        logits = model.logits([prompt + canvas])[0][-6:].masked_fill(~model.allowed_tokens, -1e9)
        best = logits.softmax(-1).amax(-1).tolist()
        wanted = [
            pytest.approx(each, abs=1e-5) if token == model.mask_id else None
            for each, token in zip(best, canvas, strict=True)
        ]
        assert (line["pass"], line["confidences"], len(line["filled"])) == (number, wanted, 2)
        assert line["filled"] == [at for at in range(6) if line["canvas"][at] != canvas[at]]
        assert [each is None for each in line["tokens"]] == [each == model.mask_id for each in line["canvas"]]
        canvas = line["canvas"]
    assert (tmp_path / "order.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("llada2", []),
        ("llama", ["--drafter", "lookup"]),
        ("t5", []),
        ("diffusion-gemma", []),
        ("dream", ["--choices", "a,bc"]),
    ],
)
def test_every_answer_of_a_file_is_traced(family, flags, toys, tmp_path):
    files = [
        "--data",
        toy_data(tmp_path / "d.jsonl", 2),
        "--output",
        tmp_path / "out.jsonl",
        "--trace",
        tmp_path / "t.jsonl",
    ]
    cli("generate", toys(family), *files, "--trace-plot", tmp_path / "a.png", "--max-new-tokens", 4, *flags)
    lines = read_rows(tmp_path / "t.jsonl")
    passes = [[line["pass"] for line in lines if line["prompt"] == number] for number in range(2)]
    assert passes == [list(range(1, each["passes"] + 1)) for each in read_rows(tmp_path / "out.jsonl")]


def test_a_trace_replaces_only_a_trace(tmp_path):
    flags = "generate", base("dream"), "--prompt", "Hi", "--max-new-tokens", 2, "--trace"
    for _ in range(2):
        cli(*flags, tmp_path / "t.jsonl")
    (tmp_path / "mine.jsonl").write_text(json.dumps({"text": "mine"}))
    assert "something other than a trace" in cli(*flags, tmp_path / "mine.jsonl", succeeds=False).err
    assert "--trace-plot" in cli(*flags, tmp_path / "order.png", succeeds=False).err


class Backwards(CanvasDecoder):
    def fill(self, choice):
        self.ids[self.masks[-1]] = choice.tokens[-1]
        return not len(self.masks)


def test_a_decoder_can_be_given_as_its_class(tmp_path):
    model = load()
    model.generate(["Hi"], decoder=Backwards, trace=tmp_path / "t.jsonl", **OPTIONS)
    assert [line["filled"] for line in read_rows(tmp_path / "t.jsonl")] == [[5], [4], [3], [2], [1], [0]]
    result = lora_kit.evaluate(model, toy_data(tmp_path / "d.jsonl", 2), decoder=Backwards, **OPTIONS)
    assert json.loads(json.dumps(result))["decoding"]["decoder"] == "Backwards"
    with pytest.raises(LoraKitError, match="Give a subclass of"):
        model.generate(["Hi"], decoder=dict)
