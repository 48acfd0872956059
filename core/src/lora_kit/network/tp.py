"""Splits a model's matrices as its plugin's `parallel_plan` says."""

import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from lora_kit.common import LoraKitError
from lora_kit.layers.linear import SplitLinear
from lora_kit.layers.split import Split, look_up_together
from lora_kit.layers.weights import fill
from lora_kit.network.network import Network
from lora_kit.network.targets import Target
from lora_kit.sources import Source

_CPU = torch.device("cpu")


class TensorParallel:
    def __init__(self, network: Network, name: str) -> None:
        self._network, self._name, plan, targets = network, name, network.ask("parallel_plan"), network.targets
        if plan is None:
            raise LoraKitError(
                f"The {network.backbone.name} backbone has no plan to split {name} by tensor. Use --parallel fsdp."
            )
        self._plan = plan
        for what, count in plan.counts.items():
            self._check_divides(count, what)
        self._splits: dict[str, tuple[Target, Any, tuple[int, ...]]] = {}  # by path: with its kind and fused sizes
        vocabulary = {*targets.tied_to(f"{targets.head}.weight"), *targets.tied_to(f"{targets.embedding}.weight")}
        for target in (
            target for target in targets.modules.values() if not target.expert
        ):  # the first stands for its stack
            outputs, inputs = target.shape
            if f"{target.name}.weight" in vocabulary:
                self._splits[target.path] = target, "vocabulary", (inputs if target.kind == "embedding" else outputs,)
            elif _match(target.name, plan.rows):
                self._splits[target.path] = target, "rows", (self._check_divides(inputs, f"inputs of {target.name}"),)
            elif _match(target.name, plan.columns):
                shares = plan.fused.get(_match(target.name, plan.fused) or "", (1,))
                sizes = (outputs * share // sum(shares) for share in shares)
                checked = tuple(self._check_divides(size, f"outputs of {target.name}") for size in sizes)
                self._splits[target.path] = target, "columns", checked
        self.parameters = {f"{path}.weight" for path in self._splits}

    def load(self, weights: Source, device: torch.device) -> None:
        network, module = self._network, self._network.module
        mesh = network.dims.mesh(device)["tensor"]
        parts: dict[tuple[str, ...], nn.Parameter] = {}  # so that tied weights stay tied
        for path, (target, kind, sizes) in self._splits.items():
            fill(module, weights, lambda _: _CPU, within=path)
            layer: Any = module.get_submodule(path)
            split, names = Split(mesh, kind, sizes), network.targets.tied_to(f"{path}.weight")
            if names not in parts:
                parts[names] = _frozen(_part_of(layer.weight, target, split), device)
            if target.kind == "linear":
                module.set_submodule(path, SplitLinear(target.shape, parts[names], _bias(layer, split, device), split))
                continue
            layer.weight = parts[names]
            if target.kind == "expert":
                layer.split = split
            elif kind == "vocabulary":
                look_up_together(layer, split)
        fill(module, weights, lambda _: device)
        module.to(device)
        if self._plan.adjust:
            self._plan.adjust(network.dims.tp_size)

    def _check_divides(self, count: int, what: str) -> int:
        if count % (degree := self._network.dims.tp_size):
            raise LoraKitError(
                f"A tensor-parallel size of {degree} does not divide the {count} {what} in {self._name}. "
                "Give a --tp-size that does, or use --parallel fsdp."
            )
        return count


def _match(name: str, endings: Iterable[str]) -> str | None:
    return next((ending for ending in endings if re.fullmatch(rf"(.*\.)?({ending})", name)), None)


def _frozen(tensor: Tensor, device: torch.device) -> nn.Parameter:
    return nn.Parameter(tensor.to(device).contiguous(), requires_grad=False)


def _part_of(weight: Tensor, target: Target, split: Split) -> Tensor:
    if target.kind == "embedding":  # [entries, width]
        return split.own(weight, 0 if split.kind == "vocabulary" else 1)
    return split.weight(weight.T if target.transposed else weight)


def _bias(layer: Any, split: Split, device: torch.device) -> nn.Parameter | None:
    if layer.bias is None or (split.kind == "rows" and split.mesh.get_local_rank()):  # a sum needs it once
        return None
    return _frozen(layer.bias if split.kind == "rows" else split.own(layer.bias, 0), device)
