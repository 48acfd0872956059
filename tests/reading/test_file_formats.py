"""Each format, as people really save it, gives the rows that a clean file would."""

import gzip
import io
import json
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest

from lora_kit.builtin.readers import json_arrays
from lora_kit.commands import Reader, RowError
from lora_kit.common.errors import LoraKitError
from lora_kit.data.reading.rows import MAX_CHARACTERS, MAX_DEPTH
from lora_kit.settings import ReadSettings
from standard_rows import to_conversation

ROWS = [{"prompt": "Café, s’il vous plaît", "completion": "007"}, {"prompt": 'Say "hi"', "completion": "a\nb"}]
JSON_LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'prompt,completion\n"Café, s’il vous plaît",007\n"Say ""hi""","a\nb"\n'
SEMICOLONS = 'prompt;completion\nCafé, s’il vous plaît;007\n"Say ""hi""";"a\nb"\n'
GOOD = '{"text": "good"}\n'


def parquet_bytes(table):
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(table, buffer, row_group_size=1)
    return buffer.getvalue()


PARQUET = parquet_bytes(pyarrow.Table.from_pylist(ROWS))


@pytest.fixture
def reader(tmp_path):
    def make(name, content, **settings):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return Reader([tmp_path / name], ReadSettings(**settings))

    return make


def texts(reader):
    return list(reader.read(lambda row: {name: row.text(name) for name in row.fields}))


SAME_ROWS = {
    "lines.jsonl": JSON_LINES,
    "lines.json": JSON_LINES,
    "no-ending": JSON_LINES,
    "joined.jsonl": "".join(f"\ufeff{line}\n \n" for line in JSON_LINES.splitlines()),
    "array.json": json.dumps(ROWS, indent=2),
    "array.jsonl": json.dumps(ROWS),
    "indented.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "keys.jsonl": JSON_LINES.replace('"prompt"', '" Prompt "'),
    "plain.CSV": CSV,
    "semicolons.csv": SEMICOLONS,
    "hint.csv": "sep=;\n" + SEMICOLONS,
    "tabs.tsv": SEMICOLONS.replace(";", "\t"),
    "title.csv": "Our data, March;\n;\n" + SEMICOLONS + ";\n\n",
    "comments.csv": "# exported today\n" + CSV,
    "padded.csv": SEMICOLONS.replace(";", "; "),
    "index.csv": ',PROMPT ,Completion,\n0,"Café, s’il vous plaît",007,\n1,"Say ""hi""","a\nb",\n',
    "windows.csv": CSV.replace("\n", "\r\n"),
    "mac.csv": CSV.replace("\n", "\r"),
    "packed.csv.gz": gzip.compress(CSV.encode("utf-16"), mtime=0),
    "unpacked.jsonl.gz": JSON_LINES,
    "table.parquet": PARQUET,
    "table.parquet.gz": gzip.compress(PARQUET, mtime=0),
}


@pytest.mark.parametrize("name", SAME_ROWS)
def test_every_form_gives_the_same_rows(reader, name):
    assert texts(reader(name, SAME_ROWS[name])) == ROWS


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"])
def test_encodings_are_detected(reader, encoding):
    assert texts(reader("a.csv", CSV.encode(encoding))) == ROWS


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Größe „Müller“ für 5 € ÄNDERN", "cp1252"),
        ("¿Qué año? Informação à côté, été", "cp1252"),
        ("今天天气很好，我们去公园散步吧", "utf-16-le"),
        ("Привет, как дела", "utf-16-be"),
    ],
)
def test_languages_are_detected(reader, text, encoding):
    assert texts(reader("a.txt", f"{text}\n".encode(encoding))) == [{"text": text}]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Привет, как дела", "cp1251"),
        ("Kde teče řeka?", "cp1250"),
        ("Mulţumesc şi la revedere în ţară", "cp1250"),
        ("Árvíztűrő tükörfúrógép", "cp1250"),
        ("Nasılsın? Teşekkür ederim, ağaç", "cp1254"),
        ("Zażółć gęślą jaźń", "cp1250"),
        ("Příliš žluťoučký kůň", "cp1250"),
        ("今天天气很好，我们去公园散步吧", "gbk"),
        ("こんにちは、世界", "cp932"),
        ("a café we don’t like", "mac_roman"),
    ],
)
def test_other_code_pages_are_read_and_announced(reader, text, encoding):
    content = f"first\n{text}\n".encode(encoding)
    guessed, told = reader("a.txt", content), reader("a.txt", content, encoding=encoding)
    assert texts(guessed)[1] == texts(told)[1] == {"text": text}
    assert text in guessed.notices()[0] and "--encoding" in guessed.notices()[0] and not told.notices()


@pytest.mark.parametrize(("text", "encoding"), [("Řeka teče přes město", "cp1250"), ("Größe, für", "cp1252")])
def test_a_code_page_beyond_the_sample_is_refused_until_it_is_given(text, encoding, reader):
    content = ("plain row\n" * 30_000 + text).encode(encoding)
    with pytest.raises(RowError, match=r"line 30001.*give --encoding"):
        texts(reader("a.txt", content))
    assert texts(reader("a.txt", content, encoding=encoding))[-1] == {"text": text}


def test_a_character_at_the_end_of_the_sample_leaves_a_file_utf_8(reader):
    content = b"plain row 1234\n" * 17_476 + "café\n".encode()
    assert content.index("é".encode()) == 2**18 - 1
    found = reader("a.txt", content)
    assert texts(found)[-1] == {"text": "café"} and not found.notices()


@pytest.mark.parametrize("content", [CSV.encode("cp1252"), "a\ncafé\n".encode() + b"caf\xe9\n" + "thé\n".encode()])
def test_a_guess_from_a_few_letters_is_announced_with_its_result(reader, content):
    guessed = reader("a.csv", content)
    first = next(iter(texts(guessed)[0].values()))
    assert first in guessed.notices()[0] and "--encoding" in guessed.notices()[0]


def test_one_bad_byte_fails_one_row(reader):
    content = "café\n".encode() + b"caf\xe9\n" + "thé\n".encode()
    damaged = reader("a.txt", content, skip_bad_rows=True, encoding="utf-8")
    assert texts(damaged) == [{"text": "café"}, {"text": "thé"}]
    assert damaged.skipped_examples[0].startswith("a.txt, line 2: field 'text' has bytes that are not valid")


@pytest.mark.parametrize("damage", ["\0", "\0" * 4096])
def test_nuls_in_one_row_do_not_make_a_file_utf_16(reader, damage):
    damaged = reader(
        "a.tsv", f"prompt\tcompletion\nOù?\tLà-bas{damage}, très loin\n" + "Q\tA\n" * 30, skip_bad_rows=True
    )
    assert texts(damaged) == [{"prompt": "Q", "completion": "A"}] * 30
    assert "line 2: field 'completion' holds a NUL" in damaged.skipped_examples[0]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-32"])
def test_long_lines_in_wide_encodings(reader, encoding):
    line = "河流穿过城市上面的山上。" * 60
    assert texts(reader("a.txt", (f"{line}\n" * 9).encode(encoding))) == [{"text": line}] * 9


def test_numbers_keep_their_spelling(reader):
    spellings = ["1.50", "1e3", "-0", "12", "9" * 5000, "true"]
    content = "".join(f'{{"text": {spelling}}}\n' for spelling in spellings)
    assert [row["text"] for row in texts(reader("a.jsonl", content))] == spellings


def test_parquet_values(reader):
    table = pyarrow.table({"a": pyarrow.array([0.1], "float32"), "b": ["é".encode()], "c": [7]})
    assert texts(reader("a.parquet", parquet_bytes(table))) == [{"a": "0.1", "b": "é", "c": "7"}]


def test_parquet_adds_no_keys_of_other_rows(reader):
    rows = [{"arguments": {"city": "Oslo"}}, {"arguments": {"days": 2}}]
    content = parquet_bytes(pyarrow.Table.from_pylist(rows))
    assert list(reader("a.parquet", content).read(lambda row: row.fields)) == rows


def test_unquoted_tsv_keeps_its_quotations(reader):
    assert texts(reader("a.tsv", 'a\tb\n"Go," he said\tx\n')) == [{"a": '"Go," he said', "b": "x"}]


def test_header_of_one_column_below_a_title(reader):
    assert texts(reader("a.csv", "Report\n\ntext\none; two\n")) == [{"text": "one; two"}]


def test_a_known_word_in_the_data_is_no_header(reader):
    assert texts(reader("a.csv", "title,kind\nx,text\n")) == [{"title": "x", "kind": "text"}]


@pytest.mark.parametrize(
    ("name", "content", "places"),
    [
        ("a.jsonl", f"\n{GOOD}\n{GOOD}", ["line 2", "line 4"]),
        ("a.json", json.dumps(ROWS, indent=1), ["line 2", "line 6"]),
        ("a.csv", 'Title\ntext,id\n"a\nb",1\n\nc,2\n', ["line 3", "line 6"]),
        ("a.parquet", PARQUET, ["row 1", "row 2"]),
    ],
    ids=["lines", "array", "csv", "parquet"],
)
def test_rows_know_where_they_start(reader, name, content, places):
    assert list(reader(name, content).read(lambda row: row.where)) == [f"{name}, {place}" for place in places]


@pytest.mark.parametrize("chunk", range(1, 30))
def test_an_array_can_be_cut_anywhere(reader, monkeypatch, chunk):
    monkeypatch.setattr(json_arrays, "_CHUNK", chunk)
    rows = [{"a": '😀 \\ "x"', "b": [-1.5e-7, True, None, {}]}, {"c": 1234567}] * 3
    assert list(reader("a.json", json.dumps(rows, indent=1)).read(lambda row: row.fields)) == rows


BAD_ROWS = {
    "syntax.jsonl": ('{"text": "cut\n' + GOOD, "line 1: not valid JSON"),
    "list.jsonl": (GOOD + "[1]\n", "line 2: a row must be an object"),
    "twice.json": (f'[{GOOD}, {{"text": "a", "text": "b"}}]', "line 2: the row has the field 'text' twice"),
    "inner.jsonl": (GOOD + '{"a": [{"b": 1, "b": 2}]}', "line 2: field 'a' has the key 'b' twice"),
    "case.jsonl": (GOOD + '{"text": "a", "Text": "b"}', "line 2: the row has the field 'text' twice"),
    "surrogate.jsonl": (GOOD + r'{"text": "a\ud83d"}', "line 2: field 'text' has half a character"),
    "nul.jsonl": (GOOD + r'{"text": "a\u0000"}', "line 2: field 'text' holds a NUL"),
    "nul.csv": ("text\ngood\nbad\0\n", "line 3: field 'text' holds a NUL"),
    "deep.jsonl": (GOOD + '{"a":' + "[" * (MAX_DEPTH + 1) + "]" * (MAX_DEPTH + 1) + "}", "line 2: .* nested deeper"),
    "deeper.jsonl": (GOOD + '{"a":' + "[" * 100_000, "line 2: .* nested deeper"),
    "long.csv": ("text,id\na,b,c\ngood,1\n", "line 2: the row has 3 cells"),
    "short.csv": ("text,id\na\ngood,1\n", "line 2: the row has 1 of the header's 2 cells"),
    "quote.csv": ('text\n"a" b\ngood\n', "line 2: a cell goes on after its closing quote"),
    "header.csv": ("text,id\ngood,1\ntext,id\n", "line 3: the row repeats the header"),
}


@pytest.mark.parametrize("name", BAD_ROWS)
def test_a_bad_row_stops_the_read_or_is_skipped(reader, name):
    content, message = BAD_ROWS[name]
    with pytest.raises(RowError, match=f"{name}, {message}.*--skip-bad-rows"):
        list(reader(name, content).read(to_conversation))
    skipping = reader(name, content, skip_bad_rows=True)
    assert [example.text for example in skipping.read(to_conversation)] == ["good"]
    assert skipping.skipped == 1


BAD_FILES = {
    "empty.jsonl": ("", "has no rows"),
    "empty.json": ("[ ]", "has no rows"),
    "empty.csv": ("", "has no rows"),
    "header.csv": ("prompt,completion\n", "has no rows"),
    "cut.json": (f"[{GOOD},", "ends before its closing"),
    "comma.json": (f"[{GOOD}{GOOD}]", "line 2: expected ','"),
    "syntax.json": ('[\n{"a":\n oops}]', "line 2: not valid JSON .*line 3"),
    "deep.json": ("[" * 100_000, "nested deeper"),
    "twice.csv": ("text,Text\na,b\n", "'text' is named twice"),
    "open.csv": ('text\n"a\nb\nc\n', "line 2: a quote .* is not closed"),
    "unsure.csv": ("a;b,c\n1;2,3\n", "--delimiter"),
    "cut.jsonl.gz": (gzip.compress(JSON_LINES.encode())[:-12], "cut-off gzip"),
    "cut.parquet": (PARQUET[:-20], "cannot be read as Parquet"),
    "book.csv": (b"PK\x03\x04rest", "Excel workbook"),
    "pointer.parquet": ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "notes.doc": ("hello", "Cannot tell the format"),
    "rows.txt": (JSON_LINES, r"end in \.jsonl"),
    "table.txt": ("question\tanswer\na\tb\n", r"end in \.csv"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_cannot_be_skipped(reader, name):
    content, message = BAD_FILES[name]
    with pytest.raises(LoraKitError, match=message) as caught:
        texts(reader(name, content, skip_bad_rows=True))
    assert not isinstance(caught.value, RowError)


def peak_bytes(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("name", "start"), [("a.jsonl", '{"a": "'), ("a.json", '[{"a": "'), ("a.csv", 'text\n"')])
def test_a_huge_row_is_refused_without_holding_it(reader, name, start):
    huge = reader(name, start + "x" * (5 * MAX_CHARACTERS))

    def refuse():
        with pytest.raises(LoraKitError, match="over the limit of 10,000,000 characters"):
            texts(huge)

    assert peak_bytes(refuse) < 4 * MAX_CHARACTERS


def test_reading_goes_on_after_a_huge_line(reader):
    skipping = reader("a.txt", "x" * (MAX_CHARACTERS + 5) + "\nshort\n", skip_bad_rows=True)
    assert list(skipping.read(lambda row: row.where)) == ["a.txt, line 2"]


def test_an_array_is_streamed(reader):
    large = reader("a.json", json.dumps([{"text": "x" * 10_000}] * 2000))
    assert peak_bytes(lambda: sum(large.read(lambda row: 1))) < 6_000_000
