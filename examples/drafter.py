"""Trains a drafter for SmolLM2-135M on GSM8K's questions, and measures it. On a CPU it takes up to 90 minutes.

    python examples/drafter.py TRAIN.jsonl TEST.jsonl ALPACA.json runs/drafter

The first two are GSM8K's, and the third has Alpaca's prompts, as LLaMA-Factory's data/alpaca_en_demo.json does.
A drafter that the folder has already is only measured.
"""

import argparse
import collections
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

import lora_kit
from lora_kit.commands import ReadSettings, print_table, progress
from lora_kit_speculative import train_drafter

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LENGTH = 128
Ids = list[int]
Way = Callable[[Sequence[Ids]], list[tuple[Ids, int]]]  # from prompts to each answer and its passes


def train(data: str, output: Path) -> None:
    if not (output / "untrained/lora_kit.json").exists():
        tiny_step = {"steps": 1, "batch_size": 1, "lr": 1e-30, "max_new_tokens": 4}
        train_drafter(MODEL, data, output / "untrained", overwrite=True, **tiny_step)
    if not (output / "trained/lora_kit.json").exists():
        started, steps = time.perf_counter(), {"steps": 290, "batch_size": 2, "eval_every": 145}
        train_drafter(MODEL, data, output / "trained", max_new_tokens=LENGTH, resume=True, **steps)
        print(f"Training took {(time.perf_counter() - started) / 60:.0f} minutes, with writing the answers.")


def ours(model: lora_kit.Model, prompts: Sequence[Ids], **options: Any) -> list[tuple[Ids, int]]:
    settings = model.decoding(max_new_tokens=LENGTH, **options)
    return [(answer.ids, answer.passes) for answer in lora_kit.answer_all(model, enumerate(prompts), settings)]


def theirs(module: Any, prompts: Sequence[Ids]) -> list[tuple[Ids, int]]:
    passes, (prompt,) = [], torch.tensor(prompts).to(module.device)[:, None]
    with module.register_forward_hook(lambda *_: passes.append(1)):
        options = {"max_new_tokens": LENGTH, "do_sample": False, "prompt_lookup_num_tokens": 10}
        ids = module.generate(prompt, attention_mask=torch.ones_like(prompt), **options)
    return [(ids[0, prompt.shape[1] :].tolist(), len(passes))]


def compare(title: str, batches: Sequence[Sequence[Ids]], ways: dict[str, Way]) -> None:
    """The ways take turns at each batch, so that a machine's changing speed touches them all alike."""
    seconds, made = collections.defaultdict(float), collections.defaultdict(list)
    with progress(title, len(batches)) as advance:
        for batch in batches:
            for name, way in ways.items():
                started = time.perf_counter()
                made[name] += way(batch)
                seconds[name] += time.perf_counter() - started
            advance()
    tokens, rows = {name: sum(len(ids) for ids, _ in own) for name, own in made.items()}, []
    for name, own in made.items():
        rate, same = (
            tokens[name] / seconds[name],
            sum(a == b for (a, _), (b, _) in zip(own, made["plain"], strict=True)),
        )
        per_pass, speed = tokens[name] / sum(passes for _, passes in own), rate * seconds["plain"] / tokens["plain"]
        rows.append((name, f"{per_pass:.2f}", f"{rate:.1f}", f"{speed:.2f}x", f"{same} of {len(own)}"))
    print_table([(title, "tokens a pass", "tokens a second", "speed", "same answers"), *rows])
    print(flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("train", "test", "alpaca", "output"):
        parser.add_argument(name)
    parser.add_argument("--questions", type=int, default=50, help="How many test questions to answer.")
    given = parser.parse_args()
    train(given.train, output := Path(given.output))

    # Each model packs its weights as its own passes call for, so plain decoding has one to itself.
    plain, model = lora_kit.load(MODEL), lora_kit.load(MODEL)
    module = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=model.dtype).to(model.device)
    questions, others = (
        [prompt.ids for prompt in lora_kit.Prompts(model, path, ReadSettings(), count)]
        for path, count in ((given.test, given.questions), (given.alpaca, 16))
    )
    usual: dict[str, Way] = {
        "plain": partial(ours, plain),
        "look-up alone": partial(ours, model, drafter="lookup"),
        "drafter with look-up": partial(ours, model, drafter=output / "trained"),
    }
    every = usual | {
        "drafter alone": partial(ours, model, drafter=output / "trained", draft_lookup=False),
        "untrained drafter alone": partial(ours, model, drafter=output / "untrained", draft_lookup=False),
        "transformers with look-up": partial(theirs, module),
    }
    for way in every.values():  # before the clock starts
        way(others[-1:])
    compare("GSM8K, 16 at a time", [questions[at : at + 16] for at in range(0, len(questions) - 15, 16)], usual)
    compare("Alpaca", [[ids] for ids in others], usual)
    compare("GSM8K", [[ids] for ids in questions], every)


if __name__ == "__main__":
    main()
