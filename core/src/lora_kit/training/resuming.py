"""Where a run begins, and what may not change if it resumes."""

import functools
import math
from collections.abc import Mapping
from typing import Any

from lora_kit.adapters import saving
from lora_kit.common import LoraKitError, digest, log
from lora_kit.common.devices import dtype_name
from lora_kit.model.records import base_identity, usage_options
from lora_kit.processes import assert_same_on_all_ranks, on_main_process
from lora_kit.settings import SplitSettings, flag
from lora_kit.sources.identity import config_changes
from lora_kit.training.checkpoints import RunState
from lora_kit.training.encodings import advice_by_examples
from lora_kit.training.run_data import fingerprint_of
from lora_kit.training.run_folder import CONFIG
from lora_kit.training.spec import RunSpec

_PLAN_FIELDS = ("rank", "alpha", "dropout", "targets", "layers")  # kept to say how a plan has changed


def fixed_facts(spec: RunSpec) -> dict[str, Any]:
    """Everything that decides the run's result, and so may not change when it resumes."""
    model, identity = spec.model, base_identity(spec.parts)
    fixed = {
        **spec.settings.fixed(),
        **{name: getattr(spec.plan, name) for name in _PLAN_FIELDS if spec.plan},
        **usage_options(spec.parts),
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
    fixed |= dict.fromkeys(spec.objective.free_options)  # as checkpoints have always stored them
    return {name: list(value) if isinstance(value, tuple) else value for name, value in fixed.items()}


def starting_state(spec: RunSpec) -> RunState:
    """Where this run begins. Changes nothing on disk."""
    assert_same_on_all_ranks(fixed := fixed_facts(spec))
    return on_main_process(lambda: _starting_state(spec, fixed))


def _starting_state(spec: RunSpec, fixed: dict[str, Any]) -> RunState:
    folder, schedule, resume = spec.folder, spec.schedule, spec.settings.resume
    folder.check_vacancy(spec.settings, [name for monitor in spec.monitors for name in monitor.reports])
    if not (state := folder.checkpoints.latest() if resume else None):
        if resume and (folder.path / saving.WEIGHTS).exists():
            raise LoraKitError(
                f"{folder.path} has an adapter but no checkpoint to resume from. You can {_other_way(spec)}."
            )
        if resume:
            log.info(f"{folder.path} has no checkpoint yet. Starting afresh.")
        return RunState(total_examples=schedule.total_examples, fixed=fixed)
    steps = math.ceil(state.total_examples / state.fixed["batch_size"])
    extends = state.examples_seen == state.total_examples < schedule.total_examples
    keeps_length = extends or schedule.total_examples == state.total_examples
    length = f"--steps or --epochs made {steps:,} steps, now {schedule.steps:,} (only a finished run extends)"
    # An option that the checkpoint lacks is newer than it, and its default is what was done before.
    before = {name: value for name, value in spec.option_defaults.items() if name in fixed} | state.fixed
    check_unchanged(spec, before, fixed, [] if keeps_length else [length])
    if schedule.total_examples > state.total_examples:
        log.warning(f"Extending the finished run from step {state.step:,}. It follows a new schedule: {schedule}.")
    else:
        log.warning(f"Resuming after step {state.step:,} of {schedule.steps:,}.")
    return state.model_copy(update={"total_examples": schedule.total_examples})


def check_unchanged(
    spec: RunSpec, stored: Mapping[str, Any], fixed: Mapping[str, Any], other_changes: list[str]
) -> None:
    """Refuse to resume if anything that decides the result differs from what was stored."""
    path = spec.folder.path
    if (kind := stored.get("objective", fixed["objective"])) != fixed["objective"]:
        raise LoraKitError(
            f"Cannot resume {path}: its objective was {kind}, not {fixed['objective']}. Use the command that "
            f"{path / CONFIG} names, or another --output."
        )
    hashed = {
        "model": "the base model",
        "adapter": "the starting adapter",
        "adapter_beneath": "the adapter beneath",
        "plan": "the adapter plan",
        "vocabulary": "the tokenizer",
        "config": "the base model's config",
        "reference_adapter": "the reference adapter",
        "data": "the data (--data)",
        "eval_data": "the held-out data (--eval-data)",
    }
    spelling = _PLAN_FIELDS if fixed["plan"] == stored.get("plan") else ()  # one plan can be spelt in several ways
    changed = [
        f"{hashed[name]} is different" if name in hashed else f"{flag(name)} was {before}, now {fixed.get(name)}"
        for name, before in stored.items()
        if name not in spelling
        and fixed.get(name) != before
        and (name != "config" or config_changes(before, fixed[name]))
    ]
    if changed := changed + other_changes:
        differing = {name for name, before in stored.items() if fixed.get(name) != before}
        data = min(differing & {"data", "eval_data"}, default=None)
        advice = (
            _reading_advice(spec, data, stored[data]) if data and differing.isdisjoint(SplitSettings.options()) else ""
        )
        raise LoraKitError(
            f"Cannot resume {path}, since the result would change: {'; '.join(changed)}. Resume as it "
            f"began (--config {path / CONFIG}, or the same program), or {_other_way(spec)}.{advice}"
        )


def _other_way(spec: RunSpec) -> str:
    if spec.objective.stacks_adapter:
        return "start again in another folder"
    return f"continue in another folder with --adapter {spec.folder.path}"


def _reading_advice(spec: RunSpec, name: str, fingerprint: str) -> str:
    read = functools.partial(spec.data.read, name, spec.objective, spec.model)
    advice = advice_by_examples(spec.data.sources[name], spec.data_settings, read, fingerprint)
    return advice or " If the files are unchanged and lora-kit 0.1.0 began the run, --legacy-reading reads as it did."
