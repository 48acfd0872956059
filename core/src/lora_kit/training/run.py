"""One run, from its frozen description: check that it fits, then load and train."""

import contextlib
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lora_kit.common import log, name_some
from lora_kit.common.ranks import SRUN, separate_tasks
from lora_kit.model import Model
from lora_kit.model.records import verify_base
from lora_kit.network.placement import can_split_head
from lora_kit.parts import parts_of
from lora_kit.processes import is_main_process, on_main_process
from lora_kit.training.callbacks import Callback, Monitor
from lora_kit.training.loop import Loop
from lora_kit.training.resuming import starting_state
from lora_kit.training.spec import RunSpec, suited_decoding, trained_adapter, training_record, whole_config


@dataclass(frozen=True, kw_only=True)
class TrainResult:
    """A dry run has no model and no metrics."""

    output: Path
    backbone: str = ""
    objective: str = ""
    """The loss, in a few words."""
    examples: int
    steps: int
    trainable_parameters: int
    estimated_memory: dict[str, float] = field(repr=False)
    """Bytes at the peak, by what they hold."""
    model: Model | Any = field(default=None, repr=False)  # Any, not None, so that type checkers take `model.generate`
    metrics: list[dict[str, Any]] = field(default_factory=list, repr=False)
    """The lines of metrics.jsonl."""
    best_step: int | None = None
    """Of the adapter in best/, if there is held-out data."""
    monitors: Sequence[Monitor] = field(default=(), repr=False)


def run_steps(spec: RunSpec, callbacks: Sequence[Callback]) -> TrainResult:
    spec, result = checked(spec)
    if spec.settings.dry_run:
        if spec.settings.resume and spec.model.source.is_downloaded:
            starting_state(spec)
        return result
    with spec.folder.locked(), contextlib.ExitStack() as stack:
        state, config = starting_state(spec), whole_config(spec)
        network, adapters = parts_of(model := spec.load()).network, parts_of(model).adapters
        count = result.trainable_parameters
        log.info(f"Training {count:,} parameters on {len(spec.examples):,} examples: {spec.schedule}.")
        if legend := spec.objective.describe_metrics(model):
            log.info(legend)
        info = adapters.infos[trained_adapter(adapters, spec.objective)]
        suited = suited_decoding(adapters, spec.objective, spec.examples)
        kept = info.decoding if info.training.get("backbone", result.backbone) == result.backbone else {}
        info.decoding, info.training = kept | suited, training_record(spec, config)
        on_main_process(lambda: spec.folder.begin(state, config))
        for monitor in spec.monitors if is_main_process() else ():
            callbacks = [*callbacks, *stack.enter_context(monitor.watching(config, state.step))]
        if can_split_head(network, {name for layout in adapters.layouts.values() for name in layout.changed_modules}):
            network.split_head()
        Loop(spec, model, state, callbacks).run()
        network.sync_head(can_stay_split=False)
        spec.report()
    return replace(result, model=model, metrics=on_main_process(spec.folder.metrics), best_step=state.best_step)


def checked(spec: RunSpec) -> tuple[RunSpec, TrainResult]:
    """The run as it fits into memory, and what a dry run returns."""
    _announce(spec)
    recorded = on_main_process(spec.folder.recorded_settings) if spec.settings.resume else {}
    memory: dict[str, float] = {}
    for chosen, estimate in (monitor.fit(recorded) for monitor in spec.monitors):
        spec, memory = replace(spec, settings=spec.settings.replace(**chosen)), memory | estimate
    model, stored = spec.model, spec.model_spec and spec.model_spec.adapter
    if stored and stored.record and model.source.is_downloaded and not model.settings.allow_different_base:
        verify_base(spec.parts, stored, allow_different_base=False)
    return spec, TrainResult(
        output=spec.folder.path,
        backbone=spec.model.backbone.name,
        objective=spec.objective.describe(spec.model),
        examples=len(spec.examples),
        steps=spec.schedule.steps,
        trainable_parameters=sum(map(math.prod, spec.layout.trained_shapes(spec.parts.network.targets).values())),
        estimated_memory=memory,
        monitors=spec.monitors,
    )


def _announce(spec: RunSpec) -> None:
    model, tokens = spec.model, list(spec.parts.network.targets.new_tokens)
    log.info(f"Backbone: {model.backbone.name}. Loss: {spec.objective.describe(model)}.")
    if (tasks := separate_tasks()) and os.environ.get(SRUN) != "alone":
        log.warning(f"srun's {tasks} tasks each train alone. Set {SRUN}=join to make them one run, or {SRUN}=alone.")
    if spec.settings.eval_split:
        log.info(f"Holding out {len(spec.held_out or ()):,} examples, by --split-seed {spec.settings.split_seed}.")
    if spec.settings.mix:
        for source, size, share in zip(
            spec.data.sources["data"], spec.schedule.sizes, spec.schedule.shares, strict=True
        ):
            epochs = share * spec.schedule.total_examples / spec.schedule.repeats / size
            log.info(f"{source} gives {share:.1%} of the examples: {epochs:.3g} epochs of its {size:,}.")
    if spec.objective.stacks_adapter or spec.layout.full:
        return
    if tokens and spec.layout.token_rows:
        log.info(f"The adapter also trains the rows of {name_some(tokens)}.")
    elif tokens and spec.parts.network.targets.embedding not in {*spec.layout.modules, *spec.layout.whole_modules}:
        log.warning(f"This adapter has no rows for {name_some(tokens)}. To train them, merge it and start a new one.")
