"""Loads a model split over processes, a block at a time, so that none ever holds all of it."""

import torch

from lora_kit import processes
from lora_kit.backbone import Fillable
from lora_kit.errors import LoraKitError
from lora_kit.layers.filling import check_tensors
from lora_kit.network import Network
from lora_kit.parallel.sharded import Sharded
from lora_kit.parallel.tensor import TensorParallel


def splitter(model: Network, fillable: Fillable | None) -> Sharded | TensorParallel:
    """How this model, still on the meta device, would be split. Raises if it cannot be."""
    if fillable is None:
        raise LoraKitError(
            f"The plugin of {model.backbone.name} loads only whole models, so it has no --parallel {model.team.mode}. "
            "Use --parallel ddp."
        )
    return Sharded(model) if model.team.mode == "fsdp" else TensorParallel(model)


def load_split(model: Network, fillable: Fillable | None, device: torch.device) -> None:
    chosen = splitter(model, fillable)
    assert fillable
    check_tensors(model.module, model.source, fillable.unused)
    processes.gather(None)  # every machine has downloaded, so no collective with a timeout waits for that
    chosen.load(device)
    processes.gather(None)
    with torch.no_grad():
        model.states([])  # FSDP takes the first module that runs for its root
    if fillable.check:
        fillable.check()
