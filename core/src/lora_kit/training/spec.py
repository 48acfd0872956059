"""Resolves a run's options, once, into a frozen description. All of it is checked before any weight is loaded."""

import os
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lora_kit.adapters import Layout, resolve_plan
from lora_kit.adapters.trained_prompts import TrainedPrompts
from lora_kit.common import LoraKitError, content_digest, log
from lora_kit.data.reading.locations import Data
from lora_kit.data.reading.splitting import as_recorded
from lora_kit.model import Model, ModelSpec, Notes, resolve
from lora_kit.model.prompts import Prompt
from lora_kit.model.stored_adapters import check_saveable
from lora_kit.objectives import Objective
from lora_kit.plugin.choices import make_objective, objective_of, objective_options
from lora_kit.processes import lead
from lora_kit.processes.collectives import agree
from lora_kit.processes.dims import ParallelDims
from lora_kit.settings import (
    FROM_PYTHON,
    ModelSettings,
    NoiseSettings,
    Plan,
    ReadSettings,
    Settings,
    TrainSettings,
    split_options,
)
from lora_kit.training.answering import Answering
from lora_kit.training.callbacks import check_trackers
from lora_kit.training.run_data import RunData
from lora_kit.training.run_folder import ROUND_MARK, RunFolder
from lora_kit.training.schedule import Schedule

last_runs: weakref.WeakKeyDictionary[Notes, tuple[Path, str | None]] = weakref.WeakKeyDictionary()
"""For each adapter in memory, the run that last trained it and that run's `start_digest`, so that it can resume."""


@dataclass(frozen=True, kw_only=True)
class RunSpec:
    model: Model  # on the meta device, unless the caller gave a loaded one
    model_spec: ModelSpec | None  # None if the caller did
    plan: Plan | None  # None if the run starts from a given adapter
    layout: Layout
    start_digest: str | None  # of that adapter
    objective: Objective
    objective_name: str
    objective_options: dict[str, Any]
    option_defaults: dict[str, Any]  # of the optimiser and the backbone's loss
    other_inputs: dict[str, Any]  # the objective's fingerprints
    command: str  # that repeats the run
    sources: dict[str, list[str]]  # of `data` and `eval_data`
    data_settings: ReadSettings
    examples: Sequence[Any]
    held_out: Sequence[Any] | None
    trained: TrainedPrompts  # of this run's data
    is_start_known: bool  # False if the adapter in memory has trained in this run already
    answering: Answering | None
    settings: TrainSettings
    schedule: Schedule
    folder: RunFolder

    def load(self) -> Model:
        """The model with its weights, and with the adapter that the run starts from."""
        name = self.objective.adapter_name
        model = self.model_spec.load(name) if self.model_spec else self.model
        if self.plan and not model.active_adapter:
            model.add_adapter(name, seed=self.settings.seed, **self.plan.given())
        model.notes[model.active_adapter]._trained |= self.trained
        self.objective.prepare(model)
        check_saveable(model)
        return model


def resolve_run(
    source: Model | str | os.PathLike[str],
    data: Data,
    eval_data: Data | None,
    folder: RunFolder,
    given: Objective | None,
    options: Mapping[str, Any],
) -> RunSpec:
    groups = ModelSettings, Plan, (given or Objective).data_options, objective_options(), TrainSettings
    loading, plan, reading, loss, settings = split_options(options, *groups)
    agree(settings.plain() | {"parallel": ParallelDims.of(source.settings if isinstance(source, Model) else loading)})
    lead(lambda: folder.check_vacancy(settings))
    if isinstance(source, Model):
        loading.refuse("the model is loaded already. Pass it to `load`")
        model, model_spec = source, None
    else:
        model_spec = resolve(source, loading, lambda: lead(folder.checkpoints.base_digest) if settings.resume else None)
        model = model_spec.meta_model((given or Objective).adapter_name)
    reading, settings = (group.with_defaults(model.backbone.defaults) for group in (reading, settings))
    # A run keeps its split, and the rows that an earlier stage held out stay so.
    begun = lead(folder.config) if settings.resume else {}
    settings = as_recorded(settings, begun or model.notes[model.active_adapter].training)
    check_trackers(settings.report_to)
    if given:
        loss.refuse("you gave an objective, which takes its own options, as in Supervised(NoiseSettings(...))")
        objective, name, command, own_options = given, type(given).__name__, vars(type(given)).get("command"), {}
    else:
        objective, loss = make_objective(model._installed, loss.given())
        name, command, own_options = objective_of(model._installed).name, "train", loss.model_dump(mode="json")
    sources = (given_data := RunData.of(data, eval_data, objective, settings)).sources
    inputs = {**objective.input_paths(), **(model_spec.inputs() if model_spec else {})}
    inputs |= {"data": sources["data"], "held-out data": sources["eval_data"]}
    is_round = lead((folder.path / ROUND_MARK).exists)
    # A round's data lies in its folder, and so may the inputs of a run that the first release began.
    lead(lambda: folder.files.check_outside(inputs, only_if_ours=settings.resume or is_round))
    last_folder, start_digest = last_runs.get(model.notes[model.active_adapter], (None, None))
    goes_on = bool(settings.resume and last_folder and folder.path in (last_folder, last_folder.parent))
    if last_folder and not goes_on and not is_round:
        log.warning(
            f"This run goes on from the adapter as {last_folder} left it. For a fresh one, as in a sweep, first call "
            f"model.remove_adapter({model.active_adapter!r}), and `load_adapter` if the runs share a starting adapter."
        )
    if not (settings.resume and last_folder == folder.path):
        stored = model_spec and model_spec.adapter
        start_digest = model.active_adapter and content_digest(stored.tensors if stored else model.adapter_tensors())
    layout = _layout(model, plan, is_fresh=not start_digest)
    examples = given_data.read("data", objective, model, reading, apart=bool(settings.mix))
    held_out = given_data.read("eval_data", objective, model, reading)
    sizes = tuple(map(len, examples.parts if settings.mix else [examples]))
    _check_watching(settings, held_out is not None)
    other_inputs = objective.check(model)
    trained = TrainedPrompts() if is_round else given_data.trained_prompts(objective, model, reading, settings)
    answering = None
    if settings.show_answers or settings.best == "exact-match":
        decoding, system = suited_decoding(model, objective, examples), objective.options().get("system")
        answering = Answering(model, sources, reading, settings, decoding, system, isinstance(examples[0], Prompt))
    earlier = TrainSettings().fixed() | ({"split_by": "row"} if settings.eval_split else {})  # before an option came
    is_repeatable = (model_spec or not start_digest) and not given_data.is_from_python
    return RunSpec(
        model=model,
        model_spec=model_spec,
        plan=None if start_digest else plan,
        layout=layout,
        start_digest=start_digest,
        objective=objective,
        objective_name=name,
        objective_options=own_options | objective.options(),
        option_defaults=earlier | NoiseSettings().model_dump() | ({} if given else _defaults(loss)),
        other_inputs=other_inputs,
        command=command if command and is_repeatable else FROM_PYTHON,
        sources=sources,
        data_settings=reading,
        examples=examples,
        held_out=held_out,
        trained=trained,
        is_start_known=not goes_on,
        answering=answering,
        settings=settings,
        schedule=Schedule(settings, sizes, objective.repeats),
        folder=folder,
    )


def suited_decoding(model: Model, objective: Objective, examples: Sequence[Any]) -> dict[str, Any]:
    """For the adapter's record. A later stage keeps the canvas, unless its answers need more."""
    suited = objective.decoding(examples)
    if "max_new_tokens" not in suited:
        return suited
    canvas = (model.notes[None].decoding | model.notes[model.active_adapter].decoding).get("max_new_tokens", 0)
    return suited | {"max_new_tokens": max(suited["max_new_tokens"], canvas)}


def _check_watching(settings: TrainSettings, has_held_out: bool) -> None:
    if not has_held_out and (settings.patience or settings.best != "auto"):
        raise LoraKitError("--patience and --best go by held-out data. Give --eval-data or --eval-split.")
    if settings.eval_every and not has_held_out and not settings.show_answers:
        log.warning("--eval-every has no effect without --eval-data or --eval-split.")
    if settings.extract and settings.best == "auto":
        log.warning("--extract has no effect without --best exact-match.")


def _defaults(settings: Settings) -> dict[str, Any]:
    return type(settings).model_construct().model_dump(mode="json")


def _layout(model: Model, plan: Plan, is_fresh: bool) -> Layout:
    if is_fresh:
        return resolve_plan(plan, model._sites)
    layout = model._adapters.layouts[model._adapters.named(None)]
    if plan.given() and not resolve_plan(plan, model._sites).is_like(layout):
        plan.refuse("the run continues from an adapter, which keeps its own plan. Leave it out")
    return layout
