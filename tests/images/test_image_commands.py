"""Every command that takes a prompt takes one with images."""

import gc
import io
import json

import openai
import pytest

import lora_kit
import lora_kit_rl
from images.seeing_toys import asking, data_url, picture
from lora_kit import LoraKitError
from lora_kit_images import pictures
from lora_kit_images.seeing import Images
from serve.serving import chat, served, texts
from support import cli, close, load, write_rows

NAMES = ("red", "green", "blue", "grey")
WHOLE = {"processor_options": "do_image_splitting=false"}


@pytest.fixture
def rows(tmp_path):
    for seed, name in enumerate(NAMES):
        picture(seed).save(tmp_path / f"{name}.png")
    found = [{"prompt": "what is it", "completion": name, "image": f"{name}.png"} for name in NAMES]
    return write_rows(tmp_path / "rows.jsonl", found)


@pytest.fixture
def encoded(monkeypatch):
    """The keys of the images that go through a tower."""
    keys, encode = [], Images._encode
    monkeypatch.setattr(Images, "_encode", lambda self, one, like: keys.append(one.key) or encode(self, one, like))
    return keys


@pytest.mark.parametrize("backbone", ["causal-lm", "block-diffusion"])
def test_a_run_learns_from_images_that_it_encodes_once(backbone, smolvlm, rows, tmp_path, encoded, monkeypatch):
    run, options = tmp_path / "run", {"steps": 80, "batch_size": 4, "lr": 1e-2, "targets": "all,head", **WHOLE}
    options |= {"weighting": "none", "min_noise": 1, "max_noise": 1} if "diffusion" in backbone else {}
    lora_kit.train(smolvlm, rows, run, backbone=backbone, **options)
    assert len(encoded) == len(set(encoded)) == 4
    assert lora_kit.evaluate(run, rows)["exact_match"] == 1
    assert cli("generate", run, "--prompt", "what is it", "--image", tmp_path / "blue.png").out.strip() == "blue"
    monkeypatch.setattr("sys.stdin", io.StringIO(f"/image nowhere.png\n/image '{tmp_path}/grey.png'\nwhat is it\n"))
    assert cli("chat", run).out.strip() == "grey"
    assert "<global-img><image><image><image><image><fake" in cli("preview", run, "--data", rows).out
    lora_kit.merge(run, tmp_path / "merged")
    tuned, merged = load(run), load(tmp_path / "merged")
    ids = tuned.chat.encode(asking(picture(0)))
    assert ids == merged.chat.encode(asking(picture(0)))
    close(merged.logits([ids]), tuned.logits([ids]), 1e-3)


def test_resuming_notices_a_changed_image(gemma, rows, tmp_path):
    options = {"steps": 2, "batch_size": 2, "quantize": "nf4", "resume": True}
    answers = "generate", gemma, "--data", rows, "--output", tmp_path / "answers.jsonl", "--steps", "1", "--resume"
    for _ in range(2):
        lora_kit.train(gemma, rows, tmp_path / "run", **options)
        cli(*answers, "--max-new-tokens", "4")
    picture(9).save(tmp_path / "blue.png")
    with pytest.raises(LoraKitError, match=r"the data \(--data\) is different"):
        lora_kit.train(gemma, rows, tmp_path / "run", **options)
    assert "line 3 answers another prompt" in cli(*answers, "--max-new-tokens", "4", succeeds=False).err


def test_rows_that_differ_only_in_their_image_are_held_out_apart(smolvlm, rows, tmp_path, caplog):
    lines = rows.read_text().splitlines()
    train, held = (write_rows(tmp_path / f"{n}.jsonl", map(json.loads, lines[n::2])) for n in range(2))
    lora_kit.train(smolvlm, train, tmp_path / "run", eval_data=held, steps=1)
    assert "not held out" not in caplog.text
    lora_kit.evaluate(tmp_path / "run", rows, loss_only=True)
    assert "2 of 4 rows are not held out" in caplog.text


def test_grpo_and_dpo(smolvlm, tmp_path, encoded):
    shown, options = [], {"steps": 2, "batch_size": 2, "backbone": "block-diffusion", **WHOLE}

    def reward(completions, image, **_):
        shown.extend(image)
        return list(range(len(completions)))

    rows = [{"prompt": "what is it", "image": picture(seed)} for seed in range(2)]
    for _ in range(2):  # the second time, other objects hold the same images
        more = {"reward": [reward], "group_size": 2, "max_new_tokens": 8, "resume": True}
        lora_kit_rl.grpo(
            smolvlm, [row | {"image": row["image"].copy()} for row in rows], tmp_path / "grpo", **options, **more
        )
    assert len(encoded) == 2 and {each.tobytes() for each in shown} == {row["image"].tobytes() for row in rows}
    pairs = [row | {"chosen": "a cat", "rejected": "a dog"} for row in rows]
    metrics = lora_kit.dpo(smolvlm, pairs, tmp_path / "dpo", eval_data=pairs, lr=2e-3, **options).metrics
    assert metrics[-1]["eval_loss"] < metrics[0]["start_eval_loss"]


def test_the_server_takes_data_urls_alone_and_keeps_none(smolvlm, tmp_path):
    def message(url):
        return [
            {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}, asking()[0]["content"][0]]}
        ]

    model, urls = load(smolvlm), [data_url(picture(seed)) for seed in (51, 52)]
    held = []
    prompts = [model.chat.encode(message(url), guest=held) for url in urls]
    wanted = list(map(model.chat.answer_text, model.generate_ids(prompts, max_new_tokens=12)))
    held.clear()
    picture(0).save(tmp_path / "red.png")
    gc.collect()
    known, kept = set(pictures._known), len(pictures._kept)
    with served(model) as client:
        assert [texts(chat(client, message(url), temperature=0))[0] for url in urls] == wanted != wanted[::-1]
        parts = [{"type": "input_image", "image_url": urls[0]}, {"type": "input_text", "text": "what is it"}]
        reply = client.responses.create(model="toy", input=[{"role": "user", "content": parts}], temperature=0)
        assert reply.output_text == wanted[0]
        with pytest.raises(openai.BadRequestError, match="both a text and an image"):
            client.responses.create(model="toy", input=[{"role": "user", "content": [parts[0] | parts[1]]}])
        for url in (str(tmp_path / "red.png"), (tmp_path / "red.png").as_uri(), str(client.base_url), urls[0][:202]):
            with pytest.raises(openai.BadRequestError, match=r"messages\[0\].content\[0\] has .*(no data URL|damaged)"):
                chat(client, message(url))
    gc.collect()
    assert len(pictures._kept) == kept and len(set(pictures._known) - known) <= 1  # the last, beside its cached keys
