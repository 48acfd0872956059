"""A run's folder: who may write to it, and the files at its top."""

import contextlib
import json
import math
import os
import tomllib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import tomli_w

from lora_kit.adapters import saving
from lora_kit.common import LoraKitError, OutputFolder, log, staged_file
from lora_kit.common.metrics import METRICS, metric_lines, read_metrics, step_of
from lora_kit.common.outputs import check_name, srun_advice
from lora_kit.processes import on_main_process
from lora_kit.settings import CONFIG_VERSION, RUN_CONFIG, RUN_MARK, TrainSettings
from lora_kit.training.checkpoints import Checkpoints, RunState
from lora_kit.training.legacy import ROUNDS, unrecorded_run

CONFIG, BEST = RUN_CONFIG, "best"
ROUND_MARK = ".lora-kit-round"
ONE_OFF = ("resume", "overwrite", "dry_run", "parallel", "tp_size")  # of one start of a run, so never recorded
_ADAPTERS = (*saving.FILES, *(f"{BEST}/{name}" for name in saving.FILES))


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.files = OutputFolder(path, "run", unrecorded_run)
        self.path, self.checkpoints = self.files.path, Checkpoints(self.files)

    @property
    def is_round(self) -> bool:
        return (self.path / ROUND_MARK).exists()

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            on_main_process(lambda: stack.enter_context(self.files.locked()))
            yield

    def check_vacancy(self, settings: TrainSettings, reports: Sequence[str]) -> None:
        """Raise unless the folder is free, or holds a run to resume or replace. Other tools use the same file names."""
        if (self.path / "config.json").exists():
            raise LoraKitError(f"{self.path} holds a model. Choose another --output, to leave it as it is.")
        is_run = self.is_round or any(name not in _ADAPTERS for name in self.files.recorded())
        self.files.check([*_ADAPTERS, ROUNDS, *([] if is_run else [METRICS, CONFIG, *reports, "checkpoints"])])
        if self.files.recorded() and not settings.overwrite and not settings.resume:
            raise LoraKitError(
                f"{self.path} already holds a run. Use --resume to continue it, --overwrite to replace it, or another "
                f"--output.{srun_advice()}"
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
        self.write_reports({CONFIG: text})

    def write_reports(self, files: Mapping[str, str | bytes]) -> None:
        """Files that are only for people to read. One that they have edited stays, with a notice."""
        for name, content in files.items():
            if (self.path / name).exists() and not self.files.owns(name):
                log.warning(f"{self.path / name} was edited, so it is left as it is.")
                continue
            subfolder, _, leaf = name.rpartition("/")
            with self.files.staged(subfolder) as staging:
                (staging / leaf).write_bytes(
                    content if isinstance(content, bytes) else content.encode(errors="replace")
                )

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

    def begin(self, state: RunState, config: Mapping[str, Any]) -> None:
        """Drop whatever is not part of the run so far, and write its config."""
        self.write_config(config, is_new=not state.step)
        if state.step:
            self.write_metrics([line for line in self.metrics() if line["step"] <= state.step])
        else:
            self.clear(keep=(CONFIG, RUN_MARK))

    def metrics(self) -> list[dict[str, Any]]:
        return read_metrics(self.path)

    def write_metrics(self, lines: Sequence[Mapping[str, Any]]) -> None:
        """Replace the lines that are steps. The file keeps growing, so it is ours by the line, not by a hash."""
        others = [line for line in metric_lines(self.path) if not step_of(line) and not _is_cut_short(line)]
        if others:
            log.warning(
                f"{self.path / METRICS} has {len(others):,} lines that are not steps. They are kept, and ignored."
            )
        with staged_file(self.path / METRICS) as staging:
            staging.write_bytes(b"".join(line + b"\n" for line in (*others, *(json.dumps(x).encode() for x in lines))))
        if not others and not lines:
            (self.path / METRICS).unlink()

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

    def publish(self, save_adapter: Callable[[Path], None], files: Mapping[str, str], best: bool = False) -> None:
        """Put an adapter and its further `files` at the top, or in best/, among any other files there.

        Its record goes before its weights, so a kill between the two fails the checksum until the run resumes.
        """
        with self.files.staged(BEST if best else "", last=saving.WEIGHTS) as staging:
            save_adapter(staging)
            for name, text in files.items():
                (staging / name).write_text(text, encoding="utf-8")


def _is_cut_short(line: bytes) -> bool:
    """As a kill leaves the last line."""
    return line.startswith(b'{"step": '[: len(line)]) and not line.rstrip().endswith(b"}")


def _says_only(config: Path, values: Mapping[str, Any]) -> bool:
    with contextlib.suppress(ValueError):
        return tomllib.loads(config.read_text("utf-8-sig")).items() <= values.items()
    return False
