"""The training loop."""

import collections
import contextlib
import functools
import gc
import math
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lora_kit.common import LoraKitError, log, progress
from lora_kit.common.devices import synchronize
from lora_kit.common.errors import is_out_of_memory
from lora_kit.common.metrics import SHOWN_METRICS
from lora_kit.common.ranks import process_count
from lora_kit.model import Model
from lora_kit.objectives.base import StepError, averages, held_out_metrics, run_step
from lora_kit.parts import parts_of
from lora_kit.processes import gather, on_main_process
from lora_kit.training.callbacks import Callback
from lora_kit.training.checkpoints import RunState
from lora_kit.training.optimizer import Optimizer
from lora_kit.training.spec import RunSpec, trained_adapter

MOST_BAD_STEPS_IN_A_ROW = 5
_UNEVALUATED = "evaluation_failed"
_OBJECTIVE = "objective/"  # begins the keys of its state, among the optimiser's


class Loop:
    def __init__(self, spec: RunSpec, model: Model, state: RunState, callbacks: Sequence[Callback]) -> None:
        self.spec, self.model, self.state, self.callbacks = spec, model, state, callbacks
        self.settings, self.folder, self._active = spec.settings, spec.folder, model.active_adapter
        self.adapter = trained_adapter(parts_of(model).adapters, spec.objective)
        self._dims, self._evaluators = parts_of(model).network.dims, [each for each in spec.monitors if each.evaluates]
        self.optimizer = Optimizer(model.adapter_parameters(self.adapter), self.settings, model.dtype)
        self._seconds: dict[str, float] = collections.defaultdict(float)
        self._bad_steps, self._has_declined, self._saved_step = 0, False, state.step
        self._is_evaluated, self._evaluations_since_best = bool(spec.held_out or self._evaluators), 0
        self._best_metric = spec.objective.best_metric if self.settings.best == "auto" else ("exact_match", "max")

    def run(self) -> None:
        try:
            self._run()
        except StepError as error:
            if self.state.step > self._saved_step:
                self._checkpoint()
            kept = f" The run is saved after step {self.state.step:,}: continue with --resume."
            raise StepError(f"{error}{kept * bool(self.state.step)}") from error

    def _run(self) -> None:
        state, at_start = self.state, dict[str, Any]()
        if self.settings.checkpointing:
            self.model.enable_checkpointing()
        if state.step:
            self.optimizer.restore(
                stored := on_main_process(lambda: self.folder.checkpoints.optimizer_state(state.step))
            )
            self.spec.objective.load_state_dict(
                {key.removeprefix(_OBJECTIVE): value for key, value in stored.items() if key.startswith(_OBJECTIVE)}
            )
            later = (line for line in self.folder.metrics() if line["step"] > (state.best_step or 0))
            self._evaluations_since_best = on_main_process(
                lambda: sum(f"eval_{self._best_metric[0]}" in line for line in later)
            )
            self._note_steps()
            on_main_process(self._write_adapters)  # a kill may have come between a checkpoint and its copies
            self._run_pending_eval()
        elif self._is_evaluated:
            at_start = self._evaluate("start_eval_")
        steps = state.step + math.ceil((state.total_examples - state.examples_seen) / self.settings.batch_size)
        eval_every = self.settings.eval_every or math.ceil(steps / 5)
        with deferred_signals() as signals, progress("Step", steps, state.step) as advance:
            while state.step < steps and not self._has_run_out_of_patience():
                line = self._step() | at_start
                at_start = {}
                if self._is_evaluated and (state.step % eval_every == 0 or state.step == steps):
                    try:
                        line |= self._evaluate("eval_")
                    except StepError:
                        on_main_process(functools.partial(self.folder.log, line | {_UNEVALUATED: True}))
                        raise
                stop = self._call_back(line)
                on_main_process(functools.partial(self.folder.log, line))
                advance(note=f"{self._describe(line, '')}  {line['tokens'] / line['seconds']:,.0f} tokens/s")
                if self._bad_steps >= min(MOST_BAD_STEPS_IN_A_ROW, steps):
                    raise self._diverged()
                requests = gather((stop, signals[:1]))  # any one process can end the run
                stop, received = (max(request) for request in zip(*requests, strict=True))
                is_due = state.step % self.settings.save_every == 0 and not self._bad_steps
                is_best = self._is_best(line)
                is_last = state.step == steps or self._has_run_out_of_patience()
                if is_best or is_due or is_last or stop or received:
                    self._checkpoint()
                if received and not is_last:
                    raise InterruptedRunError(
                        f"Stopped and saved after step {state.step:,}. Continue with --resume.", *received
                    )
                if stop:
                    log.warning(f"A callback ended the run after step {state.step:,} of {steps:,}.")
                    break
        if self._has_run_out_of_patience() and state.step < steps:
            log.warning(
                f"Stopped early, after step {state.step:,} of {steps:,}: the last {self._evaluations_since_best} "
                "evaluations found no better adapter. To go on, --resume with a higher --patience."
            )
        # Asked once the usual handlers are back, so that no signal can come after it and be lost.
        if received := max(gather(signals[:1])):
            self.spec.report()
            raise InterruptedRunError(
                f"Stopped and saved after step {state.step:,}, as training ended. For any further steps or rounds, "
                "continue with --resume.",
                *received,
            )

    def _has_run_out_of_patience(self) -> bool:
        return self._evaluations_since_best >= (self.settings.patience or math.inf)

    def _step(self) -> dict[str, Any]:
        state, started = self.state, time.perf_counter()
        self._seconds.clear()
        self._has_declined = False
        with self._timed("data"):
            examples = [self.spec.examples[index] for index in self.spec.schedule.indices(state.examples_seen)]
        while (metrics := self._accumulate(examples)) is None:
            self._release_memory()
        if "loss" not in metrics or not any(self._dims.gather("backward" in self._seconds or self._has_declined)):
            raise LoraKitError("An objective's `run` must call `step.backward`, and return a metric named `loss`.")
        self._seconds["forward"] -= self._seconds["backward"]
        rate = self.spec.schedule.learning_rate(min(state.step + 1, self.spec.schedule.steps))
        with self._timed("optimizer"):
            norm = 0.0
            if self._has_declined:
                self.optimizer.zero_gradients()
            else:
                self._dims.reduce_gradients(gradients := self.optimizer.gradients())
                norm = self.optimizer.step(gradients, rate, math.isfinite(metrics["loss"]))
        state.step, state.examples_seen = state.step + 1, state.examples_seen + len(examples)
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
        tokens = int(metrics.get("tokens") or sum(sum(self.spec.objective.lengths(example)) for example in examples))
        return line | {"tokens": tokens, "seconds": time.perf_counter() - started}

    def _accumulate(self, examples: Sequence[Any]) -> dict[str, float] | None:
        """The step's gradients and metrics, or None if it ran out of memory and should be done again."""
        seed, place = self.settings.seed, self.state.examples_seen
        same = {"training": True, "seed": seed, "token_budget": self.settings.token_budget, "backward": self._backward}
        same |= {"number": self.state.step, "decline": functools.partial(setattr, self, "_has_declined", True)}
        same |= {"planned_steps": self.spec.schedule.steps}
        # Dropout draws from PyTorch's generator. Seeding it by the step leaves no random state to save.
        torch.manual_seed(int(np.random.default_rng([seed, 3, self.state.step, self._dims.dp_rank]).integers(2**63)))
        try:
            with self._timed("forward"), torch.enable_grad(), self.model.using_adapter(self._active, dropout=True):
                return averages(run_step(self.model, self.spec.objective, examples=examples, first_place=place, **same))
        except (MemoryError, RuntimeError) as error:
            # Other processes may be waiting for this one in the middle of the step.
            if not is_out_of_memory(error) or process_count() > 1 or not (change := self._smaller(examples)):
                raise
        self.settings = self.settings.replace(**change)
        self.model.adapter_info[self.adapter].training |= change
        if self.settings.checkpointing:
            self.model.enable_checkpointing()
        taken = f"--token-budget {self.settings.token_budget}" + " --checkpointing" * self.settings.checkpointing
        log.warning(
            f"Step {self.state.step + 1:,} ran out of memory. It is done again, and the run goes on, with {taken}."
        )
        return None

    def _smaller(self, examples: Sequence[Any]) -> dict[str, Any]:
        """The next way to take less memory, if there is one."""
        lengths = [length for example in examples for length in self.spec.objective.lengths(example)]
        if (largest_pass := min(self.settings.token_budget, sum(lengths))) > max(lengths):
            return {"token_budget": max(largest_pass // 2, max(lengths))}
        return {} if self.settings.checkpointing else {"checkpointing": True}

    def _release_memory(self) -> None:
        self.optimizer.zero_gradients()
        self._seconds.pop("backward", None)
        gc.collect()
        if self.model.device.type == "cuda":
            torch.cuda.empty_cache()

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

    def _evaluate(self, prefix: str) -> dict[str, Any]:
        metrics: dict[str, Any] = {}
        if held_out := self.spec.held_out:
            metrics |= held_out_metrics(self.model, self.spec.objective, held_out, self.settings.token_budget)
        for monitor in self._evaluators:
            metrics |= monitor.evaluate(self.model)
        when = f"Step {self.state.step:,}" if self.state.step else "At the start"
        log.info(f"{when}: {self._describe({f'eval_{name}': value for name, value in metrics.items()}, 'eval_')}")
        return {prefix + name: value for name, value in metrics.items() if name != "tokens"}

    def _run_pending_eval(self) -> None:
        """The evaluation whose failure stopped the run."""
        lines = on_main_process(self.folder.metrics)
        if lines and lines[-1].pop(_UNEVALUATED, False):
            lines[-1] |= self._evaluate("eval_")
            on_main_process(lambda: self.folder.write_metrics(lines))
            self._is_best(lines[-1])
            self._checkpoint()

    def _is_best(self, line: dict[str, Any]) -> bool:
        best = math.inf if self.state.best_loss is None else self.state.best_loss
        value = _signed(line, *self._best_metric)
        if self.settings.best != "auto":  # exact match often ties, and the objective's own measure then decides
            value += 1e-9 * _signed(line, *self.spec.objective.best_metric)
        if improved := value < best:
            self.state.best_step, self.state.best_loss = self.state.step, value
        if f"eval_{self._best_metric[0]}" in line:
            self._evaluations_since_best = 0 if improved else self._evaluations_since_best + 1
        return improved

    def _checkpoint(self) -> None:
        self._note_steps()
        on_main_process(self._save)
        self._saved_step = self.state.step

    def _note_steps(self) -> None:
        self.model.adapter_info[self.adapter].training["trained_steps"] = self.state.step

    def _save(self) -> None:
        save = functools.partial(self.model.save_adapter, name=self.adapter)
        own = {_OBJECTIVE + key: value.cpu().contiguous() for key, value in self.spec.objective.state_dict().items()}
        self.folder.checkpoints.save(self.state, self.optimizer.state() | own, save)
        self._write_adapters()
        self.folder.checkpoints.prune(self.state, self.settings.keep_checkpoints)

    def _write_adapters(self) -> None:
        save = functools.partial(self.model.save_adapter, name=self.adapter, dtype=self.settings.save_dtype)
        self.folder.publish(save, files := self.spec.objective.adapter_files())
        if self.state.best_step == self.state.step:
            self.folder.publish(save, files, best=True)
        self.folder.write_reports(self.spec.objective.run_files())

    def _describe(self, line: dict[str, Any], prefix: str) -> str:
        shown = [name for name in (*SHOWN_METRICS, *self.spec.objective.shown_metrics) if prefix + name in line]
        if "cross_entropy" in shown and math.isclose(
            line[f"{prefix}cross_entropy"], line[f"{prefix}loss"], rel_tol=1e-5
        ):
            shown.remove("cross_entropy")  # without weights, the two are one figure
        return "  ".join(f"{prefix}{name} {line[prefix + name]:.4f}".replace("_", " ") for name in shown)

    def _diverged(self) -> LoraKitError:
        return LoraKitError(
            f"Stopped at step {self.state.step:,}: {self._bad_steps} steps in a row had a loss or gradient that is not "
            f"finite. Any earlier checkpoint in {self.folder.path} is intact. Lower --lr, or use --dtype bf16 or fp32."
        )


def _signed(line: dict[str, Any], name: str, goal: str) -> float:
    """A held-out metric, negated if more is better."""
    return line.get(f"eval_{name}", math.nan) * (-1 if goal == "max" else 1)


class InterruptedRunError(LoraKitError):
    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message, code="stopped")
        self.exit_code = 128 + signal_number


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Yield the list of signals received. A second Ctrl-C stops at once."""
    received: list[int] = []

    def note(number: int, _: Any) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)
        with contextlib.suppress(RuntimeError):  # it came while something else was being printed
            log.warning(f"{signal.Signals(number).name}: the run will be saved and stopped after this step.")

    numbers = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup means to carry on
        numbers.append(signal.SIGHUP)
    numbers *= threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
