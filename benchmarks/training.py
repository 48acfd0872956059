"""Training speed and memory, ours against the baseline's, on the same tokens and the same noise."""

import concurrent.futures
import contextlib
import functools
import multiprocessing
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

import lora_kit
from benchmarks.baseline import Baseline, Noise
from benchmarks.measure import GIB, WidenedProducts, peak_memory, reset_peak_memory, timed
from lora_kit.builtin.planning.memory import largest_budget
from lora_kit.objectives import Example, Step, Supervised
from lora_kit.objectives.base import averages
from lora_kit.parts import parts_of
from lora_kit.settings import TrainSettings
from lora_kit.training.optimizer import Optimizer

BATCH = 8
EQUAL = (48, 144)  # prompt and answer: about the Alpaca file's means, and whole blocks of 32
# The answer lengths at the deciles of the Alpaca file, under Dream's tokenizer and template.
ALPACA_ANSWERS = (3, 16, 24, 38, 70, 111, 159, 216, 282, 353, 569)
SHORT, _SPREAD, _TEMPLATE = (25, 55), 0.8, 19  # log-normal means and sigma, and what Dream's template adds
_LONGEST_SHORT = 256  # or the baseline's padded batch can take over 24 GiB in float32


def synthetic(lengths: Sequence[tuple[int, int]], rng: np.random.Generator) -> list[Example]:
    return [Example(rng.integers(320, 30_000, p + a), np.arange(p + a) >= p) for p, a in lengths]


def batch(kind: str, seed: int) -> list[Example]:
    rng = np.random.default_rng(seed)
    if kind == "equal":
        return synthetic([EQUAL] * BATCH, rng)
    if kind == "short":
        prompts, answers = (rng.lognormal(np.log(mean) - _SPREAD**2 / 2, _SPREAD, BATCH) for mean in SHORT)
        answers = np.minimum(answers, _LONGEST_SHORT)
        return synthetic([(int(p) + _TEMPLATE, int(a) + 1) for p, a in zip(prompts, answers, strict=True)], rng)
    answers = np.interp(rng.random(BATCH), np.linspace(0, 1, len(ALPACA_ANSWERS)), ALPACA_ANSWERS)
    return synthetic([(int(rng.integers(28, 52)), int(answer)) for answer in answers], rng)


class Ours:
    """What `lora-kit train` does in a step, with its default settings."""

    def __init__(self, folder: Path, dtype: torch.dtype, device: torch.device, checkpointing: bool = False) -> None:
        self.model = lora_kit.load(folder, dtype=dtype, device=device)
        self.model.add_adapter()
        self.optimizer = Optimizer(self.model.adapter_parameters(), TrainSettings(), dtype)
        if checkpointing:
            self.model.enable_checkpointing()

    def step(self, examples: Sequence[Example], _: Sequence[Noise]) -> float:
        loss = averages(Supervised().run(self.model, _step(examples, self.model)))["loss"]
        self.optimizer.step(self.optimizer.gradients(), 1e-4, loss_is_finite=True)
        return loss


def _step(examples: Sequence[Example], model: Any = None) -> Step:
    place = int(examples[0].ids[0])
    return Step(
        examples=examples,
        training=True,
        seed=0,
        first_place=place,
        model=model,
        token_budget=largest_budget(model.device, any(each.kind == "expert" for each in model.targets.values()))
        if model
        else 0,
        backward=torch.Tensor.backward,
    )


def _noise(examples: Sequence[Example]) -> list[Noise]:
    return [Supervised().draw(_step(examples), index) for index in range(len(examples))]


def limit(model: lora_kit.Model, tokens: int) -> float:
    """Tokens a second if a step were only its products with the base's weights, at 4 operations a weight a token."""
    shapes = [site.shape for site in parts_of(model).network.targets.modules.values() if site.kind == "linear"]
    seconds = 0.0
    for outputs, inputs in set(shapes):
        x, weight = (torch.randn(rows, inputs, device=model.device).to(model.dtype) for rows in (tokens, outputs))
        y = x @ weight.T
        products = (
            functools.partial(torch.mm, x, weight.T, out=y),
            functools.partial(torch.mm, y, weight, out=x.clone()),
        )
        each = sum(statistics.median(timed(model.device, product)[0] for _ in range(3)) for product in products)
        seconds += each * shapes.count((outputs, inputs))
    return tokens / seconds


def speed(folder: Path, kinds: Sequence[str], dtype: torch.dtype, device: torch.device, steps: int) -> None:
    sides = {"baseline": Baseline(folder, dtype, device), "lora-kit": Ours(folder, dtype, device)}
    warm_up = synthetic([(16, 48)] * 2, np.random.default_rng(0))
    theirs, ours = (side.step(warm_up, _noise(warm_up)) for side in sides.values())
    if abs(theirs - ours) > (1e-3 if dtype == torch.float32 else 0.03) * theirs:
        raise SystemExit(f"The two sides do not compute the same loss: {theirs} and {ours}.")
    for kind in kinds:
        rates: dict[str, list[float]] = {name: [] for name in sides}
        limits, paddings = [], []
        for seed in range(steps):
            examples = batch(kind, seed)
            tokens = sum(map(len, examples))
            for name, side in sides.items():
                rates[name].append(tokens / timed(device, functools.partial(side.step, examples, _noise(examples)))[0])
            paddings.append(len(examples) * max(map(len, examples)) / tokens)
            limits.append(limit(sides["lora-kit"].model, tokens) if "dream" in folder.name else 0)
        theirs, ours, most = map(statistics.median, (*rates.values(), limits))
        share = f"; share of the limit ({most:,.0f}): {theirs / most:.0%} and {ours / most:.0%}" if most else ""
        print(
            f"{folder.name}, {kind} lengths, {dtype}: "
            f"baseline {theirs:,.1f} tokens/s, lora-kit {ours:,.1f}, {ours / theirs:.2f}x, "
            f"of which padding {statistics.median(paddings):.2f}x{share}"
        )


def dropout(folder: Path, dtype: torch.dtype, device: torch.device, steps: int) -> None:
    """A step with LoRA dropout against one without, on one base."""
    trainer, examples = Ours(folder, dtype, device), synthetic([EQUAL] * 4, np.random.default_rng(0))
    trainer.model.add_adapter("dropping", dropout=0.05)
    seconds: dict[str, list[float]] = {"default": [], "dropping": []}
    saved: dict[str, dict[int, int]] = {}

    def count(name: str, tensor: torch.Tensor) -> torch.Tensor:
        saved[name][tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    for name in [*seconds] * steps:
        saved[name], step = {}, _step(examples, trainer.model)
        hooks = torch.autograd.graph.saved_tensors_hooks(functools.partial(count, name), lambda tensor: tensor)
        with trainer.model.using_adapter(name, dropout=True), hooks:
            seconds[name].append(timed(device, functools.partial(Supervised().run, trainer.model, step))[0])
    plain, dropping = map(statistics.median, seconds.values())
    sizes = [sum(each.values()) / GIB for each in saved.values()]
    print(f"{folder.name}, dropout: {dropping / plain:.2f}x the time; saved GiB {sizes[1]:.2f} against {sizes[0]:.2f}")


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _peak(side: type, folder: Path, device: torch.device, checkpointing: bool, examples: list[Example]) -> float:
    trainer = side(folder, torch.bfloat16, device, checkpointing)
    loaded = reset_peak_memory(device)
    with WidenedProducts() if side is Baseline else contextlib.nullcontext():
        trainer.step(examples, _noise(examples))
    return (peak_memory(device) - loaded) / GIB


def memory(folder: Path, device: torch.device) -> None:
    for checkpointing in (False, True):
        theirs, ours = (
            in_new_process(_peak, side, folder, device, checkpointing, batch("equal", 0)) for side in (Baseline, Ours)
        )
        print(
            f"{folder.name}, bfloat16, checkpointing {'on' if checkpointing else 'off'}, peak above the weights: "
            f"baseline {theirs:.2f} GiB, lora-kit {ours:.2f}, {ours / theirs:.0%}"
        )


def growth(folder: Path, device: torch.device) -> None:
    for length in (1024, 2048, 4096):
        peak = in_new_process(
            _peak, Ours, folder, device, False, synthetic([(32, length - 32)], np.random.default_rng(1))
        )
        print(f"{folder.name}, bfloat16, one example of {length} tokens: {peak:.2f} GiB above the weights")
