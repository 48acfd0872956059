"""A run's folder: who may write to it, whether it can be resumed, and the files at its top."""

import contextlib
import json
import math
import os
import tomllib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import tomli_w

from lora_kit.adapters import RECORD, read_record, saving
from lora_kit.adapters.card import CARD
from lora_kit.adapters.record import checksum
from lora_kit.common import LoraKitError, OutputFolder, digest, file_digest, log, staged_file
from lora_kit.common.files import numbered
from lora_kit.common.outputs import check_name
from lora_kit.processes import lead
from lora_kit.settings import CONFIG_VERSION, RUN_CONFIG, RUN_MARK, SplitSettings, TrainSettings, flag
from lora_kit.sources.identity import config_changes
from lora_kit.training.checkpoints import Checkpoints, RunState, unrecorded_checkpoints
from lora_kit.training.curves import METRICS, step_of
from lora_kit.training.schedule import Schedule

CONFIG, CURVE, BEST = RUN_CONFIG, "loss.png", "best"
PLAN_FIELDS = ("rank", "alpha", "dropout", "targets", "layers")  # kept to say how a plan has changed
ROUNDS = "self-play.json"  # the state of any run in rounds, under the name that format version 1 gave it
ROUND_MARK = ".lora-kit-round"
ONE_OFF = ("resume", "overwrite", "dry_run", "parallel", "tp_size")  # of one start of a run, so never recorded
_ADAPTERS = (*saving.FILES, *(f"{BEST}/{name}" for name in saving.FILES))
_READING_ADVICE = (
    " If the files are unchanged and an earlier lora-kit began the run, --legacy-reading reads their rows as 0.1.0 "
    "did, and --encoding windows-1252 a file that it took for that."
)
_SEAL = "\n<!-- lora-kit rewrites this file unless it is edited: "  # of the first release's model cards


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.files = OutputFolder(path, "run", _unrecorded_run)
        self.path, self.checkpoints = self.files.path, Checkpoints(self.files)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            lead(lambda: stack.enter_context(self.files.locked()))
            yield

    def check_vacancy(self, settings: TrainSettings) -> None:
        """Raise unless the folder is free, or holds a run to resume or replace. Other tools use the same file names."""
        if (self.path / "config.json").exists():
            raise LoraKitError(f"{self.path} holds a model. Choose another --output, to leave it as it is.")
        is_run = (self.path / ROUND_MARK).exists() or any(name not in _ADAPTERS for name in self.files.recorded())
        self.files.check([*_ADAPTERS, ROUNDS, *([] if is_run else [METRICS, CONFIG, CARD, CURVE, "checkpoints"])])
        if self.files.recorded() and not settings.overwrite and not settings.resume:
            raise LoraKitError(
                f"{self.path} already holds a run. Use --resume to continue it, --overwrite to replace it, or another "
                "--output."
            )

    def check_replaceable(self) -> None:
        """Raise if `clear` would leave something in the way of a run with other options."""
        self.files.check([*_ADAPTERS, CONFIG])

    def rounds(self) -> list[int]:
        """The numbers of the rounds that this run began."""
        return sorted({int(name.partition("/")[0].removeprefix("round-")) for name in self.files.recorded("round-")})

    def recorded_settings(self) -> dict[str, Any]:
        """Those of the last checkpoint, which in a run of rounds is a round's."""
        folders = [self, *(RunFolder(self.path / f"round-{number}") for number in reversed(self.rounds()))]
        return next(filter(None, (each.checkpoints.recorded_settings() for each in folders)), {})

    def config(self) -> dict[str, Any]:
        """The run's, or if its file cannot be read, the settings of its last checkpoint."""
        with contextlib.suppress(OSError, ValueError):
            return tomllib.loads((self.path / CONFIG).read_text("utf-8-sig"))
        return self.recorded_settings()

    def write_config(self, config: Mapping[str, Any], is_new: bool = False) -> None:
        """The first thing that a run writes. A config that the user edited stays, if it can still describe the run."""
        kept = {name: value for name, value in config.items() if value is not None and name not in ONE_OFF}
        text, path = tomli_w.dumps({"format_version": CONFIG_VERSION, **kept}), self.path / CONFIG
        check_name(next((line for line in text.splitlines() if not line.isprintable()), ""))
        if is_new and path.exists() and not _says_only(path, tomllib.loads(text)):
            self.files.check([CONFIG])
        self.files.write_text(RUN_MARK, "")
        if self.may_write(CONFIG):
            self.files.write_text(CONFIG, text)

    def may_write(self, name: str) -> bool:
        """For a file that is only for people to read: False, with a notice, if one of them has edited it."""
        if is_edited := (self.path / name).exists() and not self.files.owns(name):
            log.warning(f"{self.path / name} was edited, so it is left as it is.")
        return not is_edited

    def clear(self, keep: Sequence[str] = ()) -> None:
        """Delete what an earlier run wrote. A kill here leaves a run that starts afresh."""
        self.files.delete(_ADAPTERS)
        self.checkpoints.prune(RunState(), keep=0)
        for earlier in (RunFolder(self.path / f"round-{number}") for number in self.rounds()):
            with earlier.files.locked():
                earlier.clear()
                earlier.files.forget()
        self.files.delete(name for name in self.files.recorded() if name not in keep)
        self.write_metrics([])

    def starting_state(self, schedule: Schedule, fixed: dict[str, Any], defaults: Mapping[str, Any]) -> RunState:
        """Where this run begins. Changes nothing on disk.

        An option that the checkpoint lacks is newer than it, and the option's default is what was done before.
        """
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
        before = {name: value for name, value in defaults.items() if name in fixed} | state.fixed
        self.check_unchanged(before, fixed, [] if keeps_length else [length])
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
        spelling = PLAN_FIELDS if fixed["plan"] == stored.get("plan") else ()  # one plan can be spelt in several ways
        changed = [
            f"{hashed[name]} is different" if name in hashed else f"{flag(name)} was {before}, now {fixed.get(name)}"
            for name, before in stored.items()
            if name not in spelling
            and fixed.get(name) != before
            and (name != "config" or config_changes(before, fixed[name]))
        ]
        if changed := changed + other_changes:
            differing = {name for name, before in stored.items() if fixed.get(name) != before}
            is_read_anew = bool(differing & {"data", "eval_data"}) and differing.isdisjoint(SplitSettings.options())
            raise LoraKitError(
                f"Cannot resume {self.path}, since the result would change: {'; '.join(changed)}. Resume as it "
                f"began (--config {self.path / CONFIG}, or the same program), or continue in another folder with "
                f"--adapter {self.path}." + _READING_ADVICE * is_read_anew
            )

    def begin(self, state: RunState, config: Mapping[str, Any]) -> None:
        """Drop whatever is not part of the run so far, and write its config."""
        self.write_config(config, is_new=not state.step)
        if state.step:
            self.write_metrics([line for line in self.metrics() if line["step"] <= state.step])
        else:
            self.clear(keep=(CONFIG, RUN_MARK))

    def metrics(self) -> Iterator[dict[str, Any]]:
        return filter(None, map(step_of, self._metric_lines()))

    def write_metrics(self, lines: Sequence[Mapping[str, Any]]) -> None:
        """Replace the lines that are steps. The file keeps growing, so it is ours by the line, not by a hash."""
        others = [line for line in self._metric_lines() if not step_of(line) and not _is_cut_short(line)]
        if others:
            log.warning(
                f"{self.path / METRICS} has {len(others):,} lines that are not steps. They are kept, and ignored."
            )
        with staged_file(self.path / METRICS) as staging:
            staging.write_bytes(b"".join(line + b"\n" for line in (*others, *(json.dumps(x).encode() for x in lines))))
        if not others and not lines:
            (self.path / METRICS).unlink()

    def _metric_lines(self) -> list[bytes]:
        return (self.path / METRICS).read_bytes().splitlines() if (self.path / METRICS).exists() else []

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
        with self.files.staged(BEST if best else "", last=saving.WEIGHTS) as staging:
            save_adapter(staging)


def _is_cut_short(line: bytes) -> bool:
    """As a kill leaves the last line."""
    return line.startswith(b'{"step": '[: len(line)]) and not line.rstrip().endswith(b"}")


def _says_only(config: Path, values: Mapping[str, Any]) -> bool:
    with contextlib.suppress(ValueError):
        return tomllib.loads(config.read_text("utf-8-sig")).items() <= values.items()
    return False


def _unrecorded_run(folder: Path) -> Iterator[Path]:
    """The files of a run with no record, as far as their own checksums and the run's marker vouch for them."""
    saved = unrecorded_checkpoints(folder)
    yield from saved
    for adapter in (folder, folder / BEST):
        with contextlib.suppress(LoraKitError, OSError):
            record, weights = read_record(adapter), adapter / saving.WEIGHTS
            if record and (record.checksum == checksum(weights) or file_digest(weights) in saved.values()):
                yield from (adapter / name for name in saving.FILES)
    if not (folder / RUN_MARK).exists() and not ((folder / RECORD).exists() and (folder / METRICS).exists()):
        return
    yield from (folder / name for name in (RUN_MARK, CURVE, ROUNDS))
    yield from (path for path in folder.glob(".lock") if not path.stat().st_size)
    with contextlib.suppress(OSError, ValueError):  # a comment, or another layout, shows an edit
        text = (folder / CONFIG).read_text("utf-8")
        yield from [folder / CONFIG] * (tomli_w.dumps(tomllib.loads(text)) == text)
    with contextlib.suppress(OSError):
        card, _, seal = (folder / CARD).read_text("utf-8", "replace").rpartition(_SEAL)
        yield from [folder / CARD] * (seal == f"{digest(card)[:8]} -->\n")
    with contextlib.suppress(OSError, ValueError, TypeError):
        rounds = tomllib.loads((folder / CONFIG).read_text("utf-8")).get("rounds", 0) * (folder / ROUNDS).exists()
        for number, path in numbered(folder, "round").items():
            yield from (path / name for name in ("generations.jsonl", "held-out-generations.jsonl") if number <= rounds)
