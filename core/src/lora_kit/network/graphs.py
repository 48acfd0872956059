"""Decides which passes to replay as CUDA graphs, each of which is one launch.

A size of pass is captured when it comes a second time. On its third, the replay is tried against the ordinary pass.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lora_kit.batch import KeyValueCache, Segment
from lora_kit.common import log
from lora_kit.common.devices import to_device
from lora_kit.layers.fixed_batch import FixedBatch, NotFixedError, Sizes
from lora_kit.layers.lean import Lean
from lora_kit.layers.trials import summary_of
from lora_kit.network.capture import CudaCapture
from lora_kit.network.network import Network

_MOST_TOKENS = 512  # beyond this a GPU takes longer over a pass than its host does
_MOST_KEYS = 4096  # of a sequence. The masked kernel walks them in turn
_MOST_COPIED_KEYS = 1 << 15
_MOST_GRAPHS = 64
# Of a state's norm, for the median token. Rounding adds up over the layers, and can change a token's experts.
_TOLERANCE = {torch.bfloat16: 0.1, torch.float16: 0.02, torch.float32: 0.005}


@dataclass
class _Graph:
    inputs: FixedBatch
    replay: Callable[[], Tensor]
    is_tried: bool = False


class Graphs:
    """Those of one lean path and one cache."""

    def __init__(self, network: Network, lean: Lean) -> None:
        self._network, self._lean = network, lean
        self._graphs: dict[Hashable, _Graph] = {}  # the last used comes last
        self._seen: set[Hashable] = set()
        self._capture: CudaCapture | None = None
        self._buffers = self._slots = 0

    def states(self, segments: Sequence[Segment], cache: KeyValueCache | None, run: Callable[[], Tensor]) -> Tensor:
        """What `run`, the ordinary pass, would return: [rows, width]. Call it while the lean path is serving."""
        lean, network = self._lean, self._network
        if not network.uses_graphs or not _fits(segments, sizes := Sizes.of(segments)):
            return run()
        if (self._buffers, self._slots) != (now := (lean.moves, cache.slots if cache else self._slots)):
            (self._buffers, self._slots), self._graphs, self._capture = now, {}, None
        key = sizes, bool(cache), lean.pass_kind()
        if graph := self._graphs.pop(key, None):
            self._graphs[key] = graph
            rows = graph.inputs.load(segments, lean.places_of("tokens"))
            states = graph.replay().index_select(0, to_device(rows, network.device))
            return states if graph.is_tried else self._tried(graph, states, run())
        states = run()  # which also lets the cache grow, before a graph holds its address
        if key in self._seen and key[2] == lean.pass_kind():
            self._add(key, FixedBatch(sizes, cache, network.device), segments)
        self._seen.add(key)
        return states

    def _add(self, key: Hashable, inputs: FixedBatch, segments: Sequence[Segment]) -> None:
        lean, places = self._lean, self._lean.token_places

        def work() -> Tensor:
            lean.set_places(None if places is None else inputs.places)
            return self._network.run_batch(inputs.batch())

        inputs.load(segments, lean.places_of("tokens"))
        try:
            self._capture = self._capture or CudaCapture(self._network.device)
            self._graphs[key] = _Graph(inputs, self._capture(work))
        except NotFixedError as error:
            self._network.uses_graphs = False
            log.info(f"This model decodes without CUDA graphs, since {error}.")
        except Exception as error:  # other people's layers and kernels raise anything
            self._give_up(f"a pass could not be captured ({summary_of(error)})")
        finally:
            lean.set_places(places)
        if len(self._graphs) > _MOST_GRAPHS:
            self._seen.discard(oldest := next(iter(self._graphs)))
            del self._graphs[oldest]

    def _tried(self, graph: _Graph, replayed: Tensor, wanted: Tensor) -> Tensor:
        errors = (replayed.float() - wanted.float()).norm(dim=1) / wanted.float().norm(dim=1)  # [rows]
        error, is_finite = torch.stack([errors.median(), wanted.isfinite().all().float()]).tolist()
        if error <= _TOLERANCE[self._network.dtype]:
            graph.is_tried = True
            if not self._network.has_replayed:
                self._network.has_replayed = True
                log.info("Decoding with CUDA graphs, each tried against an ordinary pass.")
        elif is_finite:
            self._give_up(f"in a trial, a replayed pass was off by {error:.1%}")
        return wanted

    def _give_up(self, problem: str) -> None:
        self._network.uses_graphs, self._graphs = False, {}
        log.warning(f"CUDA graphs are not used, which is slower: {problem}. --kernels plain does not try them.")


def _fits(segments: Sequence[Segment], sizes: Sizes) -> bool:
    is_small = sizes.tokens <= _MOST_TOKENS and sizes.keys <= _MOST_KEYS
    is_even = sizes.sequences * sizes.queries <= 4 * sizes.tokens  # else most of attention would be padding
    has_ids_alone = all(segment.vectors is None and segment.source is None for segment in segments)
    return is_small and is_even and has_ids_alone and sizes.sequences * sizes.keys <= _MOST_COPIED_KEYS
