"""What an adapter consists of, apart from its values."""

import math
from collections.abc import Mapping
from typing import Literal

import pydantic

from lora_kit.adapters.sites import SiteMap
from lora_kit.common import LoraKitError, name_some

DtypeName = Literal["float32", "bfloat16", "float16"]


class Frozen(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True, allow_inf_nan=False)


class AdaptedModule(Frozen):
    """W + scaling * B A, for a weight W of `shape` (outputs, inputs)."""

    shape: tuple[int, int]
    rank: int = pydantic.Field(gt=0)
    alpha: float
    scaling: float
    dropout: float = pydantic.Field(0.0, ge=0, lt=1)
    dtype: DtypeName = "float32"


def scaling(rank: int, alpha: float, rslora: bool) -> float:
    return alpha / (math.sqrt(rank) if rslora else rank)


class Layout(Frozen):
    """Tensors go by their keys in a PEFT file, less the prefix."""

    modules: dict[str, AdaptedModule]
    whole_modules: dict[str, DtypeName] = {}
    shared: tuple[tuple[str, ...], ...] = ()
    rslora: bool = False
    dora: bool = False

    def keys_of(self, module: str, sites: SiteMap) -> tuple[str, ...]:
        """The keys of a module's A, B and, with DoRA, magnitude."""
        if sites.sites[module].kind == "embedding":
            return f"{module}.lora_embedding_A", f"{module}.lora_embedding_B"
        factors = f"{module}.lora_A.weight", f"{module}.lora_B.weight"
        return (*factors, f"{module}.lora_magnitude_vector") if self.dora else factors

    def whole_parameters(self, sites: SiteMap) -> dict[str, DtypeName]:
        return {name: dtype for module, dtype in self.whole_modules.items() for name in sites.parameters_in(module)}

    def tensors(self, sites: SiteMap) -> dict[str, tuple[tuple[int, ...], DtypeName]]:
        """Every tensor's shape and dtype, by key."""
        found = {name: (sites.parameter_shapes[name], dtype) for name, dtype in self.whole_parameters(sites).items()}
        for name, module in self.modules.items():
            outputs, inputs = module.shape
            shapes = (module.rank, inputs), (outputs, module.rank), (outputs,)
            found |= {key: (shape, module.dtype) for key, shape in zip(self.keys_of(name, sites), shapes, strict=False)}
        return found

    def is_like(self, other: "Layout") -> bool:
        """Equal, but for the order of what is shared."""
        ours, theirs = (each.model_dump() | {"shared": set(map(frozenset, each.shared))} for each in (self, other))
        return ours == theirs

    def parameter_count(self, sites: SiteMap) -> int:
        repeats = {key for group in self.shared for key in group[1:]}
        return sum(math.prod(shape) for key, (shape, _) in self.tensors(sites).items() if key not in repeats)

    def check(self, sites: SiteMap) -> None:
        """Refuse what cannot be built on this model."""
        if self.dora and (unfit := [name for name in self.modules if sites.sites[name].kind != "linear"]):
            raise LoraKitError(
                f"DoRA is for plain linear layers, not {name_some(unfit, 2)}. Leave out one or the other."
            )
        for whole in self.whole_modules:
            self._check_whole(whole, sites)
        self._check_sharing(sites)
        if sites.split:
            self._check_split(sites)

    def _check_split(self, sites: SiteMap) -> None:
        def is_split(name: str) -> bool:
            return f"{sites.sites[name].path}.weight" in sites.split

        if self.dora and any(map(is_split, self.modules)):
            raise LoraKitError("DoRA needs whole weights in each process. Leave it out, or use --parallel ddp.")
        tables = [n for n in self.modules if sites.sites[n].kind == "embedding" and not sites.sites[n].roles]
        whole = [
            name
            for name in self.whole_parameters(sites)
            if name in sites.split or any(name.startswith(f"{block}.") for block in sites.blocks)
        ]
        if unfit := [*whole, *filter(is_split, tables)]:
            raise LoraKitError(
                f"{name_some(unfit, 2)} cannot be trained whole or as a table, since it or its block is split over "
                "processes. Leave it out, or use --parallel ddp."
            )

    def _check_whole(self, whole: str, sites: SiteMap) -> None:
        inside = [site for site in sites.sites.values() if f"{site.path}.".startswith(f"{whole}.")]
        if both := [site.name for site in inside if site.name in self.modules]:
            raise LoraKitError(f"{name_some(both, 2)} would get LoRA and also be trained whole. Choose one.")
        has_state = any(f"{name}.".startswith(f"{whole}.") for name in sites.stateful)
        if has_state or any(site.kind == "expert" for site in inside):
            raise LoraKitError(
                f"{whole} cannot be trained whole: it is quantised, or holds routed experts or buffers. "
                "Give it LoRA, or name the modules inside it that can be."
            )
        if not sites.parameters_in(whole):
            raise LoraKitError(f"{whole} has no parameters to train. Take it out of modules_to_save.")

    def _check_sharing(self, sites: SiteMap) -> None:
        tensors: Mapping[str, object] = self.tensors(sites) if self.shared else {}
        keys = [key for group in self.shared for key in group]
        if strays := [key for key in keys if key not in tensors or keys.count(key) > 1]:
            raise LoraKitError(f"The adapter's sharing names {name_some(strays)} wrongly. Restore its lora_kit.json.")
        for first, *others in self.shared:
            if odd := [key for key in others if tensors[key] != tensors[first]]:
                raise LoraKitError(
                    f"{first} {tensors[first]} and {odd[0]} {tensors[odd[0]]} cannot be one parameter. "
                    "Share only tensors of one shape and dtype."
                )
