"""This process's place among those that a launcher such as torchrun started. Importing this loads no torch."""

import os
import re

from lora_kit.common.errors import LoraKitError

SRUN = "LORA_KIT_SRUN"


def separate_tasks() -> int:
    """How many tasks SLURM has started that each work alone. 0 if it has not started several, or they are joined."""
    count = int(os.environ.get("SLURM_STEP_NUM_TASKS") or 0)  # a batch script has the job's count, and is one task
    return count if count > 1 and not is_launched() else 0


def _join_tasks() -> None:
    """Say what torchrun would, from what srun says."""
    given = {name.removeprefix("SLURM_"): value for name, value in os.environ.items() if name.startswith("SLURM_")}
    if "STEP_NODELIST" not in given:
        raise LoraKitError(f"{SRUN}=join is for the tasks of srun. Put srun before the command, or unset it.")
    first = re.sub(r"\[(\w+)[^\]]*\]", r"\1", given["STEP_NODELIST"]).split(",")[0]  # of gpu[03-05,9],big1
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", given["STEP_TASKS_PER_NODE"])  # of 4(x2),1
    here = [tasks for tasks, nodes in runs for _ in range(int(nodes or 1))][int(given["NODEID"])]
    has_one_gpu = re.fullmatch(r"[^,]+", os.environ.get("CUDA_VISIBLE_DEVICES", ""))  # as --gpus-per-task 1 gives
    os.environ.setdefault("MASTER_ADDR", first)
    os.environ.setdefault("MASTER_PORT", str(15000 + (int(given["JOB_ID"]) * 64 + int(given["STEP_ID"])) % 15000))
    os.environ.update(RANK=given["PROCID"], WORLD_SIZE=given["STEP_NUM_TASKS"], LOCAL_WORLD_SIZE=here)
    os.environ["LOCAL_RANK"] = "0" if has_one_gpu else given["LOCALID"]


def is_launched() -> bool:
    if "RANK" not in os.environ and os.environ.get(SRUN) == "join":
        _join_tasks()
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def rank() -> int:
    """This process's number, from 0."""
    return int(os.environ["RANK"]) if is_launched() else 0


def process_count() -> int:
    """How many processes were launched together."""
    return int(os.environ["WORLD_SIZE"]) if is_launched() else 1


def is_main_process() -> bool:
    """Whether this is the one process that logs and writes."""
    return rank() == 0


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def local_count() -> int:
    """Processes on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))
