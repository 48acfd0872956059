"""Training queries with their passages, kept on disk."""

import hashlib
import json
import re
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lora_kit import LoraKitError
from lora_kit.commands import Reader, ReadSettings, Row, RowError, log, progress
from lora_kit_retrieval.texts import field, read_qrels, read_texts, row_text, scratch_database

_QUERIES = ("query", "question", "anchor")
_POSITIVES = ("positive_passages", "positives", "positive", "pos")
_NEGATIVES = ("negative_passages", "negatives", "negative", "neg", "hard_negatives", "hard_negative")


class Query(NamedTuple):
    text: str
    positives: list[str]
    negatives: list[str]
    known_positives: frozenset[str] = frozenset()  # from every row that has this query


class Queries(Sequence[Query]):
    def __init__(self, sources: Sequence[str], settings: ReadSettings) -> None:
        self._database = scratch_database()
        weakref.finalize(self, self._database.close)
        self._database.execute("create table queries (text, positives, negatives)")
        hasher, self._count = hashlib.sha256(), 0
        negatives = 0
        with progress("Reading queries") as advance:
            for query in (query for source in sources for query in _read(source, settings)):
                row = query.text, json.dumps(query.positives), json.dumps(query.negatives)
                self._database.execute("insert into queries values (?, ?, ?)", row)
                hasher.update(json.dumps(row).encode())
                self._count, negatives = self._count + 1, negatives + len(query.negatives)
                advance()
        self._database.execute("create index by_text on queries (text)")
        self.fingerprint = hasher.hexdigest()
        if negatives:
            log.info(f"Read {self._count:,} queries, with {negatives / self._count:.1f} hard negatives each.")
        else:
            log.warning("The queries have no hard negatives, so only each other's passages serve. See --columns.")

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        run = self._database.execute
        text, positives, negatives = run(
            "select * from queries where rowid = ?", [range(self._count)[index] + 1]
        ).fetchone()
        known = frozenset(
            p for (row,) in run("select positives from queries where text = ?", [text]) for p in json.loads(row)
        )
        return Query(text, json.loads(positives), [p for p in json.loads(negatives) if p not in known], known)


def held_out_split(source: str) -> str:
    """As held-out data, a BEIR folder stands for its development queries."""
    qrels = Path(source).expanduser() / "qrels"
    if qrels.is_dir() and not (qrels / "dev.tsv").exists():
        raise LoraKitError(f"{qrels} has no dev.tsv. Give --eval-data the file in it that holds the held-out queries.")
    return str(qrels / "dev.tsv") if qrels.is_dir() else source


def _read(source: str, settings: ReadSettings) -> Iterator[Query]:
    path = Path(source).expanduser()
    if (path / "qrels").is_dir():
        yield from _read_beir(path / "qrels/train.tsv", settings)
    elif path.resolve().parent.name == "qrels":
        yield from _read_beir(path.resolve(), settings)
    else:
        reader = Reader([source], settings, (*_QUERIES, *_POSITIVES, *_NEGATIVES))
        yield from reader.read(_from_row)
        for notice in reader.notices():
            log.warning(notice)


def _from_row(row: Row) -> Query:
    numbered = [
        text for name in row.fields if re.fullmatch(r"neg(ative)?_?\d+", name) for text in _passages(row, [name])
    ]
    query = Query(field(row, _QUERIES), _passages(row, _POSITIVES), _passages(row, _NEGATIVES) + numbered)
    if not query.text.strip() or not query.positives:
        raise RowError(f"{row.where}: a row needs a query and a positive passage ({', '.join(_POSITIVES)}). Add them.")
    return query


def _passages(row: Row, names: Sequence[str]) -> list[str]:
    value: Any = next((row.fields[name] for name in names if row.fields.get(name) is not None), [])
    items = value if isinstance(value, list) else [value]
    texts = [row_text(Row(row.where, item if isinstance(item, dict) else {"text": item})) for item in items]
    return [text for text in texts if text.strip()]


def _read_beir(qrels: Path, settings: ReadSettings) -> Iterator[Query]:
    """Documents judged 0 or less are the hard negatives."""
    folder, judged = qrels.parents[1], read_qrels(qrels)
    wanted = {key for grades in judged.values() for key in grades}
    corpus = {key: text for key, text in read_texts([str(folder / "corpus.jsonl")], settings) if key in wanted}
    queries = {key: text for key, text in read_texts([str(folder / "queries.jsonl")], settings) if key in judged}
    if absent := sorted(judged.keys() - queries.keys()) + sorted(wanted - corpus.keys()):
        raise LoraKitError(
            f"{qrels} names {len(absent)} ids that the folder lacks, such as '{absent[0]}'. Remove those lines."
        )
    unusable = 0
    for key, grades in judged.items():
        sides = [
            [corpus[d] for d, grade in grades.items() if (grade > 0) == side and corpus[d].strip()]
            for side in (True, False)
        ]
        unusable += not sides[0]
        if sides[0]:
            yield Query(queries[key], sides[0], sides[1])
    if unusable:
        log.warning(f"Left out {unusable:,} queries of {qrels} that have no relevant document with text.")
