"""Decides which passes to replay as CUDA graphs, each of which is one launch.

Each graph is first replayed on other inputs than it was captured on, and tried against the ordinary pass.
"""

import collections
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lora_kit.batch import KeyValueCache, Segment
from lora_kit.common import log
from lora_kit.common.devices import to_device
from lora_kit.data.attachments import FIRST_ID
from lora_kit.layers.experts import Experts
from lora_kit.layers.fixed_batch import FixedBatch, NotFixedError, Sizes
from lora_kit.layers.lean import Lean
from lora_kit.layers.stacking import Stack, stacked_names
from lora_kit.layers.trials import summary_of
from lora_kit.network.capture import CudaCapture
from lora_kit.network.network import Network

_MOST_TOKENS = 512  # beyond this a GPU takes longer over a pass than its host does
_MOST_KEYS = 4096  # of a sequence. The masked kernel walks them in turn
_MOST_COPIED_KEYS = 1 << 15
_MOST_GRAPHS = 64
_PASSES_BEFORE = 4  # of a size: about what capturing and trying it costs
_PASSES_AFTER_NO_MEMORY = 32
# Of a state's norm, for the median token. Rounding adds up over the layers.
_TOLERANCE = {torch.bfloat16: 0.1, torch.float16: 0.02, torch.float32: 0.005}


class _Kind(NamedTuple):
    """Equal for passes that one graph serves."""

    sizes: Sizes
    has_cache: bool
    adapters: Hashable
    stacked: tuple[str, ...]


@dataclass
class _Graph:
    inputs: FixedBatch
    replay: Callable[[], Tensor]
    is_tried: bool = False


class Graphs:
    """Those of one lean path and one cache."""

    def __init__(self, network: Network, lean: Lean) -> None:
        self._network, self._lean = network, lean
        self._graphs: dict[_Kind, _Graph] = {}  # the last used comes last
        self._counts = collections.Counter[_Kind]()  # of ordinary passes, since the last attempt to capture one
        self._moves = self._slots = 0

    def states(self, segments: Sequence[Segment], cache: KeyValueCache | None, run: Callable[[], Tensor]) -> Tensor:
        """What `run`, the ordinary pass, would return: [rows, width]. Call it while the lean path is serving."""
        lean, network, capture = self._lean, self._network, self._network.capture
        if not capture or not _fits(segments, sizes := Sizes.of(segments)):
            return run()
        self._drop_if_moved(cache)
        kind = _Kind(sizes, bool(cache), lean.pass_kind(), stacked_names(segments))
        if graph := self._graphs.pop(kind, None):
            self._graphs[kind] = graph
            rows = graph.inputs.load(segments, lean.places_by_token())
            states = graph.replay().index_select(0, to_device(rows, network.device))
            return states if graph.is_tried else self._tried(graph, states, run())
        states = run()  # which also lets the cache grow, before a graph holds its address
        self._counts[kind] += 1
        if self._counts[kind] >= _PASSES_BEFORE and kind.adapters == lean.pass_kind():
            del self._counts[kind]
            (inputs := FixedBatch(sizes, cache, network.device)).load(segments, lean.places_by_token())
            self._add(kind, inputs, capture)
        return states

    def _drop_if_moved(self, cache: KeyValueCache | None) -> None:
        """A graph holds the addresses of the adapters' factors and of the cache."""
        slots = cache.slots if cache else self._slots
        if (self._moves, self._slots) != (self._lean.moves, slots):
            self._moves, self._slots, self._graphs = self._lean.moves, slots, {}

    def _add(self, kind: _Kind, inputs: FixedBatch, capture: CudaCapture) -> None:
        lean, places = self._lean, self._lean.token_places

        def work() -> Tensor:
            lean.set_places(None if places is None else inputs.places)
            return self._network.run_batch(
                inputs.batch(), Stack(kind.stacked, inputs.stacked) if kind.stacked else None
            )

        try:
            self._graphs[kind] = _Graph(inputs, capture(work))
        except NotFixedError as error:
            self._network.capture = None
            log.info(f"This model decodes without CUDA graphs, since {error}.")
        except torch.OutOfMemoryError:  # a capture cannot take the blocks that the allocator holds in reserve
            torch.cuda.empty_cache()
            self._counts[kind] = -_PASSES_AFTER_NO_MEMORY
        except Exception as error:  # other people's layers and kernels raise anything
            self._give_up(f"a pass could not be captured ({summary_of(error)})")
        finally:
            lean.set_places(places)
        if len(self._graphs) > _MOST_GRAPHS:
            del self._graphs[next(iter(self._graphs))]

    def _tried(self, graph: _Graph, replayed: Tensor, wanted: Tensor) -> Tensor:
        errors = (replayed.float() - wanted.float()).norm(dim=1) / wanted.float().norm(dim=1)  # [rows]
        usual, worst, is_finite = torch.stack([errors.median(), errors.max(), wanted.isfinite().all().float()]).tolist()
        has_experts = any(isinstance(each, Experts) for each in self._network.module.modules())
        tolerance = _TOLERANCE[self._network.dtype]
        if usual <= tolerance and (has_experts or worst <= 3 * tolerance):  # rounding can change a token's experts
            graph.is_tried = True
            if not self._network.has_replayed:
                self._network.has_replayed = True
                log.info("Decoding with CUDA graphs, each tried against an ordinary pass.")
        elif is_finite:
            self._give_up(f"in a trial, a replayed pass was off by up to {worst:.1%}")
        return wanted

    def _give_up(self, problem: str) -> None:
        self._network.capture, self._graphs = None, {}
        log.warning(f"CUDA graphs are not used, which is slower: {problem}. --kernels plain does not try them.")


def _fits(segments: Sequence[Segment], sizes: Sizes) -> bool:
    is_small = sizes.tokens <= _MOST_TOKENS and sizes.keys <= _MOST_KEYS
    is_even = sizes.sequences * sizes.queries <= 4 * sizes.tokens  # else most of attention would be padding
    has_ids_alone = all(each.vectors is None and each.source is None and each.ids.max() < FIRST_ID for each in segments)
    return is_small and is_even and has_ids_alone and sizes.sequences * sizes.keys <= _MOST_COPIED_KEYS
