"""Encoding against the padded, full-logits way, and search on synthetic passages."""

import functools
import statistics
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence

from benchmarks.baseline import Baseline
from benchmarks.measure import GIB, peak_memory, reset_peak_memory, timed
from benchmarks.training import in_new_process
from lora_kit.commands import write_json
from lora_kit_retrieval.encoder import Encoded, Encoder
from lora_kit_retrieval.index import MANIFEST, Index, index_files
from lora_kit_retrieval.search import search
from lora_kit_retrieval.settings import SearchSettings

CPU = torch.device("cpu")
WIDTH, MASKS, VOCABULARY, SHARD, QUERIES = 768, 4, 50_000, 2000, 100


@torch.no_grad()
def _padded(baseline: Baseline, encoder: Encoder, texts: list[str]) -> torch.Tensor:
    segments = [each.segment for each in encoder.inputs(texts, is_query=False)]
    ids = pad_sequence([torch.from_numpy(s.ids) for s in segments], batch_first=True, padding_value=-1).to(
        baseline.device
    )
    mask = (ids >= 0)[:, None, None].expand(-1, 1, ids.shape[1], -1)
    output = baseline.module(input_ids=ids.clamp(min=0), attention_mask=mask, output_hidden_states=True)
    rows = torch.arange(len(ids))[:, None], torch.from_numpy(np.stack([s.rows for s in segments]))
    output.logits[rows].relu().log1p().amax(1).cpu()
    return F.normalize(output.hidden_states[-1][rows].float(), dim=-1).cpu()


def encoding(folder: Path, dtype: torch.dtype, device: torch.device, steps: int) -> None:
    baseline, encoder = Baseline(folder, dtype, device), Encoder.load(folder, dtype=dtype, device=device)
    encoder.model.add_adapter()
    rates: list[tuple[float, float]] = []
    for seed in range(steps):
        lengths = np.random.default_rng(seed).lognormal(np.log(70), 0.5, 8)  # about MS MARCO's passages
        texts = ["Q" * int(length) for length in lengths]  # a token a letter
        slow, wanted = timed(device, functools.partial(_padded, baseline, encoder, texts))
        fast, ours = timed(device, functools.partial(encoder.encode_passages, texts))
        if (wanted * ours.dense).sum(-1).min() < 0.98:
            raise SystemExit("The two sides do not compute the same vectors.")
        rates.append((len(texts) / slow, len(texts) / fast))
    theirs, own = (statistics.median(side) for side in zip(*rates, strict=True))
    print(f"encoding, {dtype}: baseline {theirs:.2f} passages/s, lora-kit {own:.2f}, {own / theirs:.2f}x")


def _synthetic(count: int, tokens: int) -> Encoded:
    common_first = (VOCABULARY ** torch.rand(count * tokens)).long() - 1
    places = torch.stack([torch.arange(count).repeat_interleave(tokens), common_first])
    sparse = torch.sparse_coo_tensor(places, torch.rand(count * tokens), (count, VOCABULARY), check_invariants=True)
    return Encoded(F.normalize(torch.randn(count, MASKS, WIDTH), dim=-1), sparse.coalesce())


def _search(folder: Path, mode: str) -> tuple[float, float]:
    torch.manual_seed(1)
    queries, before = _synthetic(QUERIES, 8), reset_peak_memory(CPU)
    seconds, _ = timed(CPU, lambda: search(Index(folder), queries, SearchSettings(mode=mode)))
    return seconds, (peak_memory(CPU) - before) / GIB


def searching(scratch: Path, counts: Sequence[int] = (10_000, 100_000)) -> None:
    torch.manual_seed(0)
    for count in counts:
        write_json(scratch / "index" / MANIFEST, {"version": 1, "documents": count, "shard_size": SHARD})
        index, files = Index(scratch / "index"), index_files(scratch / "index")
        for shard in index.missing():
            index.write(shard, [(f"{shard}-{n}", "") for n in range(SHARD)], _synthetic(SHARD, 60), files)
        for mode in ("single", "maxsim", "sparse", "hybrid"):
            seconds, peak = in_new_process(_search, index.folder, mode)
            print(f"{QUERIES} queries on {count:,} passages, {mode}: {seconds:.2f} s, {peak:.2f} GiB")
