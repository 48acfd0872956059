"""Splits a model's matrices as its plugin's `parallel_plan` says."""

import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from lora_kit.adapters import Site
from lora_kit.common import LoraKitError
from lora_kit.layers.linear import SplitLinear
from lora_kit.layers.split import Split
from lora_kit.layers.weights import fill
from lora_kit.model.model import Model
from lora_kit.model.split_embedding import look_up_together

_CPU = torch.device("cpu")


class TensorParallel:
    def __init__(self, model: Model) -> None:
        self._model, plan, sites = model, model._installed.ask("parallel_plan", module=model.module), model._sites
        if plan is None:
            raise LoraKitError(
                f"The {model.backbone.name} backbone has no plan to split {model.source.name} by tensor. "
                "Use --parallel fsdp."
            )
        self._plan = plan
        for what, count in plan.counts.items():
            self._check_divides(count, what)
        self._splits: dict[str, tuple[Site, Any, tuple[int, ...]]] = {}  # by path: with its kind and fused sizes
        vocabulary = {*sites.tied_to(f"{sites.head}.weight"), *sites.tied_to(f"{sites.embedding}.weight")}
        for site in (site for site in sites.sites.values() if not site.expert):  # the first stands for its stack
            outputs, inputs = site.shape
            if f"{site.name}.weight" in vocabulary:
                self._splits[site.path] = site, "vocabulary", (inputs if site.kind == "embedding" else outputs,)
            elif _match(site.name, plan.rows):
                self._splits[site.path] = site, "rows", (self._check_divides(inputs, f"inputs of {site.name}"),)
            elif _match(site.name, plan.columns):
                shares = plan.fused.get(_match(site.name, plan.fused) or "", (1,))
                sizes = (outputs * share // sum(shares) for share in shares)
                checked = tuple(self._check_divides(size, f"outputs of {site.name}") for size in sizes)
                self._splits[site.path] = site, "columns", checked
        self.parameters = {f"{path}.weight" for path in self._splits}

    def load(self, device: torch.device) -> None:
        model, module = self._model, self._model.module
        mesh = model._dims.mesh(device)["tensor"]
        parts: dict[tuple[str, ...], nn.Parameter] = {}  # so that tied weights stay tied
        for path, (site, kind, sizes) in self._splits.items():
            fill(module, model._weights, lambda _: _CPU, within=path)
            layer: Any = module.get_submodule(path)
            split, names = Split(mesh, kind, sizes), model._sites.tied_to(f"{path}.weight")
            if names not in parts:
                parts[names] = _frozen(_part_of(layer.weight, site, split), device)
            if site.kind == "linear":
                module.set_submodule(path, SplitLinear(site.shape, parts[names], _bias(layer, split, device), split))
                continue
            layer.weight = parts[names]
            if site.kind == "expert":
                layer.split = split
            elif kind == "vocabulary":
                look_up_together(layer, split)
        fill(module, model._weights, lambda _: device)
        module.to(device)
        if self._plan.adjust:
            self._plan.adjust(model._dims.tp_size)

    def _check_divides(self, count: int, what: str) -> int:
        if count % (degree := self._model._dims.tp_size):
            raise LoraKitError(
                f"A tensor-parallel size of {degree} does not divide the {count} {what} in {self._model.source.name}. "
                "Give a --tp-size that does, or use --parallel fsdp."
            )
        return count


def _match(name: str, endings: Iterable[str]) -> str | None:
    return next((ending for ending in endings if re.fullmatch(rf"(.*\.)?({ending})", name)), None)


def _frozen(tensor: Tensor, device: torch.device) -> nn.Parameter:
    return nn.Parameter(tensor.to(device).contiguous(), requires_grad=False)


def _part_of(weight: Tensor, site: Site, split: Split) -> Tensor:
    if site.kind == "embedding":  # [entries, width]
        return split.own(weight, 0 if split.kind == "vocabulary" else 1)
    return split.weight(weight.T if site.transposed else weight)


def _bias(layer: Any, split: Split, device: torch.device) -> nn.Parameter | None:
    if layer.bias is None or (split.kind == "rows" and split.mesh.get_local_rank()):  # a sum needs it once
        return None
    return _frozen(layer.bias if split.kind == "rows" else split.own(layer.bias, 0), device)
