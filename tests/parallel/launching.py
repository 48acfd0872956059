"""Starts processes on loopback."""

import os
import socket
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent


def environment(**more):
    return os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(HERE.parent)} | more


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return str(listener.getsockname()[1])


def torchrun(count, *arguments, succeeds=True):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", count, "--master-addr", "127.0.0.1"]
    command += ["--master-port", free_port(), *arguments]
    done = subprocess.run(list(map(str, command)), env=environment(), capture_output=True, text=True, timeout=900)
    assert (done.returncode == 0) == succeeds, done.stderr[-6000:]
    return done


def unsupervised(*commands):
    """A process for each command, with no launcher to end the others when one dies: as on separate machines."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": str(len(commands))}
    return [
        subprocess.Popen(
            list(map(str, command)), env=environment(RANK=str(rank), **shared), stderr=subprocess.PIPE, text=True
        )
        for rank, command in enumerate(commands)
    ]
