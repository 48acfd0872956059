"""`train`: checks all that it can before loading weights, then runs the loop."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lora_kit.common.errors import LoraKitError
from lora_kit.common.progress import log
from lora_kit.common.ranks import is_leader
from lora_kit.data.reading.locations import Data
from lora_kit.model.model import Model
from lora_kit.objectives import Objective
from lora_kit.processes.collectives import agree, lead, together
from lora_kit.training import reports
from lora_kit.training.checkpoints import RunState
from lora_kit.training.description import fixed_facts, training_record, whole_config
from lora_kit.training.loop import Callback, Loop, check_callbacks
from lora_kit.training.memory import Workload, check_fit
from lora_kit.training.run_folder import CARD, RunFolder
from lora_kit.training.setup import Setup
from lora_kit.training.trackers import trackers


@dataclass(frozen=True, kw_only=True)
class TrainResult:
    """A dry run has no model and no metrics."""

    output: Path
    examples: int
    steps: int
    trainable_parameters: int
    estimated_memory: dict[str, float]
    """Bytes at the peak, by what they hold."""
    model: Model | None = None
    metrics: list[dict[str, Any]] = field(default_factory=list)
    """The lines of metrics.jsonl."""


@together()
def train(
    model: Model | str | os.PathLike[str],
    data: Data,
    output: str | os.PathLike[str],
    *,
    eval_data: Data | None = None,
    objective: Objective | None = None,
    callbacks: Sequence[Callback] = (),
    **options: Any,
) -> TrainResult:
    """Train an adapter, and keep the run in the folder `output`.

    `model` is a loaded model, or anything that `load` takes. Its active adapter is trained; if it has none, one is
    added. `data` is files, folders or Hub data sets, or a sequence of the objective's own examples.
    `options` are those of `lora-kit train`, by their config-file names.
    """
    check_callbacks(callbacks)
    folder = RunFolder(output)
    setup = Setup(model, data, eval_data, folder, objective, options)
    workload = setup.workload()
    _check_before_loading(setup, workload)
    result = TrainResult(
        output=folder.path,
        examples=len(setup.examples),
        steps=setup.schedule.steps,
        trainable_parameters=setup.layout.parameter_count(setup.model.sites),
        estimated_memory=workload.parts(),
    )
    if setup.settings.dry_run:
        if setup.settings.resume and setup.model.source.is_downloaded:
            _starting_state(setup)
        return result
    with folder.locked():
        state = _starting_state(setup)
        setup.load()
        log.info(
            f"Training {result.trainable_parameters:,} parameters on {result.examples:,} examples: {setup.schedule}."
        )
        _run(setup, state, callbacks)
    return replace(result, model=setup.model, metrics=lead(lambda: list(folder.metrics())))


def _check_before_loading(setup: Setup, workload: Workload) -> None:
    if setup.model_spec and not setup.settings.skip_memory_check:
        try:
            check_fit(workload, setup.model_spec.devices)
        except LoraKitError as error:
            if not setup.settings.dry_run:
                raise
            log.warning(str(error))
    model, stored = setup.model, setup.starting_adapter
    if stored and stored.record and model.source.is_downloaded and not model.settings.allow_different_base:
        model.verify_base(stored, allow_different_base=False)


def _starting_state(setup: Setup) -> RunState:
    fixed = fixed_facts(setup)
    agree(fixed)
    return lead(lambda: setup.folder.starting_state(setup.schedule, fixed))


def _run(setup: Setup, state: RunState, callbacks: Sequence[Callback]) -> None:
    model, folder, config, first_step = setup.model, setup.folder, whole_config(setup), state.step
    notes = model.notes[model.active_adapter]
    notes.run = folder.path, state.fixed["adapter"]
    notes.decoding = notes.decoding | setup.objective.decoding(setup.examples)
    notes.training = training_record(setup, config)
    lead(lambda: folder.begin(state, config))
    report_to = setup.settings.report_to if is_leader() else ()
    with trackers(report_to, folder.path, config, state.step) as tracking:
        every = [*callbacks, *tracking]
        Loop(model, setup.objective, setup.examples, setup.held_out, setup.schedule, folder, state, every).run()
    if is_leader() and (state.step > first_step or not (folder.path / CARD).exists()):
        reports.write_reports(folder, model)
