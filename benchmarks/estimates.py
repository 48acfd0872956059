"""The dry run's memory estimate for the real models on GPUs. Calculated: nothing is loaded or run."""

import os
from pathlib import Path
from unittest import mock

import torch

from benchmarks.checkpoints import write_config
from benchmarks.measure import GIB
from lora_kit.adapters.plan import resolve_plan
from lora_kit.model.loading import resolve
from lora_kit.parts import parts_of
from lora_kit.settings import ModelSettings, Plan
from lora_kit.training.memory import Workload

TOKENS = 2048
LAYOUTS = (("ddp", 1), ("fsdp", 2), ("fsdp", 8), ("tp", 2), ("tp", 4))


def _estimate(toy: Path, config: Path, mode: str, count: int) -> float:
    with mock.patch.dict(os.environ, RANK="0", WORLD_SIZE=str(count)):
        model = resolve(toy, ModelSettings(model_config=config, parallel=mode, device="cpu")).meta_model()
        layout, gpu = resolve_plan(Plan(), parts_of(model).network.targets), torch.device("cuda")
        workload = Workload(
            model, layout, gpu, torch.bfloat16, False, False, TOKENS, TOKENS, TOKENS * count, mode == "fsdp"
        )
        return sum(workload.parts().values()) / GIB


def table(scratch: Path) -> None:
    for name in ("dream-7b", "llada-8b", "llada2-mini"):
        toy, config = write_config(name, scratch)
        print(f"{name}, GiB a GPU:", *(f"{mode} x{n} {_estimate(toy, config, mode, n):.1f};" for mode, n in LAYOUTS))
