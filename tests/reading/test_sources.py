"""Folders, patterns, Hub data sets, the column mapping and the count of skipped rows."""

import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from lora_kit.commands import Reader
from lora_kit.common.errors import LoraKitError
from lora_kit.settings import ReadSettings
from standard_rows import to_conversation


class Dataset(list):
    _fingerprint, features, format = "abc", (), {"type": "custom"}


@pytest.fixture(autouse=True)
def hub_calls(tmp_path, monkeypatch):
    """Work in an empty folder, with a stand-in for the datasets package."""
    calls = []

    def load_dataset(name, config, split):
        calls.append((name, config, split))
        if name == "owner/absent":
            raise FileNotFoundError("not on the Hub")
        return Dataset([{"Text": "from the Hub"}])

    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "datasets", SimpleNamespace(load_dataset=load_dataset))
    return calls


def write(name, content='{"text": "x"}\n'):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(content)
    return name


def places(*sources):
    return list(Reader(sources, ReadSettings()).read(lambda row: row.where))


def test_a_folder_gives_its_data_files_in_order():
    for name in ("b.jsonl", "a.json", "README.txt", "README.md", "._a.json", "dataset_info.json", "old/c.json"):
        write(f"data/{name}")
    assert places("data") == ["a.json, line 1", "b.jsonl, line 1"]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["train.jsonl", "test.jsonl"], "mixes training and held-out"),
        (["all.jsonl", "myValSet.jsonl"], "mixes training and held-out"),
        (["a.jsonl", "notes.txt"], "may be notes"),
        (["README.md"], "has no data files"),
    ],
)
def test_a_doubtful_folder_is_refused(names, message):
    for name in names:
        write(f"data/{name}")
    with pytest.raises(LoraKitError, match=message):
        Reader(["data"], ReadSettings())


def test_patterns_and_files_of_one_name():
    first, second = write("a/train.jsonl"), write("b/train.jsonl")
    assert places("*/train*") == [f"{Path(first)}, line 1", f"{Path(second)}, line 1"]
    assert places(write("copy [2].jsonl")) == ["copy [2].jsonl, line 1"]


@pytest.mark.parametrize("typed", ["data/train.jsonl", "data/train.jsnol", "here/train.csv", "a/b/c", "./x", "*.csv"])
def test_a_mistyped_path_is_no_hub_data_set(typed, hub_calls):
    Path("here").mkdir()
    with pytest.raises(LoraKitError, match="no such file"):
        Reader([typed], ReadSettings())
    assert not hub_calls


@pytest.mark.parametrize(
    ("typed", "call"),
    [
        ("owner/name", ("owner/name", None, "train")),
        ("owner/name-v1.0:test", ("owner/name-v1.0", None, "test")),
        ("owner/name:train[:10%]", ("owner/name", None, "train[:10%]")),
        ("hf:owner/name.en:main:test", ("owner/name.en", "main", "test")),
    ],
)
def test_hub_data_sets(typed, call, hub_calls):
    reader = Reader([typed], ReadSettings())
    assert reader.fingerprint()
    [example] = reader.read(to_conversation)
    assert (example.text, example.where) == ("from the Hub", f"{':'.join(filter(None, call))}, row 1")
    assert hub_calls == [call]


def test_a_folder_with_the_owners_name_hides_no_hub_data_set(hub_calls, caplog):
    write("owner/name.jsonl")
    assert places("owner/name") == ["owner/name:train, row 1"] and hub_calls == [("owner/name", None, "train")]
    assert "looked for on the Hub. Did you mean 'name.jsonl'?" in caplog.text
    with pytest.raises(LoraKitError, match="there is no such file"):
        places("owner/absent")


def test_hub_failures_are_explained(monkeypatch):
    with pytest.raises(LoraKitError, match=r"owner/absent:train.*not on the Hub"):
        places("owner/absent")
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(LoraKitError, match="pip install datasets"):
        places("owner/name")


def test_the_fingerprint_follows_contents_and_order():
    def fingerprint(*names):
        return Reader(names, ReadSettings()).fingerprint()

    one, copy, other = write("a.jsonl"), write("b.jsonl"), write("c.jsonl", '{"text": "y"}')
    assert fingerprint(one) == fingerprint(copy) != fingerprint(other)
    assert fingerprint(one, other) != fingerprint(other, one)


def test_mapped_columns_mark_the_header_and_replace_namesakes():
    write("a.csv", "My table\nTitle;Summary;prompt\na;b;c\n")
    reader = Reader(["a.csv"], ReadSettings(columns="prompt=title, Completion = SUMMARY"))
    assert list(reader.read(lambda row: row.fields)) == [{"prompt": "a", "completion": "b"}]


def test_callers_bring_their_own_columns():
    write("a.tsv", "Judgements\nQuery-ID\tdoc\n3\t05\n")
    reader = Reader(["a.tsv"], ReadSettings(columns="corpus-id=doc"), known_columns=["query-id", "corpus-id"])
    assert list(reader.read(lambda row: row.fields)) == [{"query-id": "3", "corpus-id": "05"}]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"columns": "title"}, "NAME=YOUR_COLUMN"),
        ({"columns": "title=prompt"}, "Did you mean 'prompt=title'"),
        ({"columns": "promt=title"}, "Did you mean 'prompt'"),
        ({"columns": "prompt=a,prompt=b"}, "twice"),
        ({"columns": "prompt=titel"}, "'titel', which was not found. Did you mean 'title'"),
        ({"columns": "prompt=title,system=sys"}, "'sys', which was not found"),
        ({"encoding": "hex"}, "--encoding 'hex' is unknown"),
        ({"delimiter": "::"}, "one character"),
    ],
)
def test_wrong_options_are_named(settings, message):
    write("a.csv", "title,answer\na,b\n")
    with pytest.raises(LoraKitError, match=message):
        list(Reader(["a.csv"], ReadSettings(**settings)).read(to_conversation))


def test_skipped_rows_are_counted_afresh_at_each_read():
    reader = Reader([write("a.jsonl", "{}\n" * 7 + '{"text": "x"}')], ReadSettings(skip_bad_rows=True))
    for _ in range(2):
        assert len(list(reader.read(to_conversation))) == 1
        assert reader.skipped == 7
        assert [text.split(":")[0] for text in reader.skipped_examples] == [f"a.jsonl, line {n}" for n in range(1, 6)]


def test_skipping_every_row_is_an_error():
    with pytest.raises(LoraKitError, match="Every row was skipped"):
        list(Reader([write("a.jsonl", "{}")], ReadSettings(skip_bad_rows=True)).read(to_conversation))
