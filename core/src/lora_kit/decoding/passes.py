"""Runs an engine's passes on the lean path, and knows which adapters can share one."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from lora_kit.adapters.layout import AdapterLayout
from lora_kit.adapters.overlays import TokenRows
from lora_kit.batch import KeyValueCache, Segment
from lora_kit.layers.lean import CannotMixError, Lean, Share
from lora_kit.layers.onednn import PackedParameter
from lora_kit.layers.projection import has_hooks
from lora_kit.network.graphs import Graphs
from lora_kit.network.targets import TargetMap
from lora_kit.parts import DecodingModel, ModelParts

_KEPT = 4  # paths, and places for adapters in each, that an idle engine keeps


class _Path(NamedTuple):
    lean: Lean
    graphs: Graphs


class Passes:
    """Plain LoRA adapters and the base have one path in common. Any other adapter has its own."""

    def __init__(self, parts: ModelParts) -> None:
        self._parts, self._paths = parts, dict[str | None, _Path]()  # the last used comes last
        self._versions: Sequence[object] = []
        self._structure: list[object] = []
        self._mixable: set[str | None] = set()
        self._is_observed = False  # whether a user's code must see the modules run
        self._may_have_changed = True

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
        if packed := self._parts.network.few_rows.packed:
            packed.count_pass()
        with self._serving(shares) as path:
            if not path or self._is_observed or not self._parts.network.runs_batches(cache):
                return model.states(segments, cache)
            return path.graphs.states(segments, cache, lambda: model.states(segments, cache))

    def logits(self, model: DecodingModel, share: Share, states: Tensor) -> Tensor:
        with self._serving([share]):
            return model.head(states)

    @contextlib.contextmanager
    def _serving(self, shares: Sequence[Share]) -> Iterator[_Path | None]:
        network = self._parts.network
        if network.dims.mode == "fsdp":  # its weights exist only while their block runs
            yield None
            return
        key = None if self.can_mix(shares[0].adapter) else shares[0].adapter
        if not (path := self._paths.pop(key, None)):
            path = _Path(lean := Lean(network.few_rows, self._is_observed), Graphs(network, lean))
        self._paths[key] = path
        try:
            with path.lean.serving(shares, network.device):
                yield path
        except CannotMixError:
            self._mixable.clear()
            raise

    def _refresh(self) -> None:
        adapters, network = self._parts.adapters, self._parts.network
        versions = [*adapters.histories.values(), network.few_rows.version]
        if not self._may_have_changed and versions == self._versions:
            return
        modules = list(network.module.modules())
        hooked = [module for module in modules if _is_observed(module)]
        parameters = (each for module in modules for each in vars(module)["_parameters"].values() if each is not None)
        weights = [(isinstance(each, PackedParameter) or each.data_ptr(), each.requires_grad) for each in parameters]
        structure = [modules, hooked, weights]
        if (versions, structure) != (self._versions, self._structure):
            self._versions, self._structure, self._paths, self._is_observed = versions, structure, {}, bool(hooked)
            plain = {name for name, layout in adapters.layouts.items() if _is_mixable(layout, network.targets)}
            self._mixable = {None, *plain}
        self._paths = {
            key: path for key, path in list(self._paths.items())[-_KEPT:] if len(path.lean.adapters) <= _KEPT
        }
        for path in self._paths.values():
            path.lean.forget_factors()
        self._may_have_changed = False


def _is_mixable(layout: AdapterLayout, targets: TargetMap) -> bool:
    is_plain = all(targets[name].kind == "linear" and targets[name].expert is None for name in layout.modules)
    return is_plain and not (
        layout.dora or layout.whole_modules or layout.base_copies or layout.token_rows or targets.split
    )


def _is_observed(module: nn.Module) -> bool:
    """Whether it has code of its own besides its class's. Ours for new tokens needs only tensors."""
    ours = isinstance(vars(module)["_modules"].get("token_rows"), TokenRows)
    return "forward" in vars(module) or has_hooks(module, beyond=ours)
