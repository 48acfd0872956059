"""Starts processes on loopback."""

import os
import socket
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent


def environment(**more):
    paths = os.pathsep.join(filter(None, [str(HERE.parent), os.environ.get("PYTHONPATH")]))
    return os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": paths} | more


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return str(listener.getsockname()[1])


def torchrun(count, *arguments):
    place = "--master-addr", "127.0.0.1", "--master-port", free_port()
    return _launch("torch.distributed.run", "--nproc-per-node", count, *place, *arguments)


def accelerate_launch(count, *arguments):
    place = "--main_process_ip", "127.0.0.1", "--main_process_port", free_port()
    return _launch("accelerate.commands.launch", "--multi_gpu", "--num_processes", count, *place, *arguments)


def _launch(*arguments):
    command = [sys.executable, "-m", *map(str, arguments)]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-6000:]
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
