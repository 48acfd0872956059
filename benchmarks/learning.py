"""python -m benchmarks.learning DATA HELD_OUT RECIPE...: the held-out bound after a number of computed tokens.

A recipe is `train`'s options as JSON. Each run gets the steps that spend `--tokens`, on a whole schedule of its own.
"""

import argparse
import json
import logging
import statistics
import tempfile
from typing import Any

import torch

import lora_kit
from lora_kit.objectives import Step, Supervised
from lora_kit.objectives.base import held_out_metrics
from lora_kit.settings import DataSettings, NoiseSettings, TrainSettings, split_options

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
AS_DREAM = {"backbone": "dream", "mask_token": "<empty_output>", "template": "plain"}


def tokens_an_example(model: lora_kit.Model, noise: NoiseSettings, examples: Any) -> float:
    """Computed in training, with every copy and any padding."""
    objective, sample = Supervised(noise), [examples[index] for index in range(min(len(examples), 1000))]
    step = Step(examples=sample, training=True, seed=0, first_place=0, token_budget=2048, backward=print, model=model)
    items, _ = objective._noisy_copies(model, step, objective._on_canvases(model, step))
    return sum(map(len, items)) / len(sample)


def run(model: lora_kit.Model, options: argparse.Namespace, recipe: dict[str, Any], seed: int) -> tuple[float, int]:
    known = {name for group in (DataSettings, NoiseSettings, TrainSettings) for name in group.options()}
    own = {name: value for name, value in recipe.items() if name in known}
    reading, noise, settings = split_options(own, DataSettings, NoiseSettings, TrainSettings)
    examples, held_out = (Supervised().read(model, [file], reading) for file in (options.data, options.held_out))
    steps = round(options.tokens / tokens_an_example(model, noise, examples) / settings.batch_size)
    with tempfile.TemporaryDirectory() as folder:
        lora_kit.train(model, options.data, folder, steps=steps, seed=seed, save_every=steps, **recipe)
    rows = [held_out[index] for index in range(min(len(held_out), options.rows))]
    bound = held_out_metrics(model, Supervised(), rows, 2048, options.draws)["loss"]
    model.remove_adapter("default")
    return bound, steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("held_out")
    parser.add_argument("recipes", nargs="+", type=json.loads)
    parser.add_argument("--tokens", type=int, default=20_000)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--rows", type=int, default=100, help="Of the held-out data.")
    parser.add_argument("--draws", type=int, default=2, help="Of each held-out row's noise.")
    parser.add_argument("--load", type=json.loads, default=AS_DREAM, help="The options of `load`, as JSON.")
    options = parser.parse_args()
    model = lora_kit.load(MODEL, **options.load)
    logging.getLogger("lora_kit").setLevel(logging.ERROR)
    print(f"torch {torch.__version__} on {model.device}, {model.dtype}; {options.tokens:,} tokens of {options.data}")
    for recipe in options.recipes:
        bounds, steps = zip(*(run(model, options, recipe, seed) for seed in options.seeds), strict=True)
        each = ", ".join(f"{bound:.3f}" for bound in bounds)
        print(f"{json.dumps(recipe)}: {steps[0]} steps, bound {statistics.mean(bounds):.3f} ({each})", flush=True)


if __name__ == "__main__":
    main()
