"""Images in rows, as people have them."""

import base64
import copy
import gc
import io
import json
import os

import datasets
import numpy as np
import pytest
from PIL import Image

import lora_kit
from images.seeing_toys import asking, data_url, file_bytes, picture
from lora_kit import LoraKitError
from lora_kit.commands import DataSettings, ReadSettings
from support import close, load, write_rows

CAT, DOG = picture(1), picture(2)
URL, ANSWER = data_url(CAT), {"role": "assistant", "content": "a cat"}
TEXT, PLAIN = {"type": "text", "text": "what is it"}, {"prompt": "what is it", "completion": "a cat"}


def chat(*parts):
    return {"messages": [{"role": "user", "content": list(parts)}, ANSWER]}


ROWS = {
    "a part with a path": chat({"type": "image", "path": "pictures/cat.png"}, TEXT),
    "Qwen's part": chat({"type": "image", "image": "pictures/cat.png", "text": None}, TEXT),
    "OpenAI's part": chat({"type": "image_url", "image_url": {"url": URL, "detail": "auto"}}, TEXT),
    "a part of Responses": chat({"type": "input_image", "image_url": URL}, TEXT),
    "Anthropic's part": chat({"type": "image", "source": {"media_type": "image/png", "data": URL.split(",")[1]}}, TEXT),
    "Gemini's part": chat({"inline_data": {"mime_type": "image/png", "data": URL.split(",")[1]}}, TEXT),
    "TRL's": chat({"type": "image", "text": None}, TEXT) | {"images": ["pictures/cat.png"]},
    "TRL's with no place": chat(TEXT) | {"images": [URL]},
    "a chat as JSON text": {"messages": json.dumps(chat({"type": "image"}, TEXT)["messages"]), "images": [URL]},
    "a place in a column that is not read": PLAIN | {"problem": "<image>what is it", "image": URL},
    "in its part and in the column": chat({"type": "image", "image": URL}, TEXT) | {"images": [URL]},
    "one image": PLAIN | {"image": "pictures/cat.png"},
    "LLaMA-Factory's": {"instruction": "<image>what is it", "output": "a cat", "images": ["pictures/cat.png"]},
    "LLaVA's": {
        "conversations": [{"from": "human", "value": "<image>what is it"}, {"from": "gpt", "value": "a cat"}],
        "image": "pictures/cat.png",
    },
}


@pytest.fixture(scope="module")
def model(smolvlm):
    return load(smolvlm)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "pictures").mkdir()
    CAT.save(tmp_path / "pictures/cat.png")
    DOG.save(tmp_path / "pictures/dog.png")
    return tmp_path


def prompts(model, data, **options):
    return list(lora_kit.Prompts(model, data, ReadSettings(**options)))


def assert_asks(model, ids, wanted):
    close(model.hidden([ids]), model.hidden([model.chat.encode(wanted)]), 0)


@pytest.mark.parametrize("name", ROWS)
def test_every_layout_gives_the_same_prompt(name, model, folder, caplog):
    path = write_rows(folder / "rows.jsonl", [ROWS[name]])
    (example,), (prompt,) = model.objective.read(model, [str(path)], DataSettings()), prompts(model, path)
    assert_asks(model, prompt.ids, asking(CAT))
    assert example.ids[~example.answer].tolist() == prompt.ids and prompt.reference == "a cat"
    assert not [each for each in caplog.records if each.levelname == "WARNING"]


def test_tables_arrow_and_python(model, folder):
    rows = datasets.Dataset.from_list([PLAIN | {"image": CAT}])
    rows.to_parquet(folder / "rows.parquet")
    rows.save_to_disk(folder / "saved")
    (folder / "rows.csv").write_text('prompt,images\nwhat is it,"[""pictures/cat.png""]"\n')
    given = [rows, [PLAIN | {"images": [CAT]}], [PLAIN | {"image": file_bytes(CAT, "BMP")}]]
    for data in (*given, *(folder / name for name in ("rows.parquet", "saved", "rows.csv"))):
        assert_asks(model, prompts(model, data)[0].ids, asking(CAT))
    assert_asks(model, prompts(model, [PLAIN | {"photo": CAT}], columns=["image=photo"])[0].ids, asking(CAT))


def test_images_keep_their_order_across_turns_columns_and_the_sides_of_a_pair(model):
    row = {"history": [["<image>one", "a cat"]], "instruction": "two", "input": "<image>", "images": [CAT, DOG]}
    wanted = [
        *asking(CAT, text="one"),
        ANSWER,
        {"role": "user", "content": ["two\n\n", {"type": "image", "image": DOG}]},
    ]
    assert prompts(model, [row])[0].ids == model.chat.encode(wanted)
    sides = {
        side: [{"role": "user", "content": "<image>it"}, ANSWER | {"content": side}] for side in ("chosen", "rejected")
    }
    for each in model.chat.layouts.pair(lora_kit.readers.Row("row", sides | {"images": [DOG]})):
        assert each.messages[0] == model.chat.layouts.chat("", asking(DOG, text="it")).messages[0]


def test_exif_rotation_and_deep_pixels(model):
    (exif := Image.Exif())[0x0112] = 6
    turned = file_bytes(CAT.transpose(Image.Transpose.ROTATE_90), exif=exif)
    for given in (turned, Image.open(io.BytesIO(turned))):
        assert_asks(model, model.chat.encode(asking(given)), asking(CAT))
    deep = Image.fromarray(np.asarray(CAT.convert("L")).astype(np.uint16) * 257)
    assert_asks(model, model.chat.encode(asking(file_bytes(deep))), asking(CAT.convert("L")))


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        (PLAIN | {"image": "pictures/cow.png"}, "cow.png', which cannot be read"),
        (PLAIN | {"image": "pictures"}, "is not a file"),
        (PLAIN | {"image": "rows.jsonl"}, "damaged, or none of PNG"),
        (PLAIN | {"image": URL[:1202]}, "damaged image"),
        (PLAIN | {"image": URL + "!"}, "not valid base64"),
        (PLAIN | {"image": "https://example.com/cat.png"}, "nothing is fetched"),
        (PLAIN | {"image": "huge.png"}, "limit of 64,000,000 pixels"),
        (PLAIN | {"image": "long.png"}, "limit of 50 MiB"),
        (PLAIN | {"image": 7}, "has 7 for an image"),
        (PLAIN | {"images": [URL] * 101}, "limit of 100 images"),
        (PLAIN | {"images": [URL], "image": URL}, "both 'images' and 'image'"),
        (PLAIN | {"prompt": "<image><image>", "images": [URL]}, "places for 2 images, and the column 'images' has 1"),
        (PLAIN | {"prompt": "<image>it", "image": None}, "places for 1 images, and the column 'image' has 0"),
        ({"instruction": "<image>a", "input": "<image>b", "output": "c", "image": URL}, "places for 2 images"),
        (PLAIN | {"image": "~nobody.png"}, "cannot be read"),
        (PLAIN | {"prompt": "<|image:0123456789ab|>"}, "has not read the image"),
        (chat({"type": "image"}, TEXT), "places for 1 images"),
        ({"text": "a cat", "image": URL}, "no user turn"),
        ({"messages": [*asking(), ANSWER | {"content": "<image>"}], "image": URL}, "Move it into a prompt"),
    ],
)
def test_a_bad_image_is_refused_with_its_row(row, problem, model, folder):
    if row.get("image") == "huge.png":
        Image.new("1", (9000, 8000)).save(folder / "huge.png")
    (folder / "long.png").touch()
    os.truncate(folder / "long.png", 51 << 20)
    path = write_rows(folder / "rows.jsonl", [PLAIN, row])
    with pytest.raises(LoraKitError, match=f"rows.jsonl, line 2.*{problem}"):
        model.objective.read(model, [str(path)], DataSettings())
    assert len(model.objective.read(model, [str(path)], DataSettings(skip_bad_rows=True))) == 1


def test_a_damaged_image_in_a_dataset_names_its_row(model):
    rows = datasets.Dataset.from_list([PLAIN | {"image": each} for each in (file_bytes(CAT), b"no")])
    with pytest.raises(LoraKitError, match="row 2 cannot be decoded"):
        prompts(model, rows := rows.cast_column("image", datasets.Image()))
    (prompt,) = prompts(model, rows, skip_bad_rows=True)
    assert not isinstance(prompt.row["image"], Image.Image) and not isinstance(prompt.columns["image"], Image.Image)
    assert copy.deepcopy(prompt.row)["image"].tobytes() == CAT.tobytes()


def test_a_part_can_name_its_image_by_index(model):
    row = chat({"type": "image", "index": 1}, {"type": "image", "index": 0}, TEXT) | {"images": [CAT, DOG]}
    assert prompts(model, [row])[0].ids == model.chat.encode(asking(DOG, CAT))


def test_a_typed_mark_is_text_unless_it_is_ones_own_images(model):
    mark = model.chat.layouts.chat("", asking(CAT, text="")).messages[0]["content"]
    assert model.chat.encode([{"role": "user", "content": mark + "what is it"}]) == model.chat.encode(asking(CAT))
    other = "<|commit:0123456789ab|>"
    for text, guest in ((mark, []), ("<|image:0123456789ab|>", []), (other, None)):
        assert text in model.tokenizer.decode(model.chat.encode([{"role": "user", "content": text}], guest=guest))
    assert model.tokenizer.decode(model.chat.encode_text(mark)).endswith(mark)


def test_rows_that_were_cached_without_the_plugin_are_read_again(smolvlm, model, folder, plugins):
    path = [str(write_rows(folder / "rows.jsonl", [PLAIN | {"image": "pictures/cat.png"}]))]
    lora_kit.plugin.unregister("images")
    blind = load(smolvlm)
    lengths = [len(each.objective.read(each, path, DataSettings())[0]) for each in (blind, model)]
    assert lengths[0] < lengths[1]


def test_a_file_that_was_missing_or_has_changed_is_read_again(model, folder):
    rows, settings = [PLAIN, PLAIN | {"image": "cow.png"}], DataSettings(skip_bad_rows=True)
    path, seen = str(write_rows(folder / "rows.jsonl", rows)), []
    for image in (CAT, DOG, CAT, CAT):
        seen.append(model.objective.read(model, [path], settings))
        image.save(folder / "cow.png")
    assert list(map(len, seen)) == [1, 2, 2, 2] and seen[2].fingerprint != seen[1].fingerprint == seen[3].fingerprint


def test_typed_placeholders_stay_text_and_a_model_that_sees_nothing_reads_rows_as_ever(model, caplog):
    assert model.tokenizer.convert_tokens_to_ids("<image>") not in prompts(model, [{"prompt": "<image>?"}])[0].ids
    blind = load("llada")
    assert prompts(blind, [PLAIN | {"image": "cat.png"}])[0].ids == prompts(blind, [PLAIN])[0].ids
    assert "column 'image', which looks like content and is not read" in caplog.text
    with pytest.raises(LoraKitError, match="take a model that sees images"):
        blind.generate([asking(CAT)])


def test_a_guest_names_no_file_and_leaves_nothing(model, folder):
    for given in (str(folder / "pictures/cat.png"), {"path": str(folder / "pictures/cat.png")}):
        with pytest.raises(LoraKitError, match="no data URL"):
            model.chat.encode(asking(given), guest=[])
    url = "data:image/jpeg;base64," + base64.b64encode(file_bytes(picture(99), "JPEG")).decode()
    ids = model.chat.encode(asking(url), guest=(held := []))
    (engine := lora_kit.Engine(model)).add(ids, max_new_tokens=2)
    held.clear()
    assert not any(update.generation.error for update in engine.run())  # the request holds it
    del engine
    gc.collect()
    with pytest.raises(LoraKitError, match="has not read"):
        model.generate_ids([ids])
