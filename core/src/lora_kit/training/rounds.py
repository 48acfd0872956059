"""Runs that alternate between making data and training on it. Each round is a run of its own, in round-N."""

import contextlib
import functools
import json
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import NoneType
from typing import Any

from lora_kit.common import LoraKitError, OutputFolder, log, read_json
from lora_kit.common.files import numbered
from lora_kit.data.reading import Reader
from lora_kit.model import Model
from lora_kit.objectives import Mean, Objective, Step
from lora_kit.processes import is_leader, lead
from lora_kit.settings import ReadSettings, SplitSettings
from lora_kit.training import reports
from lora_kit.training.callbacks import Callback
from lora_kit.training.checkpoints import RunState
from lora_kit.training.description import fixed_facts, whole_config
from lora_kit.training.run_folder import CONFIG, ROUND_MARK, ROUNDS, RunFolder
from lora_kit.training.spec import RunSpec, last_runs

_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Round:
    """One round of a `Rounds` objective."""

    number: int
    """Counted from 1."""
    folder: Path
    sources: dict[str, list[str]]
    """The user's `data` and any `eval_data`, to be read with `reading`."""
    reading: ReadSettings
    options: dict[str, Any]
    """For this round's `train`: the user's options and callbacks, its own `seed`, and whether to `resume`."""
    _files: OutputFolder

    @contextlib.contextmanager
    def json_lines(self, name: str) -> Iterator[Callable[[Mapping[str, Any]], object]]:
        """Yield a function that writes a row to this file in the round's folder, which appears when it is whole."""
        if not is_leader():
            yield lambda _: None
            return
        with self._files.staged(self.folder.name) as staging, (staging / name).open("w", encoding="utf-8") as file:
            yield lambda row: file.write(json.dumps(row, ensure_ascii=False) + "\n")


class Rounds(Objective):
    """An objective that alternates making data and training on it. Its own examples serve only to estimate memory."""

    rounds: int
    example_type = NoneType  # a round makes its examples from rows

    @abstractmethod
    def train_round(self, model: Model, current: Round) -> Any:
        """Make the round's data, unless its folder has it, and return the result of `train` on it in that folder."""

    def run(self, model: Model, step: Step) -> Mapping[str, Mean]:
        raise NotImplementedError("each round has an objective of its own")


def run_rounds(spec: RunSpec, objective: Rounds, callbacks: Sequence[Callback]) -> Model:
    folder, settings, config = spec.folder, spec.settings, whole_config(spec)
    sources = {name: files for name, files in spec.sources.items() if files}
    fixed = fixed_facts(spec) | settings.model_dump(include={"steps", "epochs"})
    fixed |= spec.data_settings.model_dump(mode="json", exclude={"skip_bad_rows"})
    fixed |= {name: Reader(files, spec.data_settings).fingerprint() for name, files in sources.items()}
    if not spec.is_start_known:  # a model in memory has trained on since
        del fixed["adapter"]
    lead(
        lambda: _begin(
            folder, settings.resume, objective.rounds, fixed, config, model_defaults=spec.model.backbone.defaults
        )
    )
    model, metrics = spec.load(), list[dict[str, Any]]()
    if spec.is_start_known:
        last_runs[model.notes[model.active_adapter]] = folder.path, spec.start_digest
    # A round reads the data that it made, not the user's files.
    options = {name: value for name, value in spec.data_settings.given().items() if name not in ReadSettings.options()}
    options |= settings.given() | {"callbacks": callbacks, "overwrite": False, **dict.fromkeys(SplitSettings.options())}
    for number in range(1, objective.rounds + 1):
        log.info(f"Round {number} of {objective.rounds}.")
        path = folder.path / f"round-{number}"
        own = options | {"seed": settings.seed + number, "resume": lead((path / CONFIG).exists)}
        current = Round(
            number=number, folder=path, sources=sources, reading=spec.data_settings, options=own, _files=folder.files
        )
        if not lead((path / ROUND_MARK).exists):
            lead(functools.partial(folder.files.write_text, f"{path.name}/{ROUND_MARK}", ""))
        run = objective.train_round(model, current)
        metrics += [line | {"step": len(metrics) + line["step"], "round": number} for line in run.metrics]
        if is_leader() and number == 1:
            folder.write_config(config)  # a resumed run's, now that the round has accepted its adapter
        if is_leader() and not (
            number + 1 in folder.rounds() and (path.with_name(f"round-{number + 1}") / CONFIG).exists()
        ):
            folder.write_metrics(metrics)
            folder.publish(lambda path: model.save_adapter(path, dtype=settings.save_dtype))
        if len(run.metrics) < run.steps:  # a callback or --patience ended it
            break
    lead(lambda: reports.write_reports(folder))
    return model


def _begin(
    folder: RunFolder,
    resume: bool,
    rounds: int,
    fixed: dict[str, Any],
    config: Mapping[str, Any],
    model_defaults: Mapping[str, Any],
) -> None:
    """Check that the folder's run can be resumed, or clear it."""
    state, begun = folder.path / ROUNDS, folder.rounds()
    folder.files.check(
        f"round-{number}" for number in numbered(folder.path, "round") if number <= rounds and number not in begun
    )
    if resume and state.exists():
        if (stored := read_json(state)).get("version") != _VERSION:
            raise LoraKitError(f"{state} has format version {stored.get('version')}. Upgrade lora-kit.")
        has_more = rounds + 1 in begun
        # The first release stored these before it applied them. Each round checks them too.
        before = {name: value for name, value in stored["fixed"].items() if name not in model_defaults}
        before = {name: value for name, value in before.items() if name != "adapter" or name in fixed}
        folder.check_unchanged(before, fixed, [f"--rounds was above {rounds}"] * has_more)
        # Earlier releases left the adapter to the first checkpoint. Before that, the data may be another adapter's.
        if "adapter" in stored["fixed"] or folder.recorded_settings():
            return
    if resume and any(folder.metrics()):
        raise LoraKitError(f"{folder.path} holds a run that has no rounds. Choose another --output.")
    folder.files.check(folder.files.recorded("round-"))  # or a new round would take the edited data for its own
    for earlier in (RunFolder(folder.path / f"round-{number}") for number in begun if number <= rounds):
        earlier.check_replaceable()  # now, and not when this round's turn comes and the old run is gone
    folder.begin(RunState(), config)
    folder.files.write_text(ROUNDS, json.dumps({"version": _VERSION, "fixed": fixed}, indent=2))
