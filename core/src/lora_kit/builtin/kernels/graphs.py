"""Decides which passes to replay as CUDA graphs, each of which is one launch.

Each graph is first replayed on other inputs than it was captured on, and tried against the ordinary pass.
"""

import collections
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lora_kit.builtin.kernels.capture import CudaCapture
from lora_kit.builtin.kernels.fixed_batch import FixedBatch, NotFixedError, Sizes
from lora_kit.builtin.kernels.trials import summary_of
from lora_kit.commands import log
from lora_kit.layers import Pass, Segment, to_device

_MOST_TOKENS = 512  # beyond this a GPU takes longer over a pass than its host does
_MOST_KEYS = 4096  # of a sequence. The masked kernel walks them in turn
_MOST_COPIED_KEYS = 1 << 15
_MOST_GRAPHS = 64
_MOST_IDS = 1 << 31  # larger ones stand for attachments
_PASSES_BEFORE = 4  # of a size: about what capturing and trying it costs
_PASSES_AFTER_NO_MEMORY = 32
# Of a state's norm, for the median token. Rounding adds up over the layers.
_TOLERANCE = {torch.bfloat16: 0.1, torch.float16: 0.02, torch.float32: 0.005}


class _Kind(NamedTuple):
    """Equal for passes that one graph serves."""

    sizes: Sizes
    has_cache: bool
    adapters: Hashable


@dataclass
class _Graph:
    inputs: FixedBatch
    replay: Callable[[], Tensor]
    is_tried: bool = False


@dataclass
class Replays:
    """What all the graphs of one model share."""

    capture: CudaCapture | None  # while passes may be replayed
    device: torch.device
    has_experts: bool
    has_replayed: bool = False


class Graphs:
    """Those of one lean path and one cache."""

    def __init__(self, replays: Replays) -> None:
        self._replays = replays
        self._graphs: dict[_Kind, _Graph] = {}  # the last used comes last
        self._counts = collections.Counter[_Kind]()  # of ordinary passes, since the last attempt to capture one
        self._moves = self._slots = 0

    def __call__(self, given: Pass) -> Tensor:
        """What its `run` would return: [rows, width]."""
        segments, capture, device = given.segments, self._replays.capture, self._replays.device
        if not capture or not _fits(segments, sizes := Sizes.of(segments)):
            return given.run()
        self._drop_if_moved(given)
        kind = _Kind(sizes, bool(given.cache), given.kind())
        if graph := self._graphs.pop(kind, None):
            self._graphs[kind] = graph
            rows = graph.inputs.load(segments, given.adapters())
            states = graph.replay().index_select(0, to_device(rows, device))
            return states if graph.is_tried else self._tried(graph, states, given.run())
        states = given.run()  # which also lets the cache grow, before a graph holds its address
        self._counts[kind] += 1
        if self._counts[kind] >= _PASSES_BEFORE and kind.adapters == given.kind():
            del self._counts[kind]
            (inputs := FixedBatch(sizes, given.cache, device)).load(segments, given.adapters())
            self._add(kind, inputs, lambda: capture(lambda: given.run_batch(inputs.batch(), inputs.adapters)))
        return states

    def _drop_if_moved(self, given: Pass) -> None:
        """A graph holds the addresses of the adapters' factors and of the cache."""
        slots = given.cache.slots if given.cache else self._slots
        if (self._moves, self._slots) != (given.moves, slots):
            self._moves, self._slots, self._graphs = given.moves, slots, {}

    def _add(self, kind: _Kind, inputs: FixedBatch, capture: Callable[[], Callable[[], Tensor]]) -> None:
        try:
            self._graphs[kind] = _Graph(inputs, capture())
        except NotFixedError as error:
            self._replays.capture = None
            log.info(f"This model decodes without CUDA graphs, since {error}.")
        except torch.OutOfMemoryError:  # a capture cannot take the blocks that the allocator holds in reserve
            torch.cuda.empty_cache()
            self._counts[kind] = -_PASSES_AFTER_NO_MEMORY
        except Exception as error:  # other people's layers and kernels raise anything
            self._give_up(f"a pass could not be captured ({summary_of(error)})")
        if len(self._graphs) > _MOST_GRAPHS:
            del self._graphs[next(iter(self._graphs))]

    def _tried(self, graph: _Graph, replayed: Tensor, wanted: Tensor) -> Tensor:
        errors = (replayed.float() - wanted.float()).norm(dim=1) / wanted.float().norm(dim=1)  # [rows]
        usual, worst, is_finite = torch.stack([errors.median(), errors.max(), wanted.isfinite().all().float()]).tolist()
        tolerance, has_experts = _TOLERANCE[wanted.dtype], self._replays.has_experts
        if usual <= tolerance and (has_experts or worst <= 3 * tolerance):  # rounding can change a token's experts
            graph.is_tried = True
            if not self._replays.has_replayed:
                self._replays.has_replayed = True
                log.info("Decoding with CUDA graphs, each tried against an ordinary pass.")
        elif is_finite:
            self._give_up(f"in a trial, a replayed pass was off by up to {worst:.1%}")
        return wanted

    def _give_up(self, problem: str) -> None:
        self._replays.capture, self._graphs = None, {}
        log.warning(f"CUDA graphs are not used, which is slower: {problem}. --kernels plain does not try them.")


def _fits(segments: Sequence[Segment], sizes: Sizes) -> bool:
    is_small = sizes.tokens <= _MOST_TOKENS and sizes.keys <= _MOST_KEYS
    is_even = sizes.sequences * sizes.queries <= 4 * sizes.tokens  # else most of attention would be padding
    has_ids_alone = all(
        each.vectors is None and each.source is None and each.ids.max() < _MOST_IDS for each in segments
    )
    return is_small and is_even and has_ids_alone and sizes.sequences * sizes.keys <= _MOST_COPIED_KEYS
