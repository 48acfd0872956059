"""Finds the documents worth scoring with faiss, for corpora too large to scan."""

import math
from typing import Any

import torch
from torch import Tensor

from lora_kit import LoraKitError
from lora_kit.commands import import_extra, progress, staged_file
from lora_kit_retrieval.index import CANDIDATES, Index

_SAMPLES_PER_CLUSTER = 40


def find_candidates(index: Index, queries: Tensor, count: int, probes: int) -> list[Tensor]:
    """queries [queries, K, width] -> for each, the documents that hold one of its vectors' `count` nearest."""
    faiss = import_extra("faiss", "--faiss", package="faiss-cpu")
    path = index.folder / CANDIDATES
    if not path.exists():
        with staged_file(path) as staging:
            faiss.write_index(_build(faiss, index), str(staging))
    try:
        vectors = faiss.read_index(str(path))
    except RuntimeError as error:
        raise LoraKitError(f"{path} is damaged. Delete it, and the next search makes it again.") from error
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
