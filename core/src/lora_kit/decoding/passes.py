"""Runs an engine's passes on the lean path, and knows which adapters can share one."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from lora_kit.adapters.overlays import TokenRows
from lora_kit.batch import Batch, KeyValueCache, Segment
from lora_kit.layers.kernels import Pass
from lora_kit.layers.lean import CannotMixError, Lean, Share
from lora_kit.layers.projection import has_global_hooks, has_hooks
from lora_kit.layers.stacking import Stack, stacked_names, stacked_places
from lora_kit.parts import DecodingModel, ModelParts

_KEPT = 4  # routes, and places for adapters in each, that an idle engine keeps


class _Route(NamedTuple):
    lean: Lean
    run: Callable[[Pass], Tensor]


class Passes:
    """Plain LoRA adapters and the base have one route in common. Any other adapter has its own."""

    def __init__(self, parts: ModelParts) -> None:
        self._parts, self._routes = parts, dict[str | None, _Route]()  # the last used comes last
        self._versions: Sequence[object] = []
        self._structure: list[object] = []
        self._mixable: set[str | None] = set()
        self._is_observed = False  # whether a user's code must see the modules run
        self._may_have_changed, self._hooks_made = True, 0

    def expect_changes(self) -> None:
        """While an engine is idle, its model may be trained, moved or given hooks."""
        self._may_have_changed = True

    def can_mix(self, adapter: str | None) -> bool:
        if self._parts.network.dims.mode == "fsdp":
            return False
        self._refresh()
        return adapter in self._mixable

    def states(
        self, model: DecodingModel, shares: Sequence[Share], segments: Sequence[Segment], cache: KeyValueCache | None
    ) -> Tensor:
        """As `model.states`, with each run of tokens under its adapter. The first must be the active one."""
        self._parts.network.kernels.before_pass(sum(share.tokens for share in shares))
        with self._serving(shares, stacked_names(segments)) as route:
            if not route or self._is_observed or not self._parts.network.runs_batches(cache):
                return model.states(segments, cache)
            return route.run(self._described(route.lean, segments, cache, lambda: model.states(segments, cache)))

    def logits(self, model: DecodingModel, share: Share, states: Tensor) -> Tensor:
        with self._serving([share]):
            return model.head(states)

    def _described(
        self, lean: Lean, segments: Sequence[Segment], cache: KeyValueCache | None, run: Callable[[], Tensor]
    ) -> Pass:
        stacked, places = stacked_names(segments), lean.token_places

        def adapters() -> np.ndarray:
            on_top = np.repeat(stacked_places(segments), [len(each.ids) for each in segments])
            return np.stack([lean.places_by_token(), on_top])

        def run_batch(batch: Batch, taken: Tensor) -> Tensor:
            lean.set_places(None if places is None else taken[0])
            try:
                return self._parts.network.run_batch(batch, Stack(stacked, taken[1]) if stacked else None)
            finally:
                lean.set_places(places)

        return Pass(segments, cache, run, lambda: (lean.pass_kind(), stacked), lean.moves, adapters, run_batch)

    @contextlib.contextmanager
    def _serving(self, shares: Sequence[Share], stacked: Sequence[str] = ()) -> Iterator[_Route | None]:
        network = self._parts.network
        if network.dims.mode == "fsdp":  # its weights exist only while their block runs
            yield None
            return
        key = None if self.can_mix(shares[0].adapter) else shares[0].adapter
        if not (route := self._routes.pop(key, None)):
            route = _Route(Lean(network.kernels, self._is_observed), network.kernels.replayer())
        self._routes[key] = route
        try:
            with route.lean.serving(shares, network.device, stacked):
                yield route
        except CannotMixError:
            self._mixable.clear()
            raise
        finally:
            self._hooks_made = RemovableHandle.next_id  # a pass may use hooks of its own

    def _refresh(self) -> None:
        """Drop the routes unless the model is as it was. A pass alone costs only a look at some counters."""
        adapters, network = self._parts.adapters, self._parts.network
        versions = [*adapters.histories.values(), network.kernels.version]
        has_new_hooks = RemovableHandle.next_id != self._hooks_made
        if not self._may_have_changed and not has_new_hooks and versions == self._versions:
            return
        modules = list(network.module.modules())
        with_own_code = [module for module in modules if _has_own_code(module)]
        is_observed = bool(with_own_code) or has_global_hooks() or not network.has_its_loaded_layers()
        structure = [modules, with_own_code, is_observed, _weights_of(modules)]
        if (versions, structure) != (self._versions, self._structure):
            self._versions, self._structure, self._routes, self._is_observed = versions, structure, {}, is_observed
            plain = {name for name, layout in adapters.layouts.items() if layout.is_plain(network.targets)}
            self._mixable = {None} if network.targets.split else {None, *plain}
        recent = list(self._routes.items())[-_KEPT:]
        self._routes = {key: route for key, route in recent if len(route.lean.adapters) <= _KEPT}
        for route in self._routes.values():
            route.lean.forget_factors()
        self._may_have_changed, self._hooks_made = False, RemovableHandle.next_id


def _weights_of(modules: Sequence[nn.Module]) -> list[tuple[int, bool]]:
    """Where each lies, unless it only stands for values elsewhere, and whether it is trained."""
    parameters = (each for module in modules for each in vars(module)["_parameters"].values() if each is not None)
    return [("__torch_dispatch__" in vars(type(p)) or p.data_ptr(), p.requires_grad) for p in parameters]


def _has_own_code(module: nn.Module) -> bool:
    """Besides its class's. Our hook for new tokens needs only tensors, and does not count."""
    ours = 1 if isinstance(vars(module)["_modules"].get("token_rows"), TokenRows) else 0
    return "forward" in vars(module) or has_hooks(module, beyond=ours)
