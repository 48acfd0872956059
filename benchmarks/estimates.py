"""`plan`'s memory estimate for the real models on GPUs. Calculated: nothing is loaded or run."""

from pathlib import Path

import numpy as np

import lora_kit
from benchmarks.checkpoints import write_config
from benchmarks.measure import GIB
from lora_kit.objectives import Example

TOKENS = 2048
LAYOUTS = (("ddp", 1), ("fsdp", 2), ("fsdp", 8), ("tp", 2), ("tp", 4))


def _estimate(toy: Path, config: Path, mode: str, count: int) -> float:
    examples = [Example(np.zeros(TOKENS // 4, np.int64), np.ones(TOKENS // 4, np.bool_))]
    placing = {"gpu": "H100", "gpus": count, "parallel": mode, "token_budget": TOKENS, "checkpointing": False}
    return sum(lora_kit.plan(toy, examples, model_config=config, batch_size=4 * count, **placing).memory.values()) / GIB


def table(scratch: Path) -> None:
    for name in ("dream-7b", "llada-8b", "llada2-mini"):
        toy, config = write_config(name, scratch)
        print(f"{name}, GiB a GPU:", *(f"{mode} x{n} {_estimate(toy, config, mode, n):.1f};" for mode, n in LAYOUTS))
