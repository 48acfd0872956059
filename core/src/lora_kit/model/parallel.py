"""Loads a model split over processes, a block at a time, so that none ever holds all of it."""

import torch

from lora_kit.common import LoraKitError
from lora_kit.layers.weights import check_tensors
from lora_kit.model.fsdp import Sharded
from lora_kit.model.model import Model
from lora_kit.model.tp import TensorParallel
from lora_kit.plugin import Fillable
from lora_kit.processes import collectives


class Splitter:
    """How a model, still on the meta device, is to be split. Raises if it cannot be."""

    def __init__(self, model: Model, fillable: Fillable | None) -> None:
        if fillable is None:
            raise LoraKitError(
                f"The plugin of {model.backbone.name} loads only whole models, so it has no "
                f"--parallel {model._dims.mode}. Use --parallel ddp."
            )
        self._model, self._fillable = model, fillable
        self._way = Sharded(model) if model._dims.mode == "fsdp" else TensorParallel(model)
        model._sites.split = self._way.parameters

    def load(self, device: torch.device) -> None:
        check_tensors(self._model.module, self._model._weights, self._fillable.unused)
        collectives.gather(None)  # every machine has downloaded, so no collective with a timeout waits for that
        self._way.load(device)
        collectives.gather(None)
        with torch.no_grad():
            self._model.states([])  # FSDP takes the first module that runs for its root
        if self._fillable.check:
            self._fillable.check()
