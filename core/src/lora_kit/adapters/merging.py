"""The arithmetic of merging, and merging into a live model."""

import math
import operator
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lora_kit.adapters.layout import AdapterLayout
from lora_kit.adapters.live import AdapterInfo, Adapters, History
from lora_kit.adapters.overlays import stacked_factors
from lora_kit.common import LoraKitError, log, name_some
from lora_kit.common.devices import dtype_name
from lora_kit.network.resizing import resized
from lora_kit.network.targets import TargetMap

_LEAST_KEPT = 0.8
_CHUNK = 1 << 22  # values held in float32 at a time


class Drift(NamedTuple):
    """On a random probe input: the squared lengths of what rounding and the adapter changed, and their dot product."""

    rounding: float = 0.0
    update: float = 0.0
    overlap: float = 0.0

    @property
    def size(self) -> float:
        """Of the rounding, as a share of the update. Most of it is noise, like any other rounding of a weight."""
        return math.sqrt(self.rounding / self.update) if self.update else 0.0

    @property
    def kept(self) -> float:
        """The share of the update that is left. A change below half of a weight's last digit is rounded away."""
        return 1 + self.overlap / self.update if self.update else 1.0


def checked_cast(name: str, values: Tensor, dtype: torch.dtype) -> Tensor:
    cast = values.detach().to(dtype)
    if cast.numel() and not torch.stack(cast.aminmax()).isfinite().all():  # with no copy, as isfinite would make
        raise LoraKitError(f"Merged, {name} is not finite in {dtype_name(dtype)}. Merge with --dtype fp32.")
    return cast


class Merger:
    def __init__(self, layout: AdapterLayout, tensors: Mapping[str, Tensor], targets: TargetMap) -> None:
        self._layout, self._tensors, self._targets = layout, dict(tensors), targets
        # The keys of the adapter's tensors, by the parameter that they change.
        self._copies = {name: name for name in layout.whole_parameters(targets)}
        self._copies |= {name: layout.copy_key(name, targets) for name in layout.base_copies}
        for target in (each for each in targets.modules.values() if layout.full and each.kind == "expert"):
            stack = self._tensors[f"{target.path}.weight"]  # which checkpoints hold under the targets' names
            self._tensors[target.weight] = stack if target.expert is None else stack[target.expert]
            self._copies.pop(f"{target.path}.weight", None)
            self._copies[target.weight] = target.weight
        self._rows = {f"{module}.weight": layout.rows_key(module) for module in layout.token_rows}
        self._modules = {targets[module].weight: module for module in layout.modules}
        self.changed = {*self._copies, *self._rows, *self._modules}
        self._drifts: dict[str, Drift] = {}

    @property
    def unties(self) -> bool:
        """Whether the adapter changes the names of one base parameter in different ways."""
        firsts = {key: group[0] for group in self._layout.shared for key in group}

        def change(name: str) -> tuple[str | None, ...]:
            keys = self._copies.get(name), self._rows.get(name), self._modules.get(name)
            return tuple(key and firsts.get(key, key) for key in keys)

        return any(len(set(map(change, names))) > 1 for names in self._targets.ties)

    def report_drift(self) -> Drift:
        """Of all that was merged. Warns if rounding has weakened the adapter notably."""
        drift = Drift(*map(sum, zip(*self._drifts.values(), strict=True)))
        if drift.kept < _LEAST_KEPT:
            log.warning(
                f"The update is so small that rounding keeps only {drift.kept:.0%} of it, so the merged model is "
                "closer to the base than the adapter is. Merge with --dtype fp32 and run it so, or keep the adapter."
            )
        return drift

    @torch.no_grad()
    def merged(self, parameter: str, base: Tensor, dtype: torch.dtype) -> Tensor:
        """A new tensor for a changed parameter, computed in float32 and rounded once."""
        base = resized(parameter, base, self._targets)
        if parameter in self._copies:
            base, old = self._tensors[self._copies[parameter]].to(base.device, copy=True), base
            if self._layout.full:  # a short run's changes can be rounded away
                self._drifts[parameter] = Drift()
                return self.rounded(parameter, torch.atleast_2d(old), torch.atleast_2d(base).float(), dtype).view_as(
                    base
                )
        if parameter in self._rows:
            ids = torch.tensor(self._layout.token_rows[parameter.removesuffix(".weight")], device=base.device)
            base = base.to(dtype, copy=True)
            base.index_copy_(0, ids, self._tensors[self._rows[parameter]].to(base.device, dtype))
        if parameter not in self._modules:
            return checked_cast(parameter, base, dtype)
        module = self._modules[parameter]
        target, scaling = self._targets[module], self._layout.modules[module].scaling
        a, b, *magnitude = self._factors(module, base.device)
        result = torch.empty(base.shape, dtype=dtype, device=base.device)
        self._drifts[parameter] = Drift()
        if target.is_parameter:
            olds, news = (each.reshape(-1, *base.shape[-2:]) for each in (base, result))  # [count, rows, columns]
            for old, new, left, right in zip(olds, news, *stacked_factors(target, a, b), strict=True):
                new.copy_(self.rounded(parameter, old, torch.addmm(old.float(), left, right, alpha=scaling), dtype))
            return result
        old, new = (base.T, result.T) if target.transposed else (base, result)  # [outputs, inputs]
        for start in range(0, len(old), step := max(1, _CHUNK // old.shape[1])):
            rows = slice(start, start + step)
            exact = torch.addmm(old[rows].float(), b[rows], a, alpha=scaling)
            if magnitude:
                exact *= (magnitude[0][rows] / exact.norm(dim=1))[:, None]
            new[rows] = self.rounded(parameter, old[rows], exact, dtype)
        return result

    def only_adds_to(self, parameter: str) -> bool:
        """Whether `merged` is the base plus an update that does not depend on the base."""
        return not (self._layout.dora or parameter in self._copies or parameter in self._rows)

    @property
    def is_full(self) -> bool:
        return bool(self._layout.full)

    def rounded(self, name: str, old: Tensor, exact: Tensor, dtype: torch.dtype) -> Tensor:
        """Merged values [..., columns] in their final dtype. What that loses counts towards the drift."""
        new = checked_cast(name, exact, dtype)
        probe = torch.randn(old.shape[-1], 4, generator=torch.Generator().manual_seed(0)).to(old.device)
        rounding, update = (new - exact) @ probe, (exact - old) @ probe
        sums = (float(each.sum()) for each in (rounding.square(), update.square(), rounding * update))
        self._drifts[name] = Drift(*map(operator.add, self._drifts.get(name, Drift()), sums))
        return new

    def update(self, parameter: str) -> Tensor:
        """What merging adds to a parameter, in float32, if it `only_adds_to` it. If `is_full`, its new value."""
        if self.is_full:
            return self._tensors[parameter].float()
        module = self._modules[parameter]
        left, right = stacked_factors(self._targets[module], *self._factors(module, torch.device("cpu")))
        return (left @ right).mul_(self._layout.modules[module].scaling).view(self._targets.parameter_shapes[parameter])

    def _factors(self, module: str, device: torch.device) -> list[Tensor]:
        return [self._tensors[key].detach().to(device).float() for key in self._layout.keys_of(module, self._targets)]


@torch.no_grad()
def merge_in_place(adapters: Adapters, name: str) -> None:
    """Fold the only adapter into the base's weights, and remove it."""
    targets, info = adapters.targets, adapters.infos[name]
    if targets.split:
        raise LoraKitError("This model is split over processes. Merge with `lora-kit merge`, in one process.")
    if others := [other for other in adapters.layouts if other not in (name, *adapters.stacked())]:
        raise LoraKitError(f"Merging would change the base under {name_some(others)}. Remove the other adapters first.")
    merger = Merger(adapters.layouts[name], adapters.tensors(name), targets)
    unties = merger.unties

    def base(parameter: str) -> Tensor:
        target = targets.modules.get(parameter.removesuffix(".weight"))
        if not target or target.kind != "expert":
            return adapters.base_tensor(parameter)
        return adapters.base_layer(target.path).weight[... if target.expert is None else target.expert]

    for parameter in merger.changed:  # a trial, so that an overflow is refused while the model is still whole
        merger.merged(parameter, base(parameter), base(parameter).dtype)
    merger.report_drift()
    adapters.infos[None] = AdapterInfo(adapters.decoding(name), info.training, info.folder)
    adapters.histories[None], adapters.has_merged = History(adapters.trained_prompts(name)), True
    for each in (name, *adapters.stacked()):
        adapters.remove(each)
    for parameter in sorted(merger.changed):
        merged = merger.merged(parameter, old := base(parameter), old.dtype)
        if not isinstance(old, nn.Parameter):  # a view of a stack of experts
            old.copy_(merged)
            continue
        new = nn.Parameter(merged, requires_grad=False)
        for alias in (parameter,) if unties else targets.tied_to(parameter):
            setattr(*adapters.owner(alias), new)
    if unties:
        targets.ties = [names for names in targets.ties if not merger.changed & set(names)]
