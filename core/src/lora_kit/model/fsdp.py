"""Shards the frozen base with FSDP2."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lora_kit.layers.experts import GroupedLinear
from lora_kit.layers.split import Split
from lora_kit.layers.weights import fill
from lora_kit.model.model import Model
from lora_kit.model.split_embedding import look_up_in_turn


class Sharded:
    """Each block and each stack of experts is gathered only while it runs, and the embedding never.

    The head loads whole, and training splits it. Tied weights stay whole, since FSDP2 cannot share them between
    units. Adapters come later, and FSDP2 never sees them.
    """

    def __init__(self, model: Model) -> None:
        self._model, sites = model, model._sites
        tied = {name for names in sites.ties for name in names}
        members = {block: set(sites.parameters_in(block)) - tied for block in sites.blocks}
        self._blocks = [block for block, names in members.items() if names]
        self._gathered = set().union(*members.values())
        self._table = {f"{sites.embedding}.weight"} - tied if sites.embedding in sites.sites else set()
        self.parameters = self._gathered | self._table

    def load(self, device: torch.device) -> None:
        from torch.distributed.fsdp import fully_shard

        model, module = self._model, self._model.module
        mesh = model._dims.mesh(device)["data"]

        def shard(unit: nn.Module) -> None:
            others = {p for name, p in module.named_parameters() if name not in self._gathered}
            fully_shard(unit, mesh=mesh, reshard_after_forward=True, ignored_params=others)

        if self._table:
            fill(module, model._weights, lambda _: torch.device("cpu"), within=model._sites.embedding)
            embedding: Any = module.get_submodule(model._sites.embedding)
            split = Split(mesh, "vocabulary", (len(embedding.weight),))
            embedding.weight = nn.Parameter(split.own(embedding.weight, 0).to(device), requires_grad=False)
            embedding.to(device)
            look_up_in_turn(embedding, split)
        for name in self._blocks:
            fill(module, model._weights, lambda _: device, within=name)
            block = module.get_submodule(name)
            for stack in (child for child in block.modules() if isinstance(child, GroupedLinear)):
                shard(stack)  # nearly all of its block, and gathering takes several times a unit's size
            shard(block)
        fill(module, model._weights, lambda _: device)
        model._run_to_head = root = _Root(module, model._run_to_head)
        shard(root)


class _Root(nn.Module):
    """FSDP2 overlaps gathering with computing only within one root's forward pass, which `hidden_hook` may bypass."""

    def __init__(self, module: nn.Module, run: Callable[..., Tensor]) -> None:
        super().__init__()
        self.module, self._run = module, run

    def forward(self, **inputs: Any) -> Tensor:
        return self._run(**inputs)
