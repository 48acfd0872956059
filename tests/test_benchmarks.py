"""The benchmarks use inner names, so a change can break them unseen. This runs them, and times nothing."""

import subprocess
import sys

from support import ROOT

PARTS = "short llada2 dropout graphs-dream caches adapters encoding grpo search table"
SHRUNK = """
import functools
from benchmarks import __main__, retrieval, rewards
rewards.PROMPT_LENGTHS, rewards.CANVAS, rewards.BLOCK, rewards.PASSES = (4, 4), 8, 4, 4
retrieval.searching = functools.partial(retrieval.searching, counts=[retrieval.SHARD])
retrieval.in_new_process = lambda function, *arguments: function(*arguments)
__main__.main()
"""


def test_the_parts_run_at_toy_size():
    command = [sys.executable, "-c", SHRUNK, "--size", "toy", "--steps", "1", "--dtype", "fp32", *PARTS.split()]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert all(line in done.stdout for line in ("grpo, dream-toy", "hybrid:", "llada2-mini, GiB a GPU"))
