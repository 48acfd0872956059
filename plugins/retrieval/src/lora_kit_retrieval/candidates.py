"""Finds the documents worth scoring with faiss, for corpora too large to scan."""

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lora_kit.commands import cached_folder, import_extra, progress
from lora_kit_retrieval.index import Index

_SAMPLES_PER_CLUSTER = 40


def find_candidates(index: Index, queries: Tensor, count: int, probes: int) -> list[Tensor]:
    """queries [queries, K, width] -> for each, the documents that hold one of its vectors' `count` nearest."""
    faiss = import_extra("faiss", "--faiss", package="faiss-cpu")

    def write(folder: Path) -> None:
        with (folder / "vectors").open("wb") as file:  # through Python, which explains a full disk
            file.write(faiss.serialize_index(_build(faiss, index)).data)

    versions = [(stat.st_size, stat.st_mtime_ns) for stat in (index.path(shard).stat() for shard in index.shards)]
    vectors = faiss.read_index(str(cached_folder("candidates", [index.manifest, versions], write) / "vectors"))
    vectors.nprobe = probes
    nearest = torch.from_numpy(vectors.search(queries.flatten(0, 1).numpy(), count)[1]).view(len(queries), -1)
    return [(row[row >= 0] // (vectors.ntotal // index.documents)).unique() for row in nearest]


def _build(faiss: Any, index: Index) -> Any:
    """Every passage vector, clustered, at a byte a value."""
    _, per_document, width = index.read(0, "dense").shape
    total = index.documents * per_document
    clusters = max(1, min(round(math.sqrt(total)), total // _SAMPLES_PER_CLUSTER))
    stride = max(1, index.documents * per_document // (clusters * _SAMPLES_PER_CLUSTER * per_document))
    sample = torch.cat([index.read(shard, "dense")[::stride].flatten(0, 1).clone() for shard in index.shards])
    vectors = faiss.index_factory(width, f"IVF{clusters},SQ8", faiss.METRIC_INNER_PRODUCT)
    vectors.train(sample.numpy())
    with progress("Indexing shard", len(index.shards)) as advance:
        for shard in index.shards:
            vectors.add(index.read(shard, "dense").flatten(0, 1).numpy())
            advance()
    return vectors
