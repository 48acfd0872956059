"""Fits a run into the free memory: chooses its token budget and checkpointing, or stops it if it cannot fit."""

import collections
import dataclasses
from typing import Any

import torch

from lora_kit.common import LoraKitError, log, size_text
from lora_kit.common.devices import free_memory
from lora_kit.layers import Experts, PackedModel
from lora_kit.layers.loading import placement
from lora_kit.model import Model
from lora_kit.processes import gather, on_main_process
from lora_kit.settings import TrainSettings
from lora_kit.training.memory import Workload
from lora_kit.training.spec import RunSpec

_BUDGETS = (16384, 8192, 4096, 2048, 1024, 512)
_USABLE = 0.9  # of the free memory, since the estimate can be a tenth short


def fit_to_memory(spec: RunSpec, workload: Workload) -> tuple[RunSpec, Workload]:
    """Settle what the user left open. Small passes come before checkpointing, which takes half as long again."""
    given, free = spec.settings.given(), _free(spec)
    if given.keys() >= {"token_budget", "checkpointing"}:
        return spec, workload
    recorded = on_main_process(spec.folder.recorded_settings) if spec.settings.resume else {}
    largest = recorded.get("token_budget", largest_budget(spec.model, workload.device))
    budgets = [given["token_budget"]] if "token_budget" in given else [largest, *(n for n in _BUDGETS if n < largest)]
    modes = [given["checkpointing"]] if "checkpointing" in given else [recorded.get("checkpointing", False), True]
    choices = [dataclasses.replace(workload, token_budget=n, checkpointing=mode) for mode in modes for n in budgets]
    needs = [_needs(spec, each) for each in choices]
    room = max(_USABLE * free, min(needs))  # a budget below the longest example is slower, and saves nothing
    fitting = next(at for at, size in enumerate(needs) if size <= room)
    chosen = choices[max(gather(fitting))]
    log.info(
        f"Taking --token-budget {chosen.token_budget} and --{'' if chosen.checkpointing else 'no-'}checkpointing, for "
        f"about {size_text(_needs(spec, chosen))} of the {size_text(free)} that is free."
    )
    settings = spec.settings.replace(token_budget=chosen.token_budget, checkpointing=chosen.checkpointing)
    return dataclasses.replace(spec, settings=settings), chosen


def largest_budget(model: Model, device: torch.device) -> int:
    """A CPU gains nothing from larger passes than the default, unless their tokens are spread over experts."""
    has_experts = any(isinstance(module, Experts) for module in model.module.modules())
    return _BUDGETS[0] if device.type != "cpu" or has_experts else TrainSettings().token_budget


def check_fit(spec: RunSpec, workload: Workload) -> None:
    if (needs := _needs(spec, workload)) <= (free := _free(spec)):
        return
    remedies: dict[str, dict[str, Any]] = {
        "--checkpointing": {"checkpointing": True},
        f"--token-budget {workload.longest}": {"token_budget": workload.longest},
        "--dtype bf16": {"dtype": torch.bfloat16},
        "--quantize nf4": {"quantized": True},
        "--max-length 512 --token-budget 512": {"longest": min(workload.longest, 512), "token_budget": 512},
    }
    if workload.network.targets.split:
        del remedies["--quantize nf4"]
    advice = "No option makes it fit: use a smaller model, or split it over more devices with --parallel fsdp."
    taken: list[str] = []
    remedied = workload
    for name, change in remedies.items():
        if _needs(spec, candidate := dataclasses.replace(remedied, **change)) < _needs(spec, remedied):
            taken, remedied = [*taken, name], candidate
        if _needs(spec, remedied) <= free:
            advice = f"With {' '.join(taken)} it would need about {size_text(_needs(spec, remedied))}."
            break
    device, share = _tightest(spec)
    own = f", {size_text(needs * share)} of it on {device}" if share < 1 else ""
    raise LoraKitError(
        f"This run needs about {size_text(needs)} of memory{own}, and {size_text(free * share)} is free on "
        f"{device}. {advice} --skip-memory-check starts it anyway."
    )


def _needs(spec: RunSpec, workload: Workload) -> float:
    """Bytes beyond those that are taken already."""
    taken = ("program",) if spec.model_spec else ("program", "weights")
    return sum(size for part, size in workload.parts().items() if part not in taken)


def _shares(spec: RunSpec) -> dict[torch.device, float]:
    """Each device's share of the weights, which is taken for its share of all that the run needs."""
    module, to_load = spec.model.module, spec.model_spec
    sizes: dict[torch.device, float] = collections.defaultdict(float)
    tensors = *module.named_parameters(), *module.named_buffers()
    if not to_load:
        for _, tensor in tensors:
            sizes[tensor.device] += tensor.nbytes
    elif to_load.device_map and isinstance(module, PackedModel):
        device_of = placement(module, to_load.device_map, to_load.devices[0])
        for name, tensor in tensors:
            sizes[device_of(name)] += tensor.nbytes
    else:
        sizes |= {device: max(free_memory(device), 1) for device in to_load.devices}  # as transformers spreads them
    return {device: size / sum(sizes.values()) for device, size in sizes.items() if size}


def _tightest(spec: RunSpec) -> tuple[torch.device, float]:
    """The device that fills first, and its share."""
    return min(_shares(spec).items(), key=lambda pair: free_memory(pair[0]) / pair[1])


def _free(spec: RunSpec) -> float:
    """Bytes that the run can take on all its devices before one of them is full."""
    device, share = _tightest(spec)
    return free_memory(device) / share
