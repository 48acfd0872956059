"""All of a run that can be settled and checked before the weights are loaded."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lora_kit.adapters.layout import Layout
from lora_kit.adapters.plan import resolve_plan
from lora_kit.common.errors import LoraKitError
from lora_kit.common.progress import log
from lora_kit.data.reading.locations import Data, as_sources
from lora_kit.data.store import ExampleStore
from lora_kit.model.loading import ModelSpec, resolve
from lora_kit.model.model import Model
from lora_kit.objectives import Objective, Supervised
from lora_kit.processes.collectives import agree, lead
from lora_kit.processes.dims import ParallelDims
from lora_kit.settings import ModelSettings, NoiseSettings, Plan, TrainSettings, split_options
from lora_kit.training.memory import Workload
from lora_kit.training.run_folder import RunFolder
from lora_kit.training.schedule import Schedule
from lora_kit.training.trackers import check_trackers


class Setup:
    """Until `load`, `model` is a meta_model, unless the caller gave a loaded one. Then there is no `model_spec`."""

    def __init__(
        self,
        model: Model | str | os.PathLike[str],
        data: Data,
        eval_data: Data | None,
        folder: RunFolder,
        objective: Objective | None,
        options: Mapping[str, Any],
    ) -> None:
        loading, plan, reading, noise, settings = split_options(
            options, ModelSettings, Plan, (objective or Supervised).data_options, NoiseSettings, TrainSettings
        )
        self.folder = folder
        agree(settings.plain() | {"parallel": ParallelDims.of(model.settings if isinstance(model, Model) else loading)})
        lead(lambda: folder.check_vacancy(settings))
        check_trackers(settings.report_to)
        self.model_spec: ModelSpec | None = None
        if isinstance(model, Model):
            loading.refuse("the model is loaded already. Pass it to `load`")
            self.model = model
        else:
            self.model_spec = resolve(model, loading)
            self.model = self.model_spec.meta_model((objective or Supervised).adapter_name)
        self.starting_adapter = self.model_spec.adapter if self.model_spec else None
        if self.starting_adapter:
            folder.check_outside(self.starting_adapter.folder, "starting adapter")
        if objective or not self.model.backbone.is_diffusion:
            noise.refuse("this run does not use the masked-diffusion loss. Leave it out")
        run = self.model.notes[self.model.active_adapter].run
        self.own_run = run if run and settings.resume and run[0] == folder.path else None  # a live model's, stopped
        self.plan, self.layout = self._settle_plan(plan)
        self.data_settings, noise, self.settings = (
            group.with_defaults(self.model.backbone.defaults) for group in (reading, noise, settings)
        )
        self.objective = objective or Supervised(noise if self.model.backbone.is_diffusion else None)
        self.sources = {"data": as_sources(data), "eval_data": as_sources(eval_data)}
        self.examples = self._read(data)
        self.held_out = None if eval_data is None else self._read(eval_data)
        if self.settings.eval_every and self.held_out is None:
            log.warning("--eval-every has no effect without --eval-data.")
        self.schedule = Schedule(self.settings, len(self.examples))
        self.other_inputs = self.objective.check(self.model)

    def load(self) -> None:
        """Give `model` its weights, and the adapter that the run starts from."""
        if self.model_spec:
            self.model = self.model_spec.load(self.objective.adapter_name)
        if self.plan and not self.model.active_adapter:
            self.model.add_adapter(self.objective.adapter_name, seed=self.settings.seed, **self.plan.given())
        self.objective.prepare(self.model)
        self.model.check_saveable()

    def workload(self) -> Workload:
        count = len(self.examples)
        sample = [self.objective.lengths(self.examples[index]) for index in range(0, count, max(1, count // 2000))]
        longest = max(map(max, sample))
        if isinstance(self.examples, ExampleStore):
            longest = int(self.examples.lengths()[0].max())
        totals, batch = np.array([sum(lengths) for lengths in sample]), self.settings.batch_size
        step_tokens = min(batch * totals.max(), batch * totals.mean() + 2 * batch**0.5 * totals.std())
        copies = 1.5 if self.model.pattern == "block-causal" else 1  # between a short answer's 1 and a long one's 2
        source = self.model_spec or self.model
        return Workload(
            meta_model=self.model,
            layout=self.layout,
            device=self.model_spec.devices[0] if self.model_spec else self.model.device,
            dtype=source.dtype,
            quantized=bool(source.settings.quantize),
            checkpointing=self.settings.checkpointing,
            token_budget=self.settings.token_budget,
            longest=int(longest * copies),
            step_tokens=int(step_tokens * copies),
        )

    def _settle_plan(self, plan: Plan) -> tuple[Plan | None, Layout]:
        """The plan, unless the run starts from a given adapter, and what will be trained. Changes no model."""
        model, name = self.model, self.model.active_adapter
        if name is None or (self.own_run and self.own_run[1] is None):
            return plan, resolve_plan(plan, model.sites)
        layout = model.adapters.layouts[name]
        if plan.given() and not resolve_plan(plan, model.sites).is_like(layout):
            plan.refuse("the run continues from an adapter, which keeps its own plan. Leave it out")
        return None, layout

    def _read(self, data: Data) -> Sequence[Any]:
        sources = as_sources(data)
        examples = self.objective.read(self.model, sources, self.data_settings) if sources else data
        if not isinstance(examples, Sequence) or not len(examples):
            raise LoraKitError("There are no examples. Give data files, or a list of the objective's examples.")
        if not sources and not isinstance(examples[0], wanted := self.objective.example_type):
            raise LoraKitError(
                f"The data holds a {type(examples[0]).__name__}, where a file's name or a tokenised {wanted.__name__} "
                "belongs. Write rows to a JSON Lines file, and give its name."
            )
        return examples
