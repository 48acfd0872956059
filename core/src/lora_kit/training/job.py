"""`train`: checks all that it can before loading weights, then runs the loop."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lora_kit.data.sources import Data, absolute, as_sources
from lora_kit.data.store import ExampleStore
from lora_kit.devices import dtype_name
from lora_kit.errors import LoraKitError
from lora_kit.files import content_digest, digest
from lora_kit.loading import Blueprint, resolve
from lora_kit.model import Model
from lora_kit.objectives import Objective, Supervised
from lora_kit.progress import log
from lora_kit.settings import (
    DataSettings,
    ModelSettings,
    NoiseSettings,
    Plan,
    TrainSettings,
    split_options,
)
from lora_kit.training import reports
from lora_kit.training.loop import Callback, Loop
from lora_kit.training.memory import Workload, check_fit
from lora_kit.training.run_folder import RunFolder
from lora_kit.training.schedule import Schedule

# The training options that change the weights. The run's length is checked apart, since it may grow.
_FIXED = ("batch_size", "lr", "warmup", "schedule", "weight_decay", "clip", "seed")
_ONE_OFF = ("resume", "overwrite", "dry_run")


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
        groups = split_options(options, ModelSettings, Plan, DataSettings, NoiseSettings, TrainSettings)
        self.folder, self.model_name = folder, model
        folder.check_vacancy(groups[-1])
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
        if self.model.active_adapter:
            groups[1].refuse("the run continues from an adapter, which keeps its own plan. Leave it out")
        self.plan: Plan | None = None if self.model.active_adapter else groups[1]
        self.data_settings, noise, self.settings = (
            group.with_defaults(self.model.backbone.defaults) for group in groups[2:]
        )
        self.objective = objective or Supervised(noise if self.model.backbone.is_diffusion else None)
        self.sources = {"data": as_sources(data), "eval_data": as_sources(eval_data)}
        self.examples = self._read(data)
        self.held_out = None if eval_data is None else self._read(eval_data)
        self.schedule = Schedule(self.settings, len(self.examples))
        self._add_adapter()
        self.other_inputs = self.objective.check(self.model)

    def run(self, callbacks: Sequence[Callback]) -> TrainResult:
        workload = self._workload()
        summary: dict[str, Any] = {
            "output": self.folder.path,
            "examples": len(self.examples),
            "steps": self.schedule.steps,
            "trainable_parameters": self.model.adapters.layouts[self._adapter].parameter_count(self.model.sites),
            "estimated_memory": workload.parts(),
        }
        if self.blueprint and not self.settings.skip_memory_check:
            try:
                check_fit(workload, self.blueprint.devices)
            except LoraKitError as error:
                if not self.settings.dry_run:
                    raise
                log.warning(str(error))
        if self.settings.dry_run:
            return TrainResult(**summary)
        with self.folder.locked():
            state = self.folder.starting_state(self.schedule, self._fixed())
            if self.blueprint:
                self.model = self.blueprint.load(self.objective.adapter_name)
                self._add_adapter()
            self.objective.prepare(self.model)
            config = self._config()
            notes = self.model.notes[self._adapter]
            notes.decoding, notes.training = (
                notes.decoding | self.objective.decoding(self.examples),
                self._recorded(config),
            )
            log.info(
                f"Training {summary['trainable_parameters']:,} parameters on {len(self.examples):,} examples: "
                f"{self.schedule}."
            )
            self.folder.begin(state, config)
            with reports.trackers(self.settings.report_to, self.folder.path, config, state.step) as trackers:
                every = [*callbacks, *trackers]
                Loop(
                    self.model, self.objective, self.examples, self.held_out, self.schedule, self.folder, state, every
                ).run()
            reports.write_reports(self.folder, self.model)
        return TrainResult(**summary, model=self.model, metrics=list(self.folder.metrics()))

    @property
    def _adapter(self) -> str:
        return self.model.adapters.named(None)

    def _read(self, data: Data) -> Sequence[Any]:
        sources = as_sources(data)
        examples = self.objective.read(self.model, sources, self.data_settings) if sources else data
        if not isinstance(examples, Sequence) or not len(examples):
            raise LoraKitError("There are no examples. Give data files, or a list of the objective's examples.")
        return examples

    def _add_adapter(self) -> None:
        if self.plan is not None:
            self.model.add_adapter(self.objective.adapter_name, seed=self.settings.seed, **self.plan.given())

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
        start = None
        if self.plan is None:
            stored = self.blueprint.adapter if self.blueprint else None
            start = content_digest(dict(stored.tensors) if stored else model.adapters.tensors(self._adapter))
        fixed = {
            **{name: getattr(self.settings, name) for name in _FIXED},
            **{
                name: getattr(self.plan, name)
                for name in ("rank", "alpha", "dropout", "targets", "layers")
                if self.plan
            },
            **model.record(None).usage,
            **self.objective.options(),
            **self.other_inputs,
            "end_tail": self.data_settings.end_tail,
            "objective": type(self.objective).__name__,
            "backbone": model.backbone.name,
            "dtype": dtype_name(model.dtype),
            "quantize": model.settings.quantize,
            "model": identity.weights,
            "config": identity.config,
            "adapter": start,
            "plan": digest(model.adapters.layouts[self._adapter].model_dump(exclude_defaults=True)),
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
            **(self.plan.with_defaults({"rank": model.sites.config.r}).plain() if self.plan else {}),
        }
        return {name: value for name, value in config.items() if value is not None and name not in _ONE_OFF}

    def _recorded(self, config: Mapping[str, Any]) -> dict[str, Any]:
        kept = {name: value for name, value in config.items() if name not in ("model", "output")}
        return {"objective": type(self.objective).__name__, **kept, "torch": str(torch.__version__)}


def _fingerprint(examples: Sequence[Any]) -> str:
    return getattr(examples, "fingerprint", None) or content_digest(examples)
