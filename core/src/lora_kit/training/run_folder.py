"""A run's folder: who may write to it, whether it can be resumed, and the files at its top."""

import contextlib
import json
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import tomli_w
from filelock import FileLock, Timeout

from lora_kit.adapters import RECORD, saving
from lora_kit.common import LoraKitError, log, name_some, write_text
from lora_kit.common.files import numbered, remove, remove_partial_writes
from lora_kit.processes import lead
from lora_kit.settings import CONFIG_VERSION, RUN_CONFIG, RUN_MARK, TrainSettings, flag
from lora_kit.sources.identity import config_changes
from lora_kit.training.checkpoints import Checkpoints, RunState
from lora_kit.training.schedule import Schedule

METRICS, CONFIG, CARD, CURVE, BEST = "metrics.jsonl", RUN_CONFIG, "README.md", "loss.png", "best"
PLAN_FIELDS = ("rank", "alpha", "dropout", "targets", "layers")  # kept to say how a plan has changed
ROUNDS = "self-play.json"  # the state of any run in rounds, under the name that format version 1 gave it
_LOCK, _NEXT = ".lock", ".next-adapter"
ONE_OFF = ("resume", "overwrite", "dry_run", "parallel", "tp_size")  # of one start of a run, so never recorded
_RUN_FILES = (*saving.FILES, METRICS, CONFIG, CARD, CURVE, BEST, "checkpoints", "tensorboard", "wandb")


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().resolve()
        self.checkpoints = Checkpoints(self.path)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """The system drops the lock when its process dies, however it dies."""
        lock = FileLock(self.path / _LOCK)
        lead(lambda: self._acquire(lock))
        try:
            yield
        finally:
            lock.release()

    def _acquire(self, lock: FileLock) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=False)
        except Timeout:
            raise LoraKitError(f"Another run is using {self.path}. Wait for it, or choose another --output.") from None
        except OSError as error:
            raise LoraKitError(f"Cannot write to {self.path}: {error}. Choose another --output.") from error

    def check_vacancy(self, settings: TrainSettings) -> None:
        """Raise unless the folder is free, or holds a run to resume or replace. Other tools use the same file names."""
        found = [name for name in _RUN_FILES if (self.path / name).exists()]
        if (self.path / "config.json").exists():
            raise LoraKitError(f"{self.path} holds a model. Choose another --output, to leave it as it is.")
        is_run = (self.path / RUN_MARK).exists() or {RECORD, METRICS} <= set(found)
        if found and not is_run and not (settings.overwrite and set(found) <= set(saving.FILES)):
            raise LoraKitError(
                f"{self.path} holds {name_some(found)}, which a run would replace. Choose another --output."
            )
        if found and not settings.overwrite and not settings.resume:
            raise LoraKitError(
                f"{self.path} already holds a run. Use --resume to continue it, --overwrite to replace it, or another "
                "--output."
            )

    def check_outside(self, needed: str, what: str) -> None:
        """A run replaces what is in its folder, so nothing that resuming needs may be there."""
        if Path(needed).exists() and Path(needed).resolve().is_relative_to(self.path):
            raise LoraKitError(
                f"The {what} lies in {self.path}, which this run would replace. Choose another --output or, to "
                f"continue the run that is there, use --config {self.path / CONFIG} --resume."
            )

    def write_config(self, config: Mapping[str, Any]) -> None:
        """The first thing that a run writes. It marks the folder as a run's."""
        write_text(self.path / RUN_MARK, "")
        kept = {name: value for name, value in config.items() if value is not None and name not in ONE_OFF}
        write_text(self.path / CONFIG, tomli_w.dumps({"format_version": CONFIG_VERSION, **kept}))

    def clear(self) -> None:
        """Delete what an earlier run wrote, and nothing else. A kill here leaves a run that starts afresh."""
        adapters = [folder / name for folder in (self.path, self.path / BEST) for name in saving.FILES]
        rounds = numbered(self.path, "round").values() if (self.path / ROUNDS).exists() else []
        others = [self.path / name for name in (ROUNDS, CARD, CURVE, "tensorboard")]
        for path in (*adapters, *numbered(self.checkpoints.folder, "step").values(), *rounds, *others):
            remove(path)
        with contextlib.suppress(OSError):  # absent, or holding the user's own files
            (self.path / BEST).rmdir()

    def starting_state(self, schedule: Schedule, fixed: dict[str, Any]) -> RunState:
        """Where this run begins. Changes nothing on disk."""
        self.check_vacancy(schedule.settings)
        state = self.checkpoints.latest() if schedule.settings.resume else None
        if state is None:
            if schedule.settings.resume and (self.path / saving.WEIGHTS).exists():
                raise LoraKitError(
                    f"{self.path} has an adapter but no checkpoint to resume from. "
                    f"Continue from it in another folder, with --adapter {self.path}."
                )
            if schedule.settings.resume:
                log.info(f"{self.path} has no checkpoint yet. Starting afresh.")
            return RunState(total_examples=schedule.total_examples, fixed=fixed)
        steps = math.ceil(state.total_examples / state.fixed["batch_size"])
        extends = state.examples_seen == state.total_examples < schedule.total_examples
        keeps_length = extends or schedule.total_examples == state.total_examples
        length = f"--steps or --epochs made {steps:,} steps, now {schedule.steps:,} (only a finished run extends)"
        self.check_unchanged(state.fixed, fixed, [] if keeps_length else [length])
        if schedule.total_examples > state.total_examples:
            log.warning(f"Extending the finished run from step {state.step:,}. It follows a new schedule: {schedule}.")
        else:
            log.warning(f"Resuming after step {state.step:,} of {schedule.steps:,}.")
        return state.model_copy(update={"total_examples": schedule.total_examples})

    def check_unchanged(self, stored: Mapping[str, Any], fixed: Mapping[str, Any], other_changes: list[str]) -> None:
        """Refuse to resume if anything that decides the result differs from what was stored."""
        if (kind := stored.get("objective", fixed["objective"])) != fixed["objective"]:
            raise LoraKitError(
                f"Cannot resume {self.path}: its objective was {kind}, not {fixed['objective']}. Use the command that "
                f"{self.path / CONFIG} names, or another --output."
            )
        hashed = {
            "model": "the base model",
            "adapter": "the starting adapter",
            "plan": "the adapter plan",
            "vocabulary": "the tokenizer",
            "config": "the base model's config",
            "reference_adapter": "the reference adapter",
            "data": "the data (--data)",
            "eval_data": "the held-out data (--eval-data)",
        }
        # An option that the checkpoint does not know was added by a later version.
        spelling = PLAN_FIELDS if fixed["plan"] == stored.get("plan") else ()  # one plan can be spelt in several ways
        changed = [
            f"{hashed[name]} is different" if name in hashed else f"{flag(name)} was {before}, now {fixed.get(name)}"
            for name, before in stored.items()
            if name not in spelling
            and fixed.get(name) != before
            and (name != "config" or config_changes(before, fixed[name]))
        ]
        if changed := changed + other_changes:
            raise LoraKitError(
                f"Cannot resume {self.path}, since the result would change: {'; '.join(changed)}. Resume as it "
                f"began (--config {self.path / CONFIG}, or the same program), or continue in another folder with "
                f"--adapter {self.path}."
            )

    def begin(self, state: RunState, config: Mapping[str, Any]) -> None:
        """Drop whatever is not part of the run so far, and write its config."""
        for folder in (self.path, self.checkpoints.folder):
            remove_partial_writes(folder)
        self.write_config(config)
        if not state.step:
            self.clear()
        self.write_metrics([line for line in self.metrics() if line["step"] <= state.step])

    def write_metrics(self, lines: Sequence[Mapping[str, Any]]) -> None:
        write_text(self.path / METRICS, "".join(json.dumps(line) + "\n" for line in lines))

    def metrics(self) -> Iterator[dict[str, Any]]:
        with contextlib.suppress(FileNotFoundError), (self.path / METRICS).open("rb") as file:
            for line in file:
                with contextlib.suppress(ValueError):  # a kill can cut the last line short
                    yield json.loads(line)

    def log(self, line: Mapping[str, Any]) -> None:
        plain = {key: value.tolist() if hasattr(value, "tolist") else value for key, value in line.items()}
        valid = {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in plain.items()}
        try:
            with (self.path / METRICS).open("a") as file:
                file.write(json.dumps(valid, default=str) + "\n")
        except OSError as error:
            raise LoraKitError(
                f"Cannot write {self.path / METRICS}: {error}. Free some space, then --resume."
            ) from error

    def publish(self, save_adapter: Callable[[Path], None], best: bool = False) -> None:
        """Put an adapter at the top, or in best/, among any other files there.

        Its record goes before its weights, so a kill between the two fails the checksum until the run resumes.
        """
        target = self.path / BEST if best else self.path
        remove(self.path / _NEXT)
        save_adapter(self.path / _NEXT)
        target.mkdir(exist_ok=True)
        for name in saving.FILES:
            (self.path / _NEXT / name).replace(target / name)
        remove(self.path / _NEXT)
