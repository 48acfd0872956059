"""What the engine's caches, its sharing of prompts and its mixing of adapters gain."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

import lora_kit
from benchmarks.measure import timed

_OPTIONS = {"max_new_tokens": 64, "steps": 32, "block_length": 32, "end_penalty": 1e4}
Request = tuple[np.ndarray, dict[str, Any]]


def _prompts(count: int, length: int) -> list[np.ndarray]:
    return list(np.random.default_rng(0).integers(5, 300, (count, length)))


def _compare(name: str, model: lora_kit.Model, **sides: Sequence[Request]) -> None:
    """The first side is the baseline. The sides take turns pass by pass, so that a busy machine slows them alike."""
    engines, seconds = {side: lora_kit.Engine(model) for side in sides}, dict.fromkeys(sides, 0.0)
    model.generate_ids(_prompts(1, 32), **_OPTIONS | {"steps": 2})  # to warm up
    made = [
        engines[side].add(prompt, stream=(at,), **_OPTIONS | options)
        for side, requests in sides.items()
        for at, (prompt, options) in enumerate(requests)
    ]
    while any(map(len, engines.values())):
        for side, engine in engines.items():
            seconds[side] += timed(model.device, engine.step)[0]
    assert all(len(each.ids) == 64 for each in made), "every side must do the whole work"
    baseline = next(iter(seconds.values()))
    results = (f"{side} {own:.2f} s ({baseline / own:.2f}x)" for side, own in seconds.items())
    print(f"{name}, {model.dtype}: {', '.join(results)}", flush=True)


def caches(folder: Path, dtype: torch.dtype, device: torch.device) -> None:
    model = lora_kit.load(folder, dtype=dtype, device=device)
    for count, length, kinds in ((1, 512, ("none", "prefix", "dual")), (8, 128, ("none", "dual"))):
        sides = {kind: [(each, {"cache": kind}) for each in _prompts(count, length)] for kind in kinds}
        _compare(f"caches, {count} prompts of {length}", model, **sides)


def sharing(folder: Path, dtype: torch.dtype, device: torch.device) -> None:
    """Prompts that differ in their first token share nothing, and cost the same."""
    model, (prompt,) = lora_kit.load(folder, dtype=dtype, device=device), _prompts(1, 2048)
    apart = [(np.append(5 + at, prompt[1:]), {"temperature": 1.0}) for at in range(8)]
    _compare("8 samples of 2,048", model, apart=apart, shared=[apart[0]] * 8)


def adapters(folder: Path, dtype: torch.dtype, device: torch.device) -> None:
    model = lora_kit.load(folder, dtype=dtype, device=device)
    for number in range(4):
        model.add_adapter(f"a{number}", seed=number)
    sides = {
        name: [(each, {"adapter": f"a{at % count}", "cache": "dual"}) for at, each in enumerate(_prompts(16, 64))]
        for name, count in (("one", 1), ("four", 4))
    }
    _compare("16 requests by their adapters", model, **sides)
