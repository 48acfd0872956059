"""What one request costs: against its matrix products alone, against another commit, and without CUDA graphs."""

import contextlib
import functools
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from benchmarks import one_request
from benchmarks.checkpoints import write_random
from benchmarks.gpu_check import ROOT, environment
from benchmarks.measure import GIB, timed
from lora_kit.builtin.kernels.choosing import FastKernels
from lora_kit.common.devices import dtype_name
from lora_kit.layers import Experts
from lora_kit.parts import parts_of

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OPTIONS = {"dream": {"steps": 32, "block_length": 32, "cache": "dual"}, "llada2": {"steps": 32, "threshold": 1.0}}
_ROUNDS = 5


def cases(models: Path, dtype: torch.dtype, device: torch.device) -> dict[str, Callable[[], dict[str, Any]]]:
    def case(model: str, options: dict[str, Any], threads: int = 0, **loading: str) -> dict[str, Any]:
        name = model if model == SMOL else str(write_random(model, models))
        loading |= {"dtype": dtype_name(dtype), "device": str(device)}
        return {"model": name, "loading": loading, "options": options, "threads": threads}

    return {
        "causal": lambda: case(SMOL, {}),
        "block": lambda: case(SMOL, {"steps": 32, "threshold": 1.0}, backbone="block-diffusion"),
        **{f"{name}-quarter": functools.partial(case, f"{name}-quarter", OPTIONS[name]) for name in OPTIONS},
        **{f"{name}-thin": functools.partial(case, f"{name}-thin", OPTIONS[name], 1) for name in OPTIONS},
    }


def compare(name: str, case: dict[str, Any], commit: str | None, scratch: Path) -> None:
    """Each checkout is a process of its own. They take turns, request by request, with the products alone."""
    checkouts = {"this checkout": ROOT} | ({commit: _unpacked(commit, scratch)} if commit else {})
    sides = {} if case["threads"] else {"products alone": _products_alone(case)}
    with contextlib.ExitStack() as stack:
        for side, checkout in checkouts.items():
            sides[side] = stack.enter_context(_worker(case, checkout, Path(tempfile.mkdtemp(dir=scratch))))
        # Weights may be packed in the second request.
        first, _, *later = [{side: request() for side, request in sides.items()} for _ in range(2 + _ROUNDS)]

    print(f"{name}, {case['loading']['dtype']}, {len(first['this checkout']['seconds'])} passes")
    for title, measure in (("the median pass", statistics.median), ("the request", sum)):
        times = {side: [measure(each[side]["seconds"]) for each in later] for side in sides}
        ours = times.pop("this checkout")
        others = (
            f"; {side} {1e3 * statistics.median(own):,.1f} (ours takes {_ratio(ours, own)})"
            for side, own in times.items()
        )
        print(f"  {title}: {1e3 * statistics.median(ours):,.1f} ms{''.join(others)}")
    for side in checkouts:
        seconds, peak = first[side]["seconds"], later[-1][side]["peak"] / GIB
        print(f"  {side}: first request {sum(seconds):.2f} s, first pass {seconds[0]:.2f} s, peak {peak:.2f} GiB")


@functools.cache
def _unpacked(commit: str, scratch: Path) -> Path:
    (folder := scratch / commit).mkdir(parents=True)
    archive = subprocess.run(["git", "archive", commit, "core", "plugins"], cwd=ROOT, capture_output=True, check=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


def _ratio(above: Sequence[float], below: Sequence[float]) -> str:
    ratios = sorted(a / b for a, b in zip(above, below, strict=True))
    return f"{statistics.median(ratios):.2f}x, {ratios[0]:.2f} to {ratios[-1]:.2f}"


@contextlib.contextmanager
def _worker(case: dict[str, Any], checkout: Path, scratch: Path) -> Iterator[Callable[[], dict[str, Any]]]:
    variables = environment(scratch, checkout) | {"HF_HUB_OFFLINE": os.environ.get("HF_HUB_OFFLINE", "0")}
    command = [sys.executable, "-m", "benchmarks.one_request", json.dumps(case)]
    with subprocess.Popen(command, env=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def request() -> dict[str, Any]:
            print(file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        process.stdout.readline()  # it has loaded
        yield request


def _products_alone(case: dict[str, Any]) -> Callable[[], dict[str, Any]]:
    """Times `torch.mm` on the base's weights that each pass uses, with the projections of one input joined."""
    model, calls, real = one_request.load(case), list[tuple[Tensor, int]](), FastKernels.products
    parts_of(model).network.kernels.packed, ends = None, [0]  # of each pass's calls

    def recording(self: FastKernels, weights: Sequence[Tensor], *others: Any) -> Callable[[Tensor], Sequence[Tensor]]:
        product, joined = real(self, weights, *others), torch.cat(list(weights))
        return lambda x: calls.append((joined, len(x))) or product(x)

    def routed(experts: Experts, inputs: tuple[Tensor, ...]) -> None:
        for expert, rows in zip(*(each.tolist() for each in inputs[1].unique(return_counts=True)), strict=True):
            calls.extend((stack.weight[expert], rows) for stack in experts.children())

    def head(states: Tensor, plain: Callable[[Tensor], Tensor] = model.head) -> Tensor:
        count, logits = len(calls), plain(states)
        calls[count:] = [(model.module.get_output_embeddings().weight, len(states))]
        ends.append(len(calls))
        return logits

    for module in model.module.modules():
        if isinstance(module, Experts):
            module.register_forward_pre_hook(routed)
    with mock.patch.object(FastKernels, "products", recording), mock.patch.object(model, "head", head):
        one_request.pass_seconds(model, case["options"])
    inputs = functools.cache(lambda rows, width: torch.randn(rows, width).to(model.device, model.dtype))
    operands = [(inputs(rows, weight.shape[1]), weight.T) for weight, rows in calls]

    def multiply(some: list[tuple[Tensor, Tensor]]) -> None:
        for x, weight in some:
            torch.mm(x, weight)

    passes = [operands[start:stop] for start, stop in itertools.pairwise(ends)]
    return lambda: {"seconds": [timed(model.device, functools.partial(multiply, each))[0] for each in passes]}


def graphs(family: str, folder: Path, dtype: torch.dtype, device: torch.device) -> None:
    """One request with and without CUDA graphs, in turns. Each makes a new engine, so capturing is counted."""
    model = one_request.load({"model": folder, "loading": {"dtype": dtype, "device": device}})
    replays, seconds = parts_of(model).network.kernels.replays, dict[bool, list[list[float]]]()
    capture = replays.capture
    if device.type == "cuda" and not capture:
        raise SystemExit(f"{folder.name} was not given CUDA graphs.")
    for uses_graphs in sorted({False, bool(capture)}) * (1 + _ROUNDS):
        replays.capture = capture if uses_graphs else None
        seconds.setdefault(uses_graphs, []).append(one_request.pass_seconds(model, OPTIONS[family]))
        if uses_graphs and not (replays.capture and replays.has_replayed):
            raise SystemExit(f"No graph of {folder.name} passed its trial.")
    for uses_graphs, (first, *later) in seconds.items():
        a_pass, request = (1e3 * statistics.median(map(measure, later)) for measure in (statistics.median, sum))
        print(
            f"{folder.name}, {dtype}, {'with' if uses_graphs else 'without'} CUDA graphs: the median pass "
            f"{a_pass:.2f} ms, the request {request:,.0f} ms, the first request {1e3 * sum(first):,.0f} ms"
        )
