"""The arithmetic of merging, and merging into a live model."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lora_kit.adapters.layout import Layout
from lora_kit.adapters.live import Adapters
from lora_kit.adapters.sites import SiteMap
from lora_kit.common import LoraKitError, log
from lora_kit.common.devices import dtype_name

_NOTABLE_DRIFT = 0.1
_CHUNK = 1 << 22  # values held in float32 at a time


class Drift(NamedTuple):
    """Squared lengths, on a random probe input, of what rounding changed and of what the adapter changed."""

    rounding: float = 0.0
    update: float = 0.0


def checked_cast(name: str, values: Tensor, dtype: torch.dtype) -> Tensor:
    cast = values.detach().to(dtype)
    if not cast.isfinite().all():
        raise LoraKitError(f"Merged, {name} is not finite in {dtype_name(dtype)}. Merge with --dtype fp32.")
    return cast


class Merger:
    def __init__(self, layout: Layout, tensors: Mapping[str, Tensor], sites: SiteMap) -> None:
        self._layout, self._tensors, self._sites = layout, tensors, sites
        self._whole = layout.whole_parameters(sites)
        self.changed = {*self._whole, *(f"{module}.weight" for module in layout.modules)}
        self._drifts: dict[str, Drift] = {}

    @property
    def unties(self) -> bool:
        """Whether the adapter changes the names of one base parameter in different ways."""
        shared = [set(group) for group in self._layout.shared]
        touched = [set(names) for names in self._sites.ties if self.changed & set(names)]
        return any(not any(names <= group for group in shared) for names in touched)

    def report_drift(self) -> float:
        """The error from rounding what was merged, as a share of the adapter's effect. Warns if it is notable."""
        rounding, update = (sum(drift[part] for drift in self._drifts.values()) for part in (0, 1))
        drift = math.sqrt(rounding / update) if update else 0.0
        if drift > _NOTABLE_DRIFT:
            log.warning(
                f"Rounding the merged weights is {drift:.0%} of the adapter's effect. Merge in fp32 to avoid it."
            )
        return drift

    @torch.no_grad()
    def merged(self, parameter: str, base: Tensor, dtype: torch.dtype) -> Tensor:
        """A new tensor for a changed parameter, computed in float32 and rounded once."""
        if parameter in self._whole:
            return checked_cast(parameter, self._tensors[parameter].to(base.device, copy=True), dtype)
        module = parameter.removesuffix(".weight")
        a, b, *magnitude = (
            self._tensors[key].to(base.device).float() for key in self._layout.keys_of(module, self._sites)
        )
        result = torch.empty_like(base, dtype=dtype)
        old, new = (base.T, result.T) if self._sites.sites[module].transposed else (base, result)  # [outputs, inputs]
        probe = torch.randn(old.shape[1], 4, generator=torch.Generator().manual_seed(0)).to(base.device)
        rounding = update = 0.0
        for start in range(0, len(old), step := max(1, _CHUNK // old.shape[1])):
            rows = slice(start, start + step)
            exact = torch.addmm(old[rows].float(), b[rows], a, alpha=self._layout.modules[module].scaling)
            if magnitude:
                exact *= (magnitude[0][rows] / exact.norm(dim=1))[:, None]
            new[rows] = checked_cast(parameter, exact, dtype)
            rounding += float(((new[rows] - exact) @ probe).square().sum())
            update += float(((exact - old[rows]) @ probe).square().sum())
        self._drifts[module] = Drift(rounding, update)
        return result


@torch.no_grad()
def merge_in_place(adapters: Adapters, name: str) -> None:
    """Fold an adapter into the base's weights, and remove it."""
    sites = adapters.sites
    merger = Merger(adapters.layouts[name], adapters.tensors(name), sites)
    unties = merger.unties

    def base(parameter: str) -> Tensor:
        site = sites.sites.get(parameter.removesuffix(".weight"))
        is_expert = site and site.expert is not None
        return (
            adapters.base_layer(site.path).weight[site.expert]
            if site and is_expert
            else adapters.base_tensor(parameter)
        )

    for parameter in merger.changed:  # a trial, so that an overflow is refused while the model is still whole
        merger.merged(parameter, base(parameter), base(parameter).dtype)
    merger.report_drift()
    adapters.remove(name)
    for parameter in sorted(merger.changed):
        merged = merger.merged(parameter, old := base(parameter), old.dtype)
        if not isinstance(old, nn.Parameter):  # one expert of a stack
            old.copy_(merged)
            continue
        new = nn.Parameter(merged, requires_grad=False)
        for alias in (parameter,) if unties else sites.tied_to(parameter):
            setattr(*adapters.owner(alias), new)
    if unties:
        sites.ties = [names for names in sites.ties if not merger.changed & set(names)]
