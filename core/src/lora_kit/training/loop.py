"""The training loop."""

import collections
import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lora_kit.common.devices import synchronize
from lora_kit.common.errors import LoraKitError
from lora_kit.common.progress import log, progress
from lora_kit.model.model import Model
from lora_kit.objectives import Objective
from lora_kit.objectives.base import run_step
from lora_kit.objectives.held_out import averages, held_out_metrics
from lora_kit.processes.collectives import gather, lead
from lora_kit.training.checkpoints import RunState
from lora_kit.training.interrupts import InterruptedRunError, deferred_signals
from lora_kit.training.optimizer import Optimizer
from lora_kit.training.run_folder import RunFolder
from lora_kit.training.schedule import Schedule

Callback = Callable[[Model, dict[str, Any]], object]
"""Called in every process after each step with its metrics, to which it may add. True saves and ends the run.
Any other result is ignored.
"""

MOST_BAD_STEPS_IN_A_ROW = 5


def check_callbacks(callbacks: Sequence[Callback]) -> None:
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise LoraKitError("`callbacks` must be a list of functions of the model and a step's metrics. Give one.")


@dataclass
class Loop:
    model: Model
    objective: Objective
    examples: Sequence[Any]
    held_out: Sequence[Any] | None
    schedule: Schedule
    folder: RunFolder
    state: RunState
    callbacks: Sequence[Callback]

    def __post_init__(self) -> None:
        self.settings = self.schedule.settings
        self.adapter = self.model.adapters.named(None)
        self.optimizer = Optimizer(self.model.adapter_parameters(), self.settings, self.model.dtype)
        self._seconds: dict[str, float] = collections.defaultdict(float)
        self._bad_steps = 0

    def run(self) -> None:
        state = self.state
        if self.settings.checkpointing:
            self.model.enable_checkpointing()
        if state.step:
            self.optimizer.restore(lead(lambda: self.folder.checkpoints.optimizer_state(state.step)))
            self._note_steps()
            lead(self._publish)  # a kill may have come between a checkpoint and its copies
        at_start = self._evaluate("start_eval_") if self.held_out and not state.step else {}
        steps = state.step + math.ceil((state.total_examples - state.place) / self.settings.batch_size)
        eval_every = self.settings.eval_every or math.ceil(steps / 5)
        with deferred_signals() as signals, progress("Step", steps, state.step) as advance:
            while state.step < steps:
                line = self._step() | at_start
                at_start = {}
                if self.held_out and (state.step % eval_every == 0 or state.step == steps):
                    line |= self._evaluate("eval_")
                    log.info(f"Step {state.step:,}: {_describe(line, 'eval_')}")
                stop = self._call_back(line)
                lead(functools.partial(self.folder.log, line))
                advance(note=f"{_describe(line, '')}  {line['tokens'] / line['seconds']:,.0f} tokens/s")
                if self._bad_steps >= min(MOST_BAD_STEPS_IN_A_ROW, steps):
                    raise self._diverged()
                wishes = gather((stop, signals[:1]))  # any one process can end the run
                stop, received = (max(wish) for wish in zip(*wishes, strict=True))
                is_due = state.step % self.settings.save_every == 0 and not self._bad_steps
                if self._is_best(line) or is_due or state.step == steps or stop or received:
                    self._note_steps()
                    lead(self._save)
                if received and state.step < steps:
                    raise InterruptedRunError(
                        f"Stopped and saved after step {state.step:,}. Continue with --resume.", *received
                    )
                if stop:
                    log.warning(f"A callback ended the run after step {state.step:,} of {steps:,}.")
                    break

    def _step(self) -> dict[str, Any]:
        state, started = self.state, time.perf_counter()
        self._seconds.clear()
        with self._timed("data"):
            examples = [self.examples[index] for index in self.schedule.indices(state.place)]
        dims, seed = self.model.dims, self.settings.seed
        same = {"training": True, "seed": seed, "token_budget": self.settings.token_budget, "backward": self._backward}
        # Dropout draws from PyTorch's generator. Seeding it by the step leaves no random state to save.
        torch.manual_seed(int(np.random.default_rng([seed, 3, state.step, dims.dp_rank]).integers(2**63)))
        with self._timed("forward"), torch.enable_grad(), self.model.adapters.using(self.adapter, dropout=True):
            metrics = averages(run_step(self.model, self.objective, examples=examples, first_place=state.place, **same))
        if "loss" not in metrics or not any(dims.gather("backward" in self._seconds)):
            raise LoraKitError("An objective's `run` must call `step.backward`, and return a metric named `loss`.")
        self._seconds["forward"] -= self._seconds["backward"]
        rate = self.schedule.learning_rate(min(state.step + 1, self.schedule.steps))
        with self._timed("optimizer"):
            dims.reduce_gradients(gradients := self.optimizer.gradients())
            norm = self.optimizer.step(gradients, rate, math.isfinite(metrics["loss"]))
        state.step, state.place = state.step + 1, state.place + len(examples)
        line: dict[str, Any] = {"step": state.step, **metrics, "lr": rate, "grad_norm": norm}
        self._bad_steps = self._bad_steps + 1 if math.isnan(norm) else 0
        if self._bad_steps:
            state.skipped_steps += 1
            line["skipped"] = True
            log.warning(
                f"Skipped step {state.step:,}: its loss or gradient is not finite ({state.skipped_steps} so far)."
            )
        if self.settings.profile:
            line |= {f"{phase}_seconds": seconds for phase, seconds in self._seconds.items()}
        tokens = int(metrics.get("tokens") or sum(sum(self.objective.lengths(example)) for example in examples))
        return line | {"tokens": tokens, "seconds": time.perf_counter() - started}

    def _call_back(self, line: dict[str, Any]) -> bool:
        """Whether any asked to stop. A comparison of arrays or tensors counts as its value."""
        results = [callback(self.model, line) for callback in self.callbacks]
        return any((result.tolist() if hasattr(result, "tolist") else result) is True for result in results)

    def _backward(self, loss: Tensor) -> None:
        with self._timed("backward"):
            (loss * self.optimizer.loss_scale).backward()

    @contextlib.contextmanager
    def _timed(self, phase: str) -> Iterator[None]:
        def now() -> float:
            if self.settings.profile:
                synchronize(self.model.device)
            return time.perf_counter()

        started = now()
        yield
        self._seconds[phase] += now() - started

    def _evaluate(self, prefix: str) -> dict[str, float]:
        metrics = held_out_metrics(self.model, self.objective, self.held_out or (), self.settings.token_budget)
        return {prefix + name: value for name, value in metrics.items() if name != "tokens"}

    def _is_best(self, line: dict[str, Any]) -> bool:
        best = math.inf if self.state.best_loss is None else self.state.best_loss
        if improved := line.get("eval_loss", math.nan) < best:
            self.state.best_step, self.state.best_loss = self.state.step, line["eval_loss"]
        return improved

    def _note_steps(self) -> None:
        self.model.notes[self.adapter].training["trained_steps"] = self.state.step

    def _save(self) -> None:
        save = functools.partial(self.model.save_adapter, name=self.adapter)
        self.folder.checkpoints.save(self.state, self.optimizer.state(), save)
        self._publish()
        self.folder.checkpoints.prune(self.state, self.settings.keep_checkpoints)

    def _publish(self) -> None:
        save = functools.partial(self.model.save_adapter, name=self.adapter, dtype=self.settings.save_dtype)
        self.folder.publish(save)
        if self.state.best_step == self.state.step:
            self.folder.publish(save, best=True)

    def _diverged(self) -> LoraKitError:
        return LoraKitError(
            f"Stopped at step {self.state.step:,}: {self._bad_steps} steps in a row had a loss or gradient that is not "
            f"finite. Any earlier checkpoint in {self.folder.path} is intact. Lower --lr, or use --dtype bf16 or fp32."
        )


def _describe(line: dict[str, Any], prefix: str) -> str:
    shown = [name for name in ("loss", "cross_entropy", "accuracy", "margin") if prefix + name in line]
    return "  ".join(f"{prefix}{name} {line[prefix + name]:.4f}".replace("_", " ") for name in shown)
