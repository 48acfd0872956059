"""Shards the frozen base with FSDP2."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lora_kit.layers.experts import GroupedLinear
from lora_kit.layers.filling import fill
from lora_kit.network import Network


class Sharded:
    """Each block, each stack of experts and the embedding is gathered only while it runs.

    The head stays whole: it is needed when activations peak, so sharding it would raise the peak. So do tied weights,
    which FSDP2 cannot share between units. Adapters come later, and FSDP2 never sees them.
    """

    def __init__(self, model: Network) -> None:
        self._model, sites = model, model.sites
        tied = {name for names in sites.ties for name in names}
        members = {unit: set(sites.parameters_in(unit)) - tied for unit in (sites.embedding, *sites.blocks)}
        self._units = [unit for unit, names in members.items() if names]
        self.parameters = set().union(*members.values())

    def load(self, device: torch.device) -> None:
        from torch.distributed.fsdp import fully_shard

        model, module = self._model, self._model.module
        mesh = model.team.mesh(device)["data"]

        def shard(unit: nn.Module) -> None:
            whole = {p for name, p in module.named_parameters() if name not in self.parameters}
            fully_shard(unit, mesh=mesh, reshard_after_forward=True, ignored_params=whole)

        for name in self._units:
            fill(module, model.source, lambda _: device, within=name)
            unit = module.get_submodule(name)
            for stack in (child for child in unit.modules() if isinstance(child, GroupedLinear)):
                shard(stack)  # nearly all of its block, and gathering takes several times a unit's size
            shard(unit)
        fill(module, model.source, lambda _: device)
        model.run_to_head = root = _Root(module, model.run_to_head)
        shard(root)


class _Root(nn.Module):
    """FSDP2 overlaps gathering with computing only within one root's forward pass, which `hidden_hook` may bypass."""

    def __init__(self, module: nn.Module, run: Callable[..., Tensor]) -> None:
        super().__init__()
        self.module, self._run = module, run

    def forward(self, **inputs: Any) -> Tensor:
        return self._run(**inputs)
