"""Modules that run in two roles, and that PEFT knows under a name for each. See `LoraTargets.twins`."""

from collections.abc import Mapping
from typing import TypeVar

import torch
from torch import Tensor

from lora_kit.adapters.sites import SiteMap
from lora_kit.common import LoraKitError

Value = TypeVar("Value")


def with_twins(named: Mapping[str, Value], sites: SiteMap) -> dict[str, Value]:
    """Each value under its own name, and under any second one."""
    return {**named, **{_renamed(name, sites.twins): value for name, value in named.items()}}


def without_twins(tensors: Mapping[str, Tensor], sites: SiteMap, where: str) -> dict[str, Tensor]:
    """An adapter's tensors under this model's names alone. Raises unless both roles have the same."""
    own_names = {twin: own for own, twin in sites.twins.items()}
    tables = tuple(name.removesuffix("weight") for name in sites.token_tables)
    found = {_renamed(key, own_names): tensor for key, tensor in tensors.items()}
    for key in found:
        twin = _renamed(key, sites.twins)
        given = [name for name in dict.fromkeys([key, twin]) if name in tensors]
        if len(given) == 2 and not torch.equal(tensors[key], tensors[twin]):
            problem = f"{key} differs from {twin}"
        elif len(given) == 1 and twin != key and (".lora_" in key or not key.startswith(tables)):
            problem = f"{given[0]} has no counterpart in the model's other role"  # of tied tables, PEFT saves one
        else:
            continue
        raise LoraKitError(
            f"In {where}, {problem}. Here one adapter serves both roles, as one set of weights does. "
            "Run this one in PEFT, or train a new one."
        )
    return found


def _renamed(name: str, modules: Mapping[str, str]) -> str:
    return next(
        (new + name.removeprefix(old) for old, new in modules.items() if f"{name}.".startswith(f"{old}.")), name
    )
