"""The benchmarks use inner names, so a change can break them unseen. These run them, and time nothing."""

import subprocess
import sys

from support import ROOT

PARTS = "dream llada2 dropout graphs-dream caches sharing adapters encoding grpo table"


def run(*arguments):
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_parts_run_at_toy_size():
    printed = run("-m", "benchmarks", "--size", "toy", "--steps", "1", "--dtype", "fp32", *PARTS.split())
    assert "grpo, dream-toy" in printed and "llada2-mini, GiB a GPU" in printed


def test_search_runs_on_one_shard(tmp_path):
    code = "import pathlib, sys; from benchmarks import retrieval as r; r.in_new_process = lambda f, *a: f(*a); "
    assert "hybrid:" in run("-c", code + "r.searching(pathlib.Path(sys.argv[1]), [r.SHARD])", str(tmp_path))
