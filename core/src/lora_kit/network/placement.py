"""Loads a base split over processes, a block at a time, so that none ever holds all of it."""

from collections.abc import Callable, Container
from typing import Any

import torch
from torch import Tensor, nn

from lora_kit.common import LoraKitError
from lora_kit.layers.experts import GroupedLinear
from lora_kit.layers.linear import frozen_projection
from lora_kit.layers.projection import has_hooks
from lora_kit.layers.split import Split, look_up_in_turn
from lora_kit.layers.weights import check_tensors, fill
from lora_kit.network.network import Network
from lora_kit.network.tokens import Tokens
from lora_kit.network.tp import TensorParallel
from lora_kit.processes import gather
from lora_kit.sources import Source


def plan_split(network: Network, name: str) -> Callable[[Source, Tokens, torch.device], None]:
    """For a network on the meta device: a function that reads its weights. Raises if it cannot be split."""
    if (fillable := network.loaded.fillable) is None:
        raise LoraKitError(
            f"The plugin of {network.backbone.name} loads only whole models, so it has no "
            f"--parallel {network.dims.mode}. Use --parallel ddp."
        )
    way = Sharded(network) if network.dims.mode == "fsdp" else TensorParallel(network, name)
    network.targets.split = way.parameters

    def load(weights: Source, tokens: Tokens, device: torch.device) -> None:
        check_tensors(network.module, weights, fillable.unused)
        gather(None)  # every machine has downloaded, so no collective with a timeout waits for that
        way.load(weights, device)
        gather(None)
        with torch.no_grad():
            network.run([], tokens)  # FSDP takes the first module that runs for its root
        if fillable.check:
            fillable.check()

    return load


def can_split_head(network: Network, changed: Container[str]) -> bool:
    """A plain matrix can be split, if nothing is tied to it and it is not among the modules that adapters change."""
    name = network.targets.head
    head: Any = network.module.get_submodule(name)
    is_plain = frozen_projection(head) and head.bias is None and not (has_hooks(head) or network.loaded.adjust_logits)
    is_alone = len(network.targets.tied_to(f"{name}.weight")) == 1 and name not in changed
    return network.dims.mode == "fsdp" and network.is_packed and bool(is_plain) and is_alone


class Sharded:
    """FSDP2. Each block and each stack of experts is gathered only while it runs, and the embedding never.

    The head loads whole, and training splits it. Tied weights stay whole, since FSDP2 cannot share them between
    units. Adapters come later, and FSDP2 never sees them.
    """

    def __init__(self, network: Network) -> None:
        self._network, targets = network, network.targets
        tied = {name for names in targets.ties for name in names}
        members = {block: set(targets.parameters_in(block)) - tied for block in targets.blocks}
        self._blocks = [block for block, names in members.items() if names]
        self._gathered = set().union(*members.values())
        self._table = {f"{targets.embedding}.weight"} - tied if targets.embedding in targets.modules else set()
        self.parameters = self._gathered | self._table

    def load(self, weights: Source, device: torch.device) -> None:
        from torch.distributed.fsdp import fully_shard

        network, module = self._network, self._network.module
        mesh = network.dims.mesh(device)["data"]

        def shard(unit: nn.Module) -> nn.Module:
            others = {p for name, p in module.named_parameters() if name not in self._gathered}
            fully_shard(unit, mesh=mesh, reshard_after_forward=True, ignored_params=others)
            return unit

        if self._table:
            fill(module, weights, lambda _: torch.device("cpu"), within=network.targets.embedding)
            embedding: Any = module.get_submodule(network.targets.embedding)
            split = Split(mesh, "vocabulary", (len(embedding.weight),))
            embedding.weight = nn.Parameter(split.own(embedding.weight, 0).to(device), requires_grad=False)
            embedding.to(device)
            look_up_in_turn(embedding, split)
        for name in self._blocks:
            fill(module, weights, lambda _: device, within=name)
            block = module.get_submodule(name)
            for stack in (child for child in block.modules() if isinstance(child, GroupedLinear)):
                shard(stack)  # nearly all of its block, and gathering takes several times a unit's size
            shard(block)
        fill(module, weights, lambda _: device)
        network.wrap_passes(lambda run: shard(_Root(module, run)))


class _Root(nn.Module):
    """FSDP2 overlaps gathering with computing only within one root's forward pass, which `hidden_hook` may bypass."""

    def __init__(self, module: nn.Module, run: Callable[..., Tensor]) -> None:
        super().__init__()
        self.module, self._run = module, run

    def forward(self, **inputs: Any) -> Tensor:
        return self._run(**inputs)
