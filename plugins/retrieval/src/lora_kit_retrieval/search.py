"""Searches an index one shard at a time, so that memory does not grow with it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lora_kit import LoraKitError
from lora_kit_retrieval.candidates import find_candidates
from lora_kit_retrieval.encoder import Encoded, maxsim, sparse_matrix
from lora_kit_retrieval.index import Index
from lora_kit_retrieval.settings import SearchSettings

Ranking = dict[int, float]  # scores by document number, best first


class Hit(NamedTuple):
    id: str
    score: float
    opening: str


def search(index: Index, queries: Encoded, settings: SearchSettings) -> list[list[Hit]]:
    if missing := index.missing():
        raise LoraKitError(f"{index.folder} lacks {len(missing)} of {len(index.shards)} shards. Encode with --resume.")
    if settings.mode == "sparse" and settings.faiss:
        raise LoraKitError("--faiss finds dense candidates, which --mode sparse does not use. Leave it out.")
    if "probes" in settings.given() and not settings.faiss:
        raise LoraKitError("--probes is for --faiss. Add that, or leave it out.")
    count, lists = len(queries.dense), []
    if settings.mode != "sparse":
        lists.append(_best(_dense_scores(index, queries.dense, settings), count, settings.top_k))
    if settings.mode in ("sparse", "hybrid"):
        lists.append(_best(_sparse_scores(index, queries.sparse), count, settings.top_k))
    rankings = lists[0] if len(lists) == 1 else [fuse(own, settings.top_k) for own in zip(*lists, strict=True)]
    labels = index.labels({number for ranking in rankings for number in ranking})
    return [
        [Hit(labels[number][0], score, labels[number][1]) for number, score in ranking.items()] for ranking in rankings
    ]


def fuse(rankings: Sequence[Ranking], top_k: int) -> Ranking:
    """The mean of the min-max scaled scores. A document that a list lacks scores 0 there."""
    fused: Ranking = {}
    for ranking in filter(None, rankings):
        low, high = min(ranking.values()), max(ranking.values())
        for number, score in ranking.items():
            fused[number] = fused.get(number, 0) + ((score - low) / (high - low) if high > low else 1) / len(rankings)
    return dict(sorted(fused.items(), key=lambda item: -item[1])[:top_k])


def _dense_scores(index: Index, queries: Tensor, settings: SearchSettings) -> Iterator[tuple[Tensor, Tensor]]:
    """For each shard, document numbers [documents] and their scores [queries, documents]."""

    def score(some: Tensor, passages: Tensor) -> Tensor:
        return some.mean(1) @ passages.mean(1).T if settings.mode == "single" else maxsim(some, passages)

    found = find_candidates(index, queries, settings.top_k, settings.probes) if settings.faiss else None
    for shard in index.shards:
        first = shard * index.shard_size
        if found is None:
            passages = index.read(shard, "dense")
            yield first + torch.arange(len(passages)), torch.cat([score(some, passages) for some in queries.split(64)])
            continue
        own = [numbers[numbers // index.shard_size == shard] for numbers in found]
        numbers = torch.cat(own).unique()
        passages, scores = (
            index.read(shard, "dense", numbers - first),
            torch.full((len(queries), len(numbers)), -torch.inf),
        )
        for row, wanted in enumerate(own):
            columns = torch.searchsorted(numbers, wanted)
            scores[row, columns] = score(queries[row : row + 1], passages[columns])[0]
        yield numbers, scores


def _sparse_scores(index: Index, queries: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    tokens = queries.indices()[1].unique()  # only these can add to a score
    weights = queries.index_select(1, tokens).to_dense().T.contiguous()  # [tokens, queries]
    for shard in index.shards:
        first, (rows, columns) = shard * index.shard_size, index.read(shard, "sparse_places").long()
        count, shared = min(index.shard_size, index.documents - first), torch.isin(columns, tokens)
        places = torch.stack([rows[shared], torch.searchsorted(tokens, columns[shared])])
        passages = sparse_matrix(places, index.read(shard, "sparse_weights")[shared], (count, len(tokens)))
        scores = (passages @ weights).T
        yield first + torch.arange(count), scores.masked_fill(scores == 0, -torch.inf)  # no shared token, no hit


def _best(shards: Iterable[tuple[Tensor, Tensor]], queries: int, top_k: int) -> list[Ranking]:
    best, owners = torch.empty(queries, 0), torch.empty(queries, 0, dtype=torch.int64)
    for numbers, scores in shards:
        best, places = torch.cat([best, scores], 1).topk(min(top_k, best.shape[1] + len(numbers)))
        owners = torch.cat([owners, numbers.expand(queries, -1)], 1).gather(1, places)
    return [
        dict(zip(o[s > -torch.inf].tolist(), s[s > -torch.inf].tolist(), strict=True))
        for o, s in zip(owners, best, strict=True)
    ]
