"""Writes training pairs from a BEIR folder: each judged training pair, and each title with its own document.

python examples/beir_pairs.py FOLDER OUTPUT
"""

import csv
import json
import sys
from collections.abc import Iterator
from pathlib import Path


def by_id(path: Path) -> dict[str, dict[str, str]]:
    return {row["_id"]: row for row in map(json.loads, path.read_text().splitlines())}


def pairs(folder: Path) -> Iterator[tuple[str, str]]:
    corpus, queries = by_id(folder / "corpus.jsonl"), by_id(folder / "queries.jsonl")
    with (folder / "qrels/train.tsv").open() as file:
        for row in csv.DictReader(file, delimiter="\t"):
            if int(row["score"]) > 0:
                document = corpus[row["corpus-id"]]
                yield queries[row["query-id"]]["text"], f"{document['title']} {document['text']}"
    for document in corpus.values():
        yield document["title"], document["text"].removeprefix(document["title"])  # else the task is copying


if __name__ == "__main__":
    folder, output = map(Path, sys.argv[1:])
    rows = [{"query": query, "positive": text.strip()} for query, text in pairs(folder) if query and text.strip()]
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text("".join(json.dumps(row) + "\n" for row in rows))
