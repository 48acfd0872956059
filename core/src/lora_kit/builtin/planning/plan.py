"""`plan`: a run's memory and hours on GPUs that are not at hand."""

import os
import tempfile
from dataclasses import dataclass
from typing import Any, Unpack

import torch

from lora_kit.builtin.planning.fitting import MemoryFit
from lora_kit.builtin.planning.gpus import GPU, GPUSettings, find_gpu
from lora_kit.builtin.planning.memory import CUDA_CONTEXT, Workload
from lora_kit.builtin.planning.search import Search
from lora_kit.commands import (
    Data,
    DataSettings,
    LoraKitError,
    ModelSettings,
    NoiseSettings,
    Plan,
    TrainSettings,
    configurable,
    takes,
)
from lora_kit.keywords import EstimateOptions
from lora_kit.training import train

_SHARES_OF_PEAK = 0.45, 0.15  # from well-fed dense passes to NF4, experts or short passes
_PLACING = ("device", "device_map", "parallel", "tp_size", "quantize", "attention")
_OF_A_START = ("resume", "overwrite", "report_to")


@dataclass(frozen=True, kw_only=True)
class RunEstimate:
    """What `plan` calculates. None of it is measured."""

    gpu: str
    gpus: int
    gpu_memory: float
    """Bytes on each."""
    memory: dict[str, float]
    """Bytes on each at the peak, by what they hold."""
    settings: dict[str, Any]
    """The options with which it fits."""
    needed: list[str]
    """Those of them that were not given, and that `train` would not choose by itself."""
    fewest_gpus: int | None
    """If 4-bit weights are `needed`: how many would do without."""
    examples: int
    steps: int
    tokens: int
    hours: tuple[float, float]
    assumption: str
    """Behind the hours."""


@configurable
@takes(GPUSettings, ModelSettings, Plan, DataSettings, NoiseSettings, TrainSettings)
def plan(
    model: str | os.PathLike[str],
    data: Data,
    *,
    eval_data: Data | None = None,
    output: str | os.PathLike[str] | None = None,
    **options: Unpack[EstimateOptions],
) -> RunEstimate:
    """Estimate what `train` would take on `gpus` of the kind `gpu`. It raises if no setting fits.

    It reads the data, the config and the tokenizer, and no weights. Nothing is written to `output`.
    """
    hardware = GPUSettings.take_from(rest := dict[str, Any](options))
    gpu, count = find_gpu(hardware.gpu), hardware.gpus
    loading, given = ModelSettings.take_from(rest), TrainSettings.take_from(rest).given()
    dtype = loading.dtype if loading.dtype != "auto" else "bfloat16" if gpu.has_bfloat16 else "float16"
    if dtype == "bfloat16" and not gpu.has_bfloat16:
        raise LoraKitError(f"A {gpu.name} has no bfloat16. Train in float16, with --dtype fp16.")
    here: dict[str, Any] = {
        name: each for name, each in (loading.given() | given).items() if name not in (*_PLACING, *_OF_A_START)
    }
    here |= {"device": "cpu", "dtype": dtype, "dry_run": True, "skip_memory_check": True}
    with tempfile.TemporaryDirectory() as folder:
        # These two are chosen below, for the other machine.
        open_choices: dict[str, Any] = {"token_budget": 1, "checkpointing": False}
        run = train(model, data, folder, eval_data=eval_data, **rest | here | open_choices)
    (fit,) = (each for each in run.monitors if isinstance(each, MemoryFit))
    workload = fit.workload.replace(device=torch.device("cuda"), program=CUDA_CONTEXT)
    search = Search(workload, loading, given, gpu)
    way, chosen = search.fitting(count)
    choices = {"token_budget": chosen.token_budget, "checkpointing": chosen.checkpointing}
    hours, assumption = _hours(fit, chosen, gpu)
    return RunEstimate(
        gpu=gpu.name,
        gpus=count,
        gpu_memory=gpu.memory,
        memory=chosen.parts(),
        settings={"dtype": dtype, **way, **choices},
        needed=[name for name in way if name not in loading.given() and way[name] != "ddp"],
        fewest_gpus=search.fewest(count + 1) if chosen.quantized and not loading.quantize else None,
        examples=run.examples,
        steps=run.steps,
        tokens=fit.tokens,
        hours=hours,
        assumption=assumption,
    )


def _hours(fit: MemoryFit, workload: Workload, gpu: GPU) -> tuple[tuple[float, float], str]:
    """A weight takes two operations a token forward, two for its input's gradient, and two more for its own."""
    sizes = workload.sizes
    forward = 2 * sizes.active + 4 * len(sizes.blocks) * sizes.width * fit.mean_length  # the last term is attention
    head = sizes.width * sizes.vocabulary  # at about half of the tokens
    passes = 2 + sizes.is_full
    work = fit.tokens * (fit.copies * forward * (passes + workload.checkpointing) + head * passes)
    teraflops = gpu.teraflops / (8 if workload.dtype == torch.float32 else 1)  # no tensor cores
    at_work = min(workload.processes, fit.settings.batch_size * workload.tp_size)  # an example is not divided
    first, last = (work / (teraflops * 1e12 * share * at_work) / 3600 for share in _SHARES_OF_PEAK)
    most, least = _SHARES_OF_PEAK
    return (first, last), (
        f"An estimate, from {work:.1e} operations at {least:.0%} to {most:.0%} of {teraflops:,.0f} TFLOPS on each GPU "
        "that is at work. It leaves out loading, evaluating and saving."
    )
