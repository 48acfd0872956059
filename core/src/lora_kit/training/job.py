"""`train`: checks all that it can before loading weights, then runs the loop."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lora_kit.adapters.layout import Layout
from lora_kit.adapters.plan import resolve_plan
from lora_kit.data.sources import Data, absolute, as_sources
from lora_kit.data.store import ExampleStore
from lora_kit.devices import dtype_name
from lora_kit.errors import LoraKitError
from lora_kit.files import content_digest, digest
from lora_kit.launch import is_leader
from lora_kit.loading import Blueprint, resolve
from lora_kit.model import Model
from lora_kit.objectives import Objective, Supervised
from lora_kit.processes import agree, lead, together
from lora_kit.progress import log
from lora_kit.settings import (
    ModelSettings,
    NoiseSettings,
    Plan,
    TrainSettings,
    split_options,
)
from lora_kit.team import Team
from lora_kit.training import reports
from lora_kit.training.checkpoints import RunState
from lora_kit.training.loop import Callback, Loop
from lora_kit.training.memory import Workload, check_fit
from lora_kit.training.run_folder import CARD, ONE_OFF, PLAN_FIELDS, RunFolder
from lora_kit.training.schedule import Schedule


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
    return _Job(model, data, eval_data, RunFolder(output), objective, options).run(callbacks)


class _Job:
    def __init__(
        self,
        model: Model | str | os.PathLike[str],
        data: Data,
        eval_data: Data | None,
        folder: RunFolder,
        objective: Objective | None,
        options: Mapping[str, Any],
    ) -> None:
        groups = split_options(
            options, ModelSettings, Plan, (objective or Supervised).data_options, NoiseSettings, TrainSettings
        )
        self.folder, self.model_name = folder, model
        agree(groups[-1].plain() | {"parallel": Team.of(model.settings if isinstance(model, Model) else groups[0])})
        lead(lambda: folder.check_vacancy(groups[-1]))
        reports.check_trackers(groups[-1].report_to)
        self.blueprint: Blueprint | None = None
        if isinstance(model, Model):
            groups[0].refuse("the model is loaded already. Pass it to `load`")
            self.model = model
        else:
            self.blueprint = resolve(model, groups[0])
            self.model = self.blueprint.skeleton(objective.adapter_name if objective else "default")
            if self.blueprint.adapter and self.blueprint.adapter.folder.is_relative_to(folder.path):
                raise LoraKitError(
                    f"The starting adapter lies in {folder.path}. Choose another --output, or use --resume on the base."
                )
        if objective or not self.model.backbone.is_diffusion:
            groups[3].refuse("this run does not use the masked-diffusion loss. Leave it out")
        self.plan, self.layout = self._settle_plan(groups[1], groups[-1].resume)
        self.data_settings, noise, self.settings = (
            group.with_defaults(self.model.backbone.defaults) for group in groups[2:]
        )
        self.objective = objective or Supervised(noise if self.model.backbone.is_diffusion else None)
        self.sources = {"data": as_sources(data), "eval_data": as_sources(eval_data)}
        self.examples = self._read(data)
        self.held_out = None if eval_data is None else self._read(eval_data)
        self.schedule = Schedule(self.settings, len(self.examples))
        self.other_inputs = self.objective.check(self.model)

    def run(self, callbacks: Sequence[Callback]) -> TrainResult:
        workload = self._workload()
        summary: dict[str, Any] = {
            "output": self.folder.path,
            "examples": len(self.examples),
            "steps": self.schedule.steps,
            "trainable_parameters": self.layout.parameter_count(self.model.sites),
            "estimated_memory": workload.parts(),
        }
        if self.blueprint and not self.settings.skip_memory_check:
            try:
                check_fit(workload, self.blueprint.devices)
            except LoraKitError as error:
                if not self.settings.dry_run:
                    raise
                log.warning(str(error))
        stored, is_local = self.blueprint and self.blueprint.adapter, self.model.source.is_downloaded
        if stored and stored.record and is_local and not self.model.settings.allow_different_base:
            self.model.verify_base(stored, allow_different_base=False)
        if self.settings.dry_run:
            if self.settings.resume and is_local:
                self._starting_state()
            return TrainResult(**summary)
        with self.folder.locked():
            state = self._starting_state()
            if self.blueprint:
                self.model = self.blueprint.load(self.objective.adapter_name)
            if self.plan and not self.model.active_adapter:
                self.model.add_adapter(self.objective.adapter_name, seed=self.settings.seed, **self.plan.given())
            self.objective.prepare(self.model)
            self.model.check_saveable()
            first_step = state.step
            config = self._config()
            notes = self.model.notes[self.model.active_adapter]
            notes.run = self.folder.path, state.fixed["adapter"]
            notes.decoding, notes.training = (
                notes.decoding | self.objective.decoding(self.examples),
                self._recorded(config),
            )
            log.info(
                f"Training {summary['trainable_parameters']:,} parameters on {len(self.examples):,} examples: "
                f"{self.schedule}."
            )
            lead(lambda: self.folder.begin(state, config))
            report_to = self.settings.report_to if is_leader() else ()
            with reports.trackers(report_to, self.folder.path, config, state.step) as trackers:
                every = [*callbacks, *trackers]
                Loop(
                    self.model, self.objective, self.examples, self.held_out, self.schedule, self.folder, state, every
                ).run()
            if is_leader() and (state.step > first_step or not (self.folder.path / CARD).exists()):
                reports.write_reports(self.folder, self.model)
        return TrainResult(**summary, model=self.model, metrics=lead(lambda: list(self.folder.metrics())))

    def _starting_state(self) -> RunState:
        fixed = self._fixed()
        agree(fixed)
        return lead(lambda: self.folder.starting_state(self.schedule, fixed))

    def _settle_plan(self, plan: Plan, resume: bool) -> tuple[Plan | None, Layout]:
        """The plan, unless the run starts from a given adapter, and what will be trained. Changes no model."""
        model, name = self.model, self.model.active_adapter
        run = model.notes[name].run
        self._own_run = run if run and resume and run[0] == self.folder.path else None  # a live model, stopped earlier
        if name is None or (self._own_run and self._own_run[1] is None):
            return plan, resolve_plan(plan, model.sites)
        layout = model.adapters.layouts[name]
        if plan.given() and resolve_plan(plan, model.sites).modules != layout.modules:
            plan.refuse("the run continues from an adapter, which keeps its own plan. Leave it out")
        return None, layout

    def _read(self, data: Data) -> Sequence[Any]:
        sources = as_sources(data)
        examples = self.objective.read(self.model, sources, self.data_settings) if sources else data
        if not isinstance(examples, Sequence) or not len(examples):
            raise LoraKitError("There are no examples. Give data files, or a list of the objective's examples.")
        return examples

    def _workload(self) -> Workload:
        count = len(self.examples)
        sample = [self.objective.lengths(self.examples[index]) for index in range(0, count, max(1, count // 2000))]
        longest = max(map(max, sample))
        if isinstance(self.examples, ExampleStore):
            longest = int(self.examples.lengths()[0].max())
        totals, batch = np.array([sum(lengths) for lengths in sample]), self.settings.batch_size
        step_tokens = min(batch * totals.max(), batch * totals.mean() + 2 * batch**0.5 * totals.std())
        copies = 1.5 if self.model.pattern == "block-causal" else 1  # between a short answer's 1 and a long one's 2
        source = self.blueprint or self.model
        return Workload(
            self.model,
            self.layout,
            self.blueprint.devices[0] if self.blueprint else self.model.device,
            source.dtype,
            bool(source.settings.quantize),
            self.settings.checkpointing,
            self.settings.token_budget,
            int(longest * copies),
            int(step_tokens * copies),
        )

    def _fixed(self) -> dict[str, Any]:
        """What a resumed run must have the same."""
        model, identity = self.model, self.model.identity()
        start = self._own_run[1] if self._own_run else None
        if self.plan is None and not self._own_run:
            stored = self.blueprint.adapter if self.blueprint else None
            start = content_digest(
                dict(stored.tensors) if stored else model.adapters.tensors(model.adapters.named(None))
            )
        fixed = {
            **self.settings.fixed(),
            **{name: getattr(self.plan, name) for name in PLAN_FIELDS if self.plan},
            **model.record(None).usage,
            **self.objective.options(),
            **self.other_inputs,
            "end_tail": getattr(self.data_settings, "end_tail", None),
            "objective": type(self.objective).__name__,
            "backbone": model.backbone.name,
            "dtype": dtype_name(model.dtype),
            "quantize": model.settings.quantize,
            "model": identity.weights,
            "config": identity.config,
            "adapter": start,
            "plan": digest(self.layout.model_dump(exclude_defaults=True)),
            "data": _fingerprint(self.examples),
            "eval_data": None if self.held_out is None else _fingerprint(self.held_out),
        }
        return {name: list(value) if isinstance(value, tuple) else value for name, value in fixed.items()}

    def _config(self) -> dict[str, Any]:
        """Every option, so that `--config` with this file repeats the run."""
        model, stored = self.model, self.blueprint.adapter if self.blueprint else None
        config = {
            "model": model.source.name,
            **{name: [absolute(source) for source in sources] for name, sources in self.sources.items() if sources},
            "output": str(self.folder.path),
            **model.settings.plain(),
            **model.record(None).usage,
            "backbone": model.backbone.name,
            "revision": model.source.revision,
            "dtype": dtype_name(model.dtype),
            "adapter": stored.name if stored else None,
            **self.data_settings.plain(),
            **self.objective.options(),
            **self.settings.plain(),
            **(_plan_config(self.plan, model) if self.plan else {}),
        }
        return {name: value for name, value in config.items() if value is not None}

    def _recorded(self, config: Mapping[str, Any]) -> dict[str, Any]:
        kept = {name: value for name, value in config.items() if name not in ("model", "output", *ONE_OFF)}
        return {"objective": type(self.objective).__name__, **kept, "torch": str(torch.__version__)}


def _plan_config(plan: Plan, model: Model) -> dict[str, Any]:
    values = plan.with_defaults({"rank": model.sites.config.r, "dropout": model.sites.config.lora_dropout}).plain()
    overruled = set.intersection(*(set(selection.given()) for selection in plan.select)) if plan.select else set()
    return {name: value for name, value in values.items() if name not in overruled}


def _fingerprint(examples: Sequence[Any]) -> str:
    return getattr(examples, "fingerprint", None) or content_digest(examples)
