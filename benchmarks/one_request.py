"""python -m benchmarks.one_request CASE: serves one request for each line of input, and prints its passes' times.

It and `measure` use only what 0.2.0 has, so that it can time an older checkout too.
"""

import json
import sys
import time
from typing import Any

import numpy as np
import torch

import lora_kit
from benchmarks.measure import peak_memory


def load(case: dict[str, Any]) -> lora_kit.Model:
    model = lora_kit.load(case["model"], **case["loading"])
    model.add_adapter()
    return model


def pass_seconds(model: lora_kit.Model, options: dict[str, Any]) -> list[float]:
    """64 new tokens after a prompt of 64. Each pass ends by reading its choice, so a GPU has finished it too."""
    clock, engine = [time.perf_counter()], lora_kit.Engine(model)
    answer = engine.add(np.random.default_rng(0).integers(5, 300, 64), max_new_tokens=64, end_penalty=1e4, **options)
    while len(engine):
        engine.step()
        clock.append(time.perf_counter())
    assert len(answer.ids) == 64, "every side must do the whole work"
    return np.diff(clock).tolist()


def main() -> None:
    case = json.loads(sys.argv[1])
    torch.set_num_threads(case.get("threads") or torch.get_num_threads())
    model = load(case)
    print("{}", flush=True)
    for _ in sys.stdin:
        seconds = pass_seconds(model, case["options"])
        print(json.dumps({"seconds": seconds, "peak": peak_memory(model.device)}), flush=True)


if __name__ == "__main__":
    main()
