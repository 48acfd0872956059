"""python -m benchmarks [PART ...]"""

import argparse
import tempfile
from pathlib import Path

import torch

from benchmarks import decoding, engine, estimates, passes, retrieval, rewards, serving, training, whole_runs
from benchmarks.checkpoints import SIZES, write_random
from lora_kit.common.devices import choose_device, choose_dtype
from lora_kit.settings import ModelSettings

USUAL = ("dream", "llada2", "memory", "decoding", "encoding", "search")
SLOW = (
    "short",
    "growth",
    "estimate",
    "preparation",
    "dpo",
    "grpo",
    "grpo-small",
    "dropout",
    "passes",
    "graphs-dream",
    "graphs-llada2",
    "caches",
    "sharing",
    "adapters",
    "serving",
    "split",
    "table",
    "full-size",
    "on-demand",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"Default: {' '.join(USUAL)}. Also: {' '.join(SLOW)}.")
    parser.add_argument("--dtype", default="auto", help="Of both sides, when timing. auto: the one that is fast here.")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--size", choices=SIZES, default="quarter", help="Of the random models.")
    parser.add_argument("--models", type=Path, help="Folder to keep them in, for later runs.")
    parser.add_argument("--against", metavar="COMMIT", help="One that `passes` also times, from 0.2.0 on.")
    parser.add_argument("--case", action="append", help="Of `passes`, such as causal. Default: all.")
    options = parser.parse_args()
    device = choose_device("auto")
    dtype = choose_dtype(ModelSettings(dtype=options.dtype).dtype, device)
    print(f"torch {torch.__version__} on {device}, {torch.get_num_threads()} threads")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)

        def sized(family: str) -> Path:
            return write_random(SIZES[options.size][family], options.models or scratch)

        def one_request() -> None:
            cases = passes.cases(options.models or scratch, dtype, device)
            for case in options.case or cases:
                passes.compare(case, cases[case](), options.against, scratch)

        parts = {
            "passes": one_request,
            "graphs-dream": lambda: passes.graphs("dream", sized("dream"), dtype, device),
            "graphs-llada2": lambda: passes.graphs("llada2", sized("llada2"), dtype, device),
            "dream": lambda: training.speed(sized("dream"), ("mixed", "equal"), dtype, device, options.steps),
            "short": lambda: training.speed(sized("dream"), ("short",), dtype, device, options.steps),
            "llada2": lambda: training.speed(sized("llada2"), ("equal",), dtype, device, options.steps),
            "dropout": lambda: training.dropout(sized("dream"), dtype, device, options.steps),
            "write-dream": lambda: sized("dream"),
            "write-llada2": lambda: sized("llada2"),
            "memory": lambda: training.memory(sized("dream"), device),
            "decoding": lambda: decoding.decoding(Path("runs/demo"), Path("runs/dates/test.jsonl"), device),
            "caches": lambda: engine.caches(sized("dream"), dtype, device),
            "sharing": lambda: engine.sharing(sized("llada2"), dtype, device),
            "adapters": lambda: engine.adapters(sized("dream"), dtype, device),
            "serving": lambda: serving.load_test(options.size, options.models or scratch, dtype, device),
            "encoding": lambda: retrieval.encoding(sized("dream"), dtype, device, options.steps),
            "search": lambda: retrieval.searching(scratch),
            "growth": lambda: [training.growth(sized(family), device) for family in ("dream", "llada2")],
            "estimate": lambda: [whole_runs.train(scratch, f"{family}-quarter", 4) for family in ("dream", "llada2")],
            "preparation": lambda: whole_runs.preparation(scratch),
            "dpo": lambda: whole_runs.preference_memory(scratch),
            "grpo": lambda: rewards.step(sized("dream"), dtype, device, options.steps),
            "grpo-small": lambda: rewards.step(write_random("dream-small", scratch), dtype, device, options.steps),
            "split": lambda: whole_runs.split_memory(scratch),
            "table": lambda: estimates.table(scratch),
            "full-size": lambda: whole_runs.full_size(scratch),
            "on-demand": lambda: whole_runs.on_demand(scratch),
        }
        if unknown := set(options.parts) - parts.keys():
            parser.error(f"no part is called {unknown.pop()}")
        for part in options.parts or USUAL:
            parts[part]()


if __name__ == "__main__":
    main()
