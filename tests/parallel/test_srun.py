"""Tasks that srun starts, by the variables that it sets."""

import os
import subprocess
import sys
from unittest import mock

import pytest

import lora_kit
from lora_kit import LoraKitError
from lora_kit.common import ranks
from parallel.launching import environment, free_port
from support import ROOT, base, close, load, toy_data

STEP = {"JOB_ID": 77, "STEP_ID": 0, "STEP_NUM_TASKS": 2, "STEP_TASKS_PER_NODE": 2, "STEP_NODELIST": "127.0.0.1"}


def task(number, **changes):
    given = STEP | {"PROCID": number, "LOCALID": number, "NODEID": 0} | changes
    return {f"SLURM_{name}": str(value) for name, value in given.items()}


def test_the_script_joins_its_tasks_into_one_run(tmp_path):
    lines = [
        f'env {" ".join(f"{name}={value}" for name, value in task(n).items())} {sys.executable} -m lora_kit "$@"'
        for n in (0, 1)
    ]
    (tmp_path / "srun").write_text(f"#!/bin/sh\nshift 2\n{lines[1]} &\n{lines[0]} && wait $!\n")
    (tmp_path / "srun").chmod(0o755)
    given = base("dream"), toy_data(tmp_path / "d.jsonl")
    flags = [given[0], "--data", given[1], "--output", tmp_path / "run", "--steps", "2", "--dtype", "fp32"]
    variables = environment(PATH=f"{tmp_path}:{os.environ['PATH']}", MASTER_PORT=free_port(), SLURM_CPUS_PER_TASK="1")
    done = subprocess.run(
        ["bash", ROOT / "examples/train.sbatch", *flags], env=variables, capture_output=True, text=True
    )
    assert done.returncode == 0 and "in 2 processes" in done.stderr, done.stderr
    alone = lora_kit.train(*given, tmp_path / "alone", steps=2, dtype="fp32")
    close(load(tmp_path / "run").adapter_tensors(), alone.model.adapter_tensors(), 1e-5)


@pytest.mark.parametrize(("visible", "local"), [("0,1,2", "2"), ("0", "0")])
def test_a_tasks_place_on_several_machines(visible, local):
    place = {"STEP_NODELIST": "rack[07-08,11]-gpu[3,5],big1", "STEP_TASKS_PER_NODE": "4(x2),3", "STEP_NUM_TASKS": 11}
    given = task(10, NODEID=2, LOCALID=2, **place) | {"LORA_KIT_SRUN": "join", "CUDA_VISIBLE_DEVICES": visible}
    with mock.patch.dict(os.environ, given):
        assert (ranks.rank(), ranks.process_count(), ranks.local_count()) == (10, 11, 3)
        assert (os.environ["MASTER_ADDR"], os.environ["LOCAL_RANK"]) == ("rack07-gpu3", local)


def test_tasks_that_are_not_joined_train_alone_and_say_so(tmp_path, caplog):
    given = base("dream"), toy_data(tmp_path / "d.jsonl", 2), tmp_path / "run"

    def another(*_):
        with pytest.raises(LoraKitError, match=r"2 tasks each work alone\. Set LORA_KIT_SRUN=join"):
            lora_kit.train(*given, resume=True)

    with mock.patch.dict(os.environ, task(1)):
        assert lora_kit.train(*given, callbacks=[another]).metrics and "2 tasks each train alone" in caplog.text
        with pytest.raises(LoraKitError, match=r"already holds a run.*LORA_KIT_SRUN=join"):
            lora_kit.train(*given)
        caplog.clear()
        os.environ["LORA_KIT_SRUN"] = "alone"
        assert lora_kit.train(*given, overwrite=True).metrics and "srun" not in caplog.text


def test_a_batch_script_without_srun_is_one_task():
    with mock.patch.dict(os.environ, {"SLURM_NTASKS": "8", "SLURM_PROCID": "0"}):
        assert not ranks.separate_tasks()
