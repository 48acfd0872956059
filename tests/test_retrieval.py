import json
import math
import os

import numpy as np
import pytest
import torch

from lora_kit import LoraKitError
from lora_kit.commands import ReadSettings
from lora_kit_retrieval import contrastive, encode, index, runs, texts
from lora_kit_retrieval.contrastive import Contrastive, contrastive_losses
from lora_kit_retrieval.encoder import Encoder, maxsim
from lora_kit_retrieval.search import fuse, search
from lora_kit_retrieval.settings import ContrastiveSettings, EncoderSettings, SearchSettings
from lora_kit_retrieval.training_data import Queries, Query
from support import (
    REFERENCE,
    ROOT,
    base,
    cli,
    close,
    copy,
    edit_json,
    expected,
    gradients,
    load,
    randomize,
    training_step,
    write_rows,
)

WORDS = ["water", "table", "stone", "light", "river", "metal", "cloud", "paper"]
DOCUMENTS = [f"The {a} and the {b}." for a in WORDS[:5] for b in WORDS[4:]] + [""]
QUERIES = ["water or cloud", "a metal table", "the"]


@pytest.mark.parametrize("family", ["dream", "llada"])
def test_reference_values(family):
    encoder = Encoder.load(
        base(family), adapter=REFERENCE / family / "retriever", dtype="fp32", device="cpu", content_filter=False
    )
    texts, values, sides = json.loads((REFERENCE / family / "retrieval_texts.json").read_text()), expected(family), []
    for side, key, represent in (
        ("query", "queries", encoder.encode_queries),
        ("passage", "passages", encoder.encode_passages),
    ):
        for n, each in enumerate(encoder.inputs(texts[key], side == "query")):
            assert each.segment.ids.tolist() == values[f"retrieval.{side}_ids.{n}"].tolist()
        dense, sparse = represent(texts[key])
        sides.append((dense, sparse.to_dense()))
        close(sides[-1], (values[f"retrieval.{side}_dense"], values[f"retrieval.{side}_sparse"]))
    close(maxsim(sides[0][0], sides[1][0]), values["retrieval.maxsim"])
    losses = contrastive_losses(*sides, torch.arange(2), torch.zeros(2, 4).bool(), ContrastiveSettings())
    for name in ("dense_loss", "sparse_loss"):
        close(losses[name].mean(), values[f"retrieval.{name}"])


@pytest.mark.parametrize("change", [{"num_denoise_steps": 4}, {"use_k_adapter": True}, {"use_k_pre_encoder": True}])
def test_other_variants_are_refused_by_name(change, tmp_path):
    folder = copy(REFERENCE / "llada/retriever", tmp_path / "retriever")
    edit_json(folder / "adapter_config.json", base_model_name_or_path=str(base("llada")))
    assert Encoder.load(folder).settings.query_masks == 2
    edit_json(folder / "retriever_config.json", **change)
    with pytest.raises(LoraKitError, match=next(iter(change))):
        Encoder.load(folder)


@pytest.mark.parametrize("name", ["dream", "llada2", "modernbert"])
def test_the_content_filter_keeps_the_content_words_weights(name, toys):
    model = load(toys(name))
    model.add_adapter(targets="head")
    text = "The Water, and the TABLE!"
    kept, whole = (
        Encoder(randomize(model) if on else model, content_filter=on).encode_passages([text]).sparse.to_dense()[0]
        for on in (True, False)
    )
    content = torch.zeros(320)
    content[[token for word in ("water", "table") for token in model.tokenizer.encode(word)]] = 1
    close(kept, whole * content)
    segment = Encoder(model).inputs([text], False)[0].segment
    close(whole, model.head(model.states([segment])).amax(0).relu().log1p())


def test_prompt_files_and_cutting(tmp_path):
    (tmp_path / "p.yaml").write_text(
        "system: S\nuser_prefix: 'Q: '\nuser_suffix: ' in one word'\nassistant_prefix: 'The word is: \"'\n"
    )
    model = load()
    encoder = Encoder(model, query_prompt=tmp_path / "p.yaml", query_masks=2, max_length=90)
    short, long = (each.segment.ids for each in encoder.inputs(["<|mask|>", "z" * 500], True))
    assert model.tokenizer.decode(short).endswith(
        "Q: <|mask|> in two words<|im_end|>\n<|im_start|>assistant\n"
        'The words are: "<|mask|><|mask|>"<|im_end|><|endoftext|>'
    )
    assert (short == model.mask_id).sum() == 2 and len(long) == 95 and (long[-20:] == short[-20:]).all()


@pytest.mark.parametrize("budget", [1, 4096])
def test_cached_gradients_equal_plain_ones_and_known_positives_are_no_negatives(budget):
    model = load()
    model.add_adapter(targets="all,head")
    objective = Contrastive(EncoderSettings(passage_masks=3), ContrastiveSettings(temperature=0.5))
    objective.prepare(randomize(model))
    examples = [
        Query(QUERIES[0], [DOCUMENTS[2]], [DOCUMENTS[7]], frozenset(DOCUMENTS[5:6])),
        Query(QUERIES[1], [DOCUMENTS[5]], [DOCUMENTS[2]]),
    ]
    step = training_step(model, examples, budget)
    loss = objective.run(model, step)["loss"]
    cached, encoder = gradients(model), Encoder(model, passage_masks=3)
    batches = (QUERIES[:2], True), ([DOCUMENTS[n] for n in (2, 7, 5)], False)
    sides = [encoder.represent(encoder.inputs(*side), np.arange(320)) for side in batches]
    excluded = torch.tensor([[False, False, True], [False] * 3])
    plain = contrastive_losses(*sides, torch.tensor([0, 2]), excluded, ContrastiveSettings(temperature=0.5))[
        "loss"
    ].mean()
    plain.backward()
    close(loss.total / 2, plain.detach())
    close(cached, gradients(model))


def test_training_layouts(tmp_path):
    rows = [
        {
            "query": "q",
            "positive_passages": [{"docid": "1", "title": "T", "text": "a"}],
            "negative_passages": [{"text": "b"}, {"text": "c"}],
        },
        {"query": "q", "positive": "b", "negative": "d"},
    ]
    first, second = Queries([str(write_rows(tmp_path / "d.jsonl", rows))], ReadSettings())
    assert first == Query("q", ["T a"], ["c"], {"T a", "b"}) and second.negatives == ["d"]
    with pytest.raises(LoraKitError, match="line 1: a row needs"):
        Queries([str(write_rows(tmp_path / "d.jsonl", [{"query": "q"}]))], ReadSettings())


def test_a_public_beir_folder(public_data):
    folder = public_data("cranfield")
    assert [len(Queries([str(path)], ReadSettings())) for path in (folder, folder / "qrels/test.tsv")] == [150, 75]


@pytest.fixture
def corpus(tmp_path):
    (tmp_path / "corpus.tsv").write_text("".join(f"{n:03}\t{text}\n" for n, text in enumerate(DOCUMENTS)))
    return tmp_path / "corpus.tsv"


@pytest.mark.parametrize(
    "options", [{"mode": "single"}, {"mode": "maxsim"}, {"mode": "sparse"}, {"mode": "maxsim", "faiss": True}]
)
def test_search_by_shards_equals_scoring_everything(options, corpus, tmp_path):
    made = encode(base("llada"), corpus, tmp_path / "index", shard_size=4, dtype="fp32")
    queries, passages = made.encoder().encode_queries(QUERIES), made.encoder().encode_passages(DOCUMENTS)
    scores = {
        "single": queries.dense.mean(1) @ passages.dense.mean(1).T,
        "maxsim": maxsim(queries.dense, passages.dense),
        "sparse": queries.sparse.to_dense() @ passages.sparse.to_dense().T,
    }[options["mode"]]
    top_k = 100 if "faiss" in options else 6
    for hits, row in zip(search(made, queries, SearchSettings(top_k=top_k, **options)), scores, strict=True):
        wanted = row[row != 0].sort(descending=True).values[:top_k].tolist()
        assert [hit.score for hit in hits] == pytest.approx(wanted, abs=1e-4)
        assert [hit.score for hit in hits] == pytest.approx([float(row[int(hit.id)]) for hit in hits], abs=1e-4)


def test_fusion():
    assert fuse([{1: 9, 2: 5, 3: 1}, {2: 4, 4: 2}], 3) == {2: 0.75, 1: 0.5, 3: 0}


def test_encoding_splits_resumes_and_never_mixes(corpus, tmp_path):
    arguments, options = (base("dream"), corpus, tmp_path / "index"), {"shard_size": 5}
    made = encode(*arguments, part="2/2", **options)
    assert made.missing() == [0, 2, 4]
    assert "lacks 3 of 5" in cli("retrieval", "search", made.folder, "--query", "x", succeeds=False).err
    for changes, message in [({}, "already holds"), ({"resume": True, "passage_masks": 2}, "another encoder")]:
        with pytest.raises(LoraKitError, match=message):
            encode(*arguments, **options, **changes)
    assert encode(*arguments, resume=True, **options).missing() == []
    corpus.write_text("1\ta\n1\tb\n")
    with pytest.raises(LoraKitError, match=r"line 2: the id '1' is repeated from corpus\.tsv, line 1"):
        encode(base("dream"), corpus, tmp_path / "other")


def test_train_encode_search_and_evaluate(corpus, tmp_path):
    rows = [{"query": f"{text.split()[1]} {text.split()[-1]}", "positive": text} for text in DOCUMENTS[:-1]]
    data, run = write_rows(tmp_path / "train.jsonl", rows), tmp_path / "run"
    queries = write_rows(tmp_path / "q.jsonl", [{"_id": n, "text": row["query"]} for n, row in enumerate(rows)])
    (tmp_path / "qrels.txt").write_text("".join(f"{n} 0 {n:03} 1\n" for n in range(len(rows))))
    cli(
        "retrieval",
        "train",
        base("llada"),
        "--data",
        data,
        "--output",
        run,
        "--steps",
        25,
        "--lr",
        3e-3,
        "--query-masks",
        2,
        "--temperature",
        0.05,
    )
    scores = []
    for model, folder in ((base("llada"), tmp_path / "before"), (run, tmp_path / "after")):
        cli("retrieval", "encode", model, "--data", corpus, "--output", folder)
        cli("retrieval", "search", folder, "--queries", queries, "--mode", "maxsim", "--output", tmp_path / "run.txt")
        scores.append(
            json.loads(cli("retrieval", "eval", tmp_path / "run.txt", "--qrels", tmp_path / "qrels.txt", "--json").out)
        )
    assert (
        scores[1]["nDCG@10"] > scores[0]["nDCG@10"] + 0.15 and index.Index(folder).encoder().settings.query_masks == 2
    )
    assert len(cli("retrieval", "search", folder, "--query", "water cloud").out.splitlines()) == 10
    cli("retrieval", "train", "--config", run / "config.toml", "--resume", "--steps", 26)
    assert "has changed" in cli("retrieval", "search", folder, "--query", "x", succeeds=False).err
    with pytest.raises(LoraKitError, match="--query-masks was 2"):
        contrastive.train(base("llada"), data, run, resume=True)


def test_measures(tmp_path):
    (tmp_path / "run").write_text("a Q0 x 1 3 t\na Q0 y 2 2 t\nz Q0 y 1 1 t\n")
    (tmp_path / "qrels").write_text("query-id\tcorpus-id\tscore\na\ty\t1\nb\ty\t1\n")
    wanted = {"queries": 2, "nDCG@10": 0.5 / math.log2(3), "MRR@10": 0.25, "Recall@100": 0.5, "Recall@1000": 0.5}
    assert runs.measure(tmp_path / "run", tmp_path / "qrels") == pytest.approx(wanted)


def test_a_merged_retriever_keeps_its_settings(tmp_path):
    data = write_rows(tmp_path / "d.jsonl", [{"query": "q", "positive": "a", "negative_1": "b", "negative_2": "c"}])
    assert Queries([str(data)], ReadSettings())[0].negatives == ["b", "c"]
    contrastive.train(base("dream"), data, tmp_path / "run", steps=1, batch_size=1, passage_masks=7, max_length=200)
    for number, adapter in enumerate((tmp_path / "run", REFERENCE / "dream/retriever")):
        wanted = Encoder.load(base("dream"), adapter=adapter).settings
        cli("merge", base("dream"), "--adapter", adapter, "--output", tmp_path / str(number))
        assert Encoder.load(tmp_path / str(number)).settings.plain() == wanted.plain()
        assert Encoder.load(base("dream"), adapter=adapter, merge=True).settings.plain() == wanted.plain()


def test_a_beir_folder_in_every_command(tmp_path):
    beir, folder, model = tmp_path / "beir", tmp_path / "index", copy(base("dream"), tmp_path / "model")
    (beir / "qrels").mkdir(parents=True)
    write_rows(beir / "corpus.jsonl", [{"_id": "a", "text": "water"}, {"_id": "b", "text": "stone"}])
    write_rows(beir / "queries.jsonl", [{"_id": "q", "text": "water"}])
    (qrels := beir / "qrels/train.tsv").write_text("q Q0 a 1\n")
    with pytest.raises(LoraKitError, match=r"no dev\.tsv"):
        contrastive.train(model, beir, tmp_path / "run", eval_data=beir)
    encode(model, beir, folder, shard_size=1)
    assert encode(model, beir, folder, overwrite=True).documents == 2 and len([*folder.glob("shard*")]) == 1
    search = "retrieval", "search", folder, "--queries", beir, "--model", model.rename(tmp_path / "moved"), "--output"
    assert "other than a run" in cli(*search, qrels, succeeds=False).err and qrels.read_text() == "q Q0 a 1\n"
    cli(*search, tmp_path / "run.txt")
    assert runs.measure(tmp_path / "run.txt", qrels)["Recall@100"] == 1


def test_tables_as_spreadsheets_save_them(tmp_path):
    (path := tmp_path / "C.TSV").write_text('"007"\t"a ""b"""\t\n2\t"Open quote\n3\t\n')
    assert list(texts.read_texts([str(path)], ReadSettings())) == [("007", 'a "b"'), ("2", '"Open quote'), ("3", "")]
    path.write_text("1\ttext\tremark\n")
    with pytest.raises(LoraKitError, match="line 1 is not an id"):
        list(texts.read_texts([str(path)], ReadSettings()))
    path.write_text('"q"\t"007"\t"1.0"\n')
    assert texts.read_qrels(path) == {"q": {"007": 1}}


def test_a_header_is_never_a_document(tmp_path):
    path = tmp_path / "corpus.tsv"
    for header in ("pid\tpassage", "docno\ttext", "query-id\ttext"):
        path.write_text(f"{header}\n1\tlift\n")
        assert list(texts.read_texts([str(path)], ReadSettings())) == [("1", "lift")]
    path.write_text("number\ttext\n1\tlift\n")
    with pytest.raises(LoraKitError, match="--columns"):
        list(texts.read_texts([str(path)], ReadSettings()))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32", "cp1250"])
@pytest.mark.parametrize("is_given", [False, True])
def test_tables_are_decoded_as_other_data_is(encoding, is_given, tmp_path):
    (path := tmp_path / "c.tsv").write_bytes("1\tŘeka teče přes město\n".encode(encoding))
    settings = ReadSettings(encoding=encoding.removesuffix("-sig") if is_given else None)
    assert list(texts.read_texts([str(path)], settings)) == [("1", "Řeka teče přes město")]


@pytest.mark.parametrize("options", [(), ("--faiss",)])
@pytest.mark.parametrize("name", ["dense", "sparse_weights", "labels"])
def test_a_zeroed_block_in_a_shard_is_noticed(name, options, corpus, tmp_path):
    made = encode(base("dream"), corpus, tmp_path / "index")
    search = "retrieval", "search", made.folder, "--query", DOCUMENTS[0], *options
    wanted, path, whole = cli(*search).out, made.path(0), made.path(0).read_bytes()
    start, stat = whole.index(made.read(0, name).numpy().tobytes()) + 4, path.stat()
    path.write_bytes(whole[:start] + bytes(8) + whole[start + 8 :])
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))  # as when a disk does it
    assert "it is damaged" in cli(*search, succeeds=False).err
    path.unlink()
    encode(base("dream"), corpus, made.folder, resume=True)
    assert cli(*search).out == wanted


def test_a_zeroed_block_in_a_first_releases_shard_is_noticed(tmp_path):
    stored = index.Index(copy(ROOT / "tests/formats/v1/index", tmp_path / "index"))
    whole = stored.path(0).read_bytes()
    start = whole.index(stored.read(0, "dense").numpy().tobytes())
    stored.path(0).write_bytes(whole[:start] + bytes(64) + whole[start + 64 :])
    with pytest.raises(LoraKitError, match="it is damaged"):
        stored.read(0, "dense")
