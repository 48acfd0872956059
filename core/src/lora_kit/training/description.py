"""What a run writes down about itself: for resuming it, for repeating it, and in its adapter's record."""

from collections.abc import Mapping
from typing import Any

import torch

from lora_kit.common import absolute, digest
from lora_kit.common.devices import dtype_name
from lora_kit.model import Model, base_identity, usage_options
from lora_kit.settings import Plan
from lora_kit.training.run_data import fingerprint_of
from lora_kit.training.run_folder import ONE_OFF, PLAN_FIELDS
from lora_kit.training.spec import RunSpec


def fixed_facts(spec: RunSpec) -> dict[str, Any]:
    """Everything that decides the run's result, and so may not change when it resumes."""
    model, identity = spec.model, base_identity(spec.model)
    fixed = {
        **spec.settings.fixed(),
        **{name: getattr(spec.plan, name) for name in PLAN_FIELDS if spec.plan},
        **usage_options(model),
        **spec.objective_options,
        **spec.other_inputs,
        "end_tail": getattr(spec.data_settings, "end_tail", None),
        "objective": spec.objective_name,
        "backbone": model.backbone.name,
        "dtype": dtype_name(model.dtype),
        "quantize": model.settings.quantize,
        "model": identity.weights,
        "config": identity.config,
        "vocabulary": identity.vocabulary,
        "adapter": spec.start_digest,
        "plan": digest(spec.layout.model_dump(exclude_defaults=True)),
        "data": fingerprint_of(spec.examples),
        "eval_data": None if spec.held_out is None else fingerprint_of(spec.held_out),
    }
    return {name: list(value) if isinstance(value, tuple) else value for name, value in fixed.items()}


def whole_config(spec: RunSpec) -> dict[str, Any]:
    """Every option, so that `--config` with this file repeats the run."""
    model, given = spec.model, {"data": spec.sources["data"]} if spec.settings.eval_split else spec.sources
    config = {
        "command": spec.command,
        "model": model.source.name,
        **{name: [str(absolute(source)) for source in sources] for name, sources in given.items() if sources},
        "output": str(spec.folder.path),
        **model.settings.plain(),
        **usage_options(model),
        "backbone": model.backbone.name,
        "revision": model.source.revision,
        "dtype": dtype_name(model.dtype),
        "adapter": spec.model_spec and spec.model_spec.adapter and spec.model_spec.adapter.name,
        **spec.data_settings.plain(),
        **spec.objective_options,
        **spec.settings.plain(),
        **(_plan_config(spec.plan, model) if spec.plan else {}),
    }
    return {name: value for name, value in config.items() if value is not None}


def training_record(spec: RunSpec, config: Mapping[str, Any]) -> dict[str, Any]:
    kept = {name: value for name, value in config.items() if name not in ("command", "model", "output", *ONE_OFF)}
    planned = {"planned_steps": spec.schedule.steps, "planned_epochs": spec.schedule.epochs}
    return {"objective": spec.objective_name, **kept, **planned, "torch": str(torch.__version__)}


def _plan_config(plan: Plan, model: Model) -> dict[str, Any]:
    values = plan.with_defaults(model._sites.plan_defaults).plain()
    overruled = set.intersection(*(set(selection.given()) for selection in plan.select)) if plan.select else set()
    return {name: value for name, value in values.items() if name not in overruled}
