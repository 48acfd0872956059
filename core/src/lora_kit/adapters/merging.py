"""The arithmetic of merging, and merging into a live model."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lora_kit.adapters.layout import Layout
from lora_kit.adapters.live import Adapters
from lora_kit.adapters.sites import SiteMap

_CHUNK = 1 << 22  # values held in float32 at a time


class Drift(NamedTuple):
    """Squared lengths, on a random probe input, of what rounding changed and of what the adapter changed."""

    rounding: float = 0.0
    update: float = 0.0


class Merger:
    def __init__(self, layout: Layout, tensors: Mapping[str, Tensor], sites: SiteMap) -> None:
        self._layout, self._tensors, self._sites = layout, tensors, sites
        self._whole = layout.whole_parameters(sites)
        self.changed = {*self._whole, *(f"{module}.weight" for module in layout.modules)}
        self.drifts: dict[str, Drift] = {}

    @property
    def unties(self) -> bool:
        """Whether the adapter changes the names of one base parameter in different ways."""
        shared = [set(group) for group in self._layout.shared]
        touched = [set(names) for names in self._sites.ties if self.changed & set(names)]
        return any(not any(names <= group for group in shared) for names in touched)

    @torch.no_grad()
    def merged(self, parameter: str, base: Tensor, dtype: torch.dtype) -> Tensor:
        """A new tensor for a changed parameter, computed in float32 and rounded once."""
        if parameter in self._whole:
            return self._tensors[parameter].to(base.device, dtype, copy=True)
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
            new[rows] = exact
            rounding += float(((new[rows] - exact) @ probe).square().sum())
            update += float(((exact - old[rows]) @ probe).square().sum())
        self.drifts[module] = Drift(rounding, update)
        return result


@torch.no_grad()
def merge_in_place(adapters: Adapters, name: str) -> None:
    """Fold an adapter into the base's weights, and remove it."""
    sites = adapters.sites
    merger = Merger(adapters.layouts[name], adapters.tensors(name), sites)
    unties = merger.unties
    adapters.remove(name)
    for parameter in sorted(merger.changed):
        site = sites.sites.get(parameter.removesuffix(".weight"))
        if site and site.expert is not None:
            matrix = adapters.base_layer(site.path).weight[site.expert]
            matrix.copy_(merger.merged(parameter, matrix, matrix.dtype))
            continue
        base = adapters.base_tensor(parameter)
        merged = nn.Parameter(merger.merged(parameter, base, base.dtype), requires_grad=False)
        for alias in (parameter,) if unties else sites.tied_to(parameter):
            setattr(*adapters.owner(alias), merged)
    if unties:
        sites.ties = [names for names in sites.ties if not merger.changed & set(names)]
