"""What a run writes down about itself: for resuming it, for repeating it, and in its adapter's record."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from lora_kit.common.devices import dtype_name
from lora_kit.common.files import absolute
from lora_kit.common.hashing import content_digest, digest
from lora_kit.model.model import Model
from lora_kit.settings import FROM_PYTHON, Plan
from lora_kit.training.run_folder import ONE_OFF, PLAN_FIELDS
from lora_kit.training.setup import Setup


def fixed_facts(setup: Setup) -> dict[str, Any]:
    """What a resumed run must have the same."""
    model, identity = setup.model, setup.model.identity()
    fixed = {
        **setup.settings.fixed(),
        **{name: getattr(setup.plan, name) for name in PLAN_FIELDS if setup.plan},
        **model.record(None).usage,
        **setup.objective.options(),
        **setup.other_inputs,
        "end_tail": getattr(setup.data_settings, "end_tail", None),
        "objective": type(setup.objective).__name__,
        "backbone": model.backbone.name,
        "dtype": dtype_name(model.dtype),
        "quantize": model.settings.quantize,
        "model": identity.weights,
        "config": identity.config,
        "vocabulary": identity.vocabulary,
        "adapter": _starting_digest(setup),
        "plan": digest(setup.layout.model_dump(exclude_defaults=True)),
        "data": _fingerprint(setup.examples),
        "eval_data": None if setup.held_out is None else _fingerprint(setup.held_out),
    }
    return {name: list(value) if isinstance(value, tuple) else value for name, value in fixed.items()}


def whole_config(setup: Setup) -> dict[str, Any]:
    """Every option, so that `--config` with this file repeats the run."""
    model = setup.model
    command = vars(type(setup.objective)).get("command")  # a subclass has another loss
    config = {
        "command": command if command and (setup.model_spec or setup.plan) else FROM_PYTHON,
        "model": model.source.name,
        **{name: [absolute(source) for source in sources] for name, sources in setup.sources.items() if sources},
        "output": str(setup.folder.path),
        **model.settings.plain(),
        **model.record(None).usage,
        "backbone": model.backbone.name,
        "revision": model.source.revision,
        "dtype": dtype_name(model.dtype),
        "adapter": setup.starting_adapter.name if setup.starting_adapter else None,
        **setup.data_settings.plain(),
        **setup.objective.options(),
        **setup.settings.plain(),
        **(_plan_config(setup.plan, model) if setup.plan else {}),
    }
    return {name: value for name, value in config.items() if value is not None}


def training_record(setup: Setup, config: Mapping[str, Any]) -> dict[str, Any]:
    kept = {name: value for name, value in config.items() if name not in ("command", "model", "output", *ONE_OFF)}
    return {"objective": type(setup.objective).__name__, **kept, "torch": str(torch.__version__)}


def _starting_digest(setup: Setup) -> str | None:
    """None for a fresh adapter."""
    if setup.own_run:
        return setup.own_run[1]
    if setup.plan:
        return None
    stored, adapters = setup.starting_adapter, setup.model.adapters
    return content_digest(stored.tensors if stored else adapters.tensors(adapters.named(None)))


def _plan_config(plan: Plan, model: Model) -> dict[str, Any]:
    values = plan.with_defaults({"rank": model.sites.config.r, "dropout": model.sites.config.lora_dropout}).plain()
    overruled = set.intersection(*(set(selection.given()) for selection in plan.select)) if plan.select else set()
    return {name: value for name, value in values.items() if name not in overruled}


def _fingerprint(examples: Sequence[Any]) -> str:
    return getattr(examples, "fingerprint", None) or content_digest(examples)
