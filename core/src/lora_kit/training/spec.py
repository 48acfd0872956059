"""Resolves a run's options, once, into a frozen description. All of it is checked before any weight is loaded."""

import collections
import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from lora_kit.adapters import AdapterLayout, Adapters, TrainedPrompts, resolve_plan
from lora_kit.common import LoraKitError, absolute, content_digest, log
from lora_kit.common.devices import dtype_name, free_memory
from lora_kit.data.reading.sources import Data
from lora_kit.layers import PackedModel
from lora_kit.layers.loading import placement
from lora_kit.model import Model
from lora_kit.model.adapter_files import check_saveable
from lora_kit.model.loading import ModelSpec, resolve
from lora_kit.model.records import usage_options
from lora_kit.model.stacked import add_fresh, stacked_layout
from lora_kit.objectives import Objective
from lora_kit.parts import ModelParts, parts_of
from lora_kit.plugin.choices import make_objective, objective_of
from lora_kit.processes import is_main_process, on_main_process
from lora_kit.processes.collectives import assert_same_on_all_ranks
from lora_kit.processes.dims import ParallelDims
from lora_kit.settings import (
    FROM_PYTHON,
    ModelSettings,
    NoiseSettings,
    Plan,
    ReadSettings,
    Settings,
    SplitSettings,
    TrainSettings,
)
from lora_kit.training.callbacks import Monitor, monitor_types
from lora_kit.training.encodings import advice_by_examples, advice_by_text
from lora_kit.training.run_data import RunData
from lora_kit.training.run_folder import ONE_OFF, RunFolder
from lora_kit.training.schedule import Schedule

_FULL_LR = 2e-5


@dataclass(frozen=True, kw_only=True)
class RunSpec:
    model: Model  # on the meta device, unless the caller gave a loaded one
    model_spec: ModelSpec | None  # None if the caller did
    plan: Plan | None  # None if the run starts from a given adapter
    layout: AdapterLayout
    start_digest: str | None  # of that adapter
    goes_on: bool  # with the run that last trained this adapter in memory
    whole_run: Path  # the folder, or that of the run of which it is a round
    objective: Objective
    objective_name: str
    objective_options: dict[str, Any]
    option_defaults: dict[str, Any]  # of the optimiser and the backbone's loss
    other_inputs: dict[str, Any]  # the objective's fingerprints
    command: str  # that repeats the run
    data: RunData
    data_settings: ReadSettings
    examples: Sequence[Any]
    held_out: Sequence[Any] | None
    trained: TrainedPrompts  # of this run's data
    monitors: list[Monitor]
    settings: TrainSettings
    schedule: Schedule
    folder: RunFolder

    @property
    def parts(self) -> ModelParts:
        return parts_of(self.model)

    def load(self) -> Model:
        """The model with its weights, and with the adapter that the run starts from."""
        name = self.objective.adapter_name
        model = self.model_spec.load(_loaded_name(self.objective)) if self.model_spec else self.model
        parts_of(model).network.kernels.before_training()
        if self.plan and not trained_adapter(parts_of(model).adapters, self.objective):
            if self.objective.stacks_adapter:
                add_fresh(parts_of(model), name, self.layout, self.settings.seed)
            else:
                model.add_adapter(name, seed=self.settings.seed, **self.plan.given())
        self.objective.prepare(model)
        check_saveable(parts_of(model), trained := trained_adapter(parts_of(model).adapters, self.objective))
        history = parts_of(model).adapters.histories[trained]
        history.prompts |= self.trained
        history.starts = (history.starts if self.goes_on else {}) | {self.folder.path: self.start_digest}
        history.run = self.whole_run
        return model

    def report(self) -> None:
        for monitor in self.monitors if is_main_process() else ():
            self.folder.write_reports(monitor.report(self.folder.metrics()))


def trained_adapter(adapters: Adapters, objective: Objective) -> str | None:
    """Its name, if the model has it."""
    if not objective.stacks_adapter:
        return adapters.active
    return objective.adapter_name if objective.adapter_name in adapters.stacked() else None


def _loaded_name(objective: Objective | None) -> str:
    return (objective if objective and not objective.stacks_adapter else Objective).adapter_name


class RunOptions(NamedTuple):
    loading: ModelSettings
    plan: Plan
    reading: ReadSettings
    loss: Settings
    settings: TrainSettings


def resolve_run(
    source: Model | str | os.PathLike[str],
    data: Data,
    eval_data: Data | None,
    folder: RunFolder,
    given: Objective | None,
    options: RunOptions,
) -> RunSpec:
    loading, plan, reading, loss, settings = options
    dims = ParallelDims.of(source.settings if isinstance(source, Model) else loading)
    assert_same_on_all_ranks(settings.plain() | {"parallel": dims})
    monitors = monitor_types(settings)
    on_main_process(lambda: folder.check_vacancy(settings, [name for each in monitors for name in each.reports]))
    if isinstance(source, Model):
        loading.refuse("the model is loaded already. Pass it to `load`")
        model, model_spec = source, None
    else:
        base = folder.checkpoints.base_digest
        model_spec = resolve(source, loading, lambda: on_main_process(base) if settings.resume else None)
        model = model_spec.meta_model(_loaded_name(given))
    adapters, installed = parts_of(model).adapters, parts_of(model).network.installed
    is_full = plan.full or (adapters.active and adapters.layouts[adapters.active].full)
    settings = settings.with_defaults({"lr": _FULL_LR} if is_full else {})
    if is_full and {settings.save_dtype, plan.adapter_dtype} & {"bfloat16", "float16"}:
        log.warning("Whole weights in 16 bits round away the small changes of a short run. Keep them in float32.")
    reading, settings = reading.with_defaults(model.backbone.defaults), settings.with_defaults(model.backbone.defaults)
    # A run keeps its split, and the rows that an earlier stage held out stay so.
    begun = on_main_process(folder.config) if settings.resume else {}
    settings = settings.as_recorded(begun or adapters.infos[adapters.active].training)
    if given:
        loss.refuse("you gave an objective, which takes its own options, as in Supervised(NoiseSettings(...))")
        objective, name, command, own_options = given, type(given).__name__, vars(type(given)).get("command"), {}
    else:
        objective, loss = make_objective(installed, loss.given())
        name, command, own_options = objective_of(installed).name, "train", loss.model_dump(mode="json")
    sources = (given_data := RunData.of(data, eval_data, objective, settings)).sources
    inputs = {**objective.input_paths(), **(model_spec.inputs() if model_spec else {})}
    inputs |= {"data": sources["data"], "held-out data": sources["eval_data"]}
    is_round = on_main_process(lambda: folder.is_round)
    # A round's data lies in its folder, and so may the inputs of a run that the first release began.
    on_main_process(lambda: folder.files.check_outside(inputs, only_if_ours=settings.resume or is_round))

    own = trained_adapter(adapters, objective)
    history, whole_run = adapters.histories[own], folder.path.parent if is_round else folder.path
    goes_on = history.run == whole_run and (settings.resume or is_round)
    if history.run and not goes_on:
        log.warning(
            f"This run goes on from the adapter as {history.run} left it. For a fresh one, as in a sweep, first call "
            f"model.remove_adapter({own!r}), and `load_adapter` if the runs share a starting adapter."
        )

    def digest_of(name: str | None) -> str | None:
        stored = model_spec and model_spec.adapter
        return name and content_digest(stored.tensors if stored else model.adapter_tensors(name))

    if goes_on and settings.resume and folder.path in history.starts:
        start_digest = history.starts[folder.path]
    else:
        start_digest = digest_of(own)
    layout = _layout(adapters, plan, own if start_digest else None, objective.stacks_adapter)
    beneath = {"adapter_beneath": digest_of(adapters.active)} if objective.stacks_adapter else {}

    def read(name: str) -> Any:
        examples_by = functools.partial(given_data.read, name, objective, model)
        try:
            return examples_by(reading)
        except LoraKitError as error:
            if error.code != "encoding" or not settings.resume:
                raise
            if state := folder.checkpoints.latest():
                advice = advice_by_examples(sources[name], reading, examples_by, state.fixed.get(name))
            else:
                advice = advice_by_text(sources[name], reading, folder.path)
            raise LoraKitError(f"{error}{advice}", code=error.code) from None

    examples, held_out = read("data"), read("eval_data")
    _check_watching(settings, held_out is not None)
    other_inputs, trained = objective.check(model) | beneath, TrainedPrompts()
    if not is_round:  # whose prompts are the whole run's
        earlier = adapters.trained_prompts(adapters.active)
        trained = given_data.trained_prompts(objective, model, earlier, reading, bool(settings.eval_split))
    watched = model, settings, objective, sources, reading, examples, suited_decoding(adapters, objective, examples)
    schedule = Schedule(settings, tuple(map(len, examples.parts if settings.mix else [examples])), objective.repeats)
    sizes = layout.trained_shapes(adapters.targets), schedule.total_examples, _device_shares(model, model_spec)
    # What was done before each option came.
    split: Any = {"eval_split": settings.eval_split}
    defaults = TrainSettings().fixed() | {"split_by": SplitSettings(**split).as_recorded(split).split_by}
    is_repeatable = (model_spec or not (start_digest or any(beneath.values()))) and not given_data.is_from_python
    return RunSpec(
        model=model,
        model_spec=model_spec,
        plan=None if start_digest else plan,
        layout=layout,
        start_digest=start_digest,
        goes_on=goes_on,
        whole_run=whole_run,
        objective=objective,
        objective_name=name,
        objective_options=own_options | objective.options(),
        option_defaults=defaults | NoiseSettings().model_dump() | ({} if given else _defaults(loss)),
        other_inputs=other_inputs,
        command=command if command and is_repeatable else FROM_PYTHON,
        data=given_data,
        data_settings=reading,
        examples=examples,
        held_out=held_out,
        trained=trained,
        monitors=[kind(*watched, folder.path, *sizes) for kind in monitors],
        settings=settings,
        schedule=schedule,
        folder=folder,
    )


def _device_shares(model: Model, to_load: ModelSpec | None) -> dict[torch.device, float]:
    module: Any = model.module
    sizes = collections.defaultdict[torch.device, float](float)
    if to_load and not (to_load.device_map and isinstance(module, PackedModel)):  # as transformers spreads them
        sizes |= {device: max(free_memory(device), 1) if to_load.devices[1:] else 1 for device in to_load.devices}
    else:
        device_of = to_load and placement(module, to_load.device_map, to_load.devices[0])
        for name, tensor in (*module.named_parameters(), *module.named_buffers()):
            sizes[device_of(name) if device_of else tensor.device] += tensor.nbytes
    return {device: size / sum(sizes.values()) for device, size in sizes.items() if size}


def suited_decoding(adapters: Adapters, objective: Objective, examples: Sequence[Any]) -> dict[str, Any]:
    """For the adapter's record. A later stage keeps the canvas, unless its answers need more."""
    suited = objective.decoding(examples)
    if "max_new_tokens" not in suited:
        return suited
    canvas = adapters.decoding(adapters.active).get("max_new_tokens", 0)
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


def _layout(adapters: Adapters, plan: Plan, start: str | None, stacks: bool) -> AdapterLayout:
    planned = stacked_layout if stacks else resolve_plan
    if start is None:
        return planned(plan, adapters.targets)
    layout = adapters.layouts[start]
    if plan.given() and not planned(plan, adapters.targets).is_like(layout):
        plan.refuse("the run continues from an adapter, which keeps its own plan. Leave it out")
    return layout


def whole_config(spec: RunSpec) -> dict[str, Any]:
    """Every option, so that `--config` with this file repeats the run."""
    model, given = spec.model, {"data": spec.data.sources["data"]} if spec.settings.eval_split else spec.data.sources
    config = {
        "command": spec.command,
        "model": model.source.name,
        **{name: [str(absolute(source)) for source in sources] for name, sources in given.items() if sources},
        "output": str(spec.folder.path),
        **model.settings.plain(),
        **usage_options(spec.parts),
        "backbone": model.backbone.name,
        "revision": model.source.revision,
        "dtype": dtype_name(model.dtype),
        "adapter": spec.model_spec and spec.model_spec.adapter and spec.model_spec.adapter.name,
        **spec.data_settings.plain(),
        **spec.objective_options,
        **spec.settings.plain(),
        **(_plan_config(spec.plan, spec.parts.network.targets.plan_defaults) if spec.plan else {}),
    }
    return {name: value for name, value in config.items() if value is not None}


def training_record(spec: RunSpec, config: Mapping[str, Any]) -> dict[str, Any]:
    kept = {name: value for name, value in config.items() if name not in ("command", "model", "output", *ONE_OFF)}
    planned = {"planned_steps": spec.schedule.steps, "planned_epochs": spec.schedule.epochs}
    return {"objective": spec.objective_name, **kept, **planned, "torch": str(torch.__version__)}


def _plan_config(plan: Plan, defaults: Mapping[str, Any]) -> dict[str, Any]:
    if plan.full:
        return plan.given()
    values = plan.with_defaults(defaults).plain()
    overruled = set.intersection(*(set(selection.given()) for selection in plan.select)) if plan.select else set()
    return {name: value for name, value in values.items() if name not in overruled}
