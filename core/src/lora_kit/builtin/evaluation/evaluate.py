"""Measures a model on held-out data: its loss, and the score, cost and speed of its answers."""

import functools
import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Unpack

from lora_kit.builtin.evaluation.measuring import Scoring
from lora_kit.builtin.evaluation.predictions import check_predictions_file, check_same_inputs
from lora_kit.builtin.evaluation.sweep import Sweep, draw_sweep, grid, label
from lora_kit.builtin.evaluation.untuned import Untuned
from lora_kit.builtin.prompts import Prompts
from lora_kit.builtin.reports.curves import check_plot, plot_output
from lora_kit.builtin.scores.matching import warn_of_long_references
from lora_kit.builtin.scores.reward_sources import RewardSource
from lora_kit.builtin.scores.rewards import Rewards
from lora_kit.commands import (
    Data,
    DataSettings,
    DecodeSettings,
    EvalSettings,
    LoraKitError,
    ModelSettings,
    ReadSettings,
    RowError,
    data_sources,
    decoding_options,
    json_lines,
    log,
    quiet,
    split_options,
    takes,
)
from lora_kit.keywords import EvalOptions
from lora_kit.model import LazyModel, Model, Prompt, held_out_sources
from lora_kit.objectives import held_out_metrics
from lora_kit.processes import on_main_process, sync_errors

Options = dict[str, Any]


@dataclass(frozen=True)
class Evaluation:
    """What one model is to be measured on. It is all checked before the weights are read."""

    examples: Sequence[Any] | None  # for the loss
    prompts: Prompts | None
    scoring: Scoring
    decodings: list[tuple[Options, DecodeSettings]]  # each after the values that --sweep gives it


@sync_errors()
@takes(ModelSettings, DataSettings, DecodeSettings, EvalSettings)
def evaluate(
    model: Model | str | os.PathLike[str],
    data: Data,
    *,
    reward: RewardSource | Sequence[RewardSource] | None = None,
    sweep: Sweep | None = None,
    **options: Unpack[EvalOptions],
) -> dict[str, Any]:
    """Return `loss` (per answer token; `loss_kind` says if it is a bound), `exact_match` (0 to 1) and `examples`.

    With them come `exact_match_stderr`; an answer's mean `passes` and `tokens`; the share `cut_off`; `seconds`,
    `tokens_per_second` and `decoding`. A `reward`, given as to `grpo`, adds `reward`, and `samples` add `pass_at_k`
    and `majority`. With a `sweep` such as {"threshold": [0.7, 0.9]}, these are in the list `sweep`, beside each
    point's `options`. With `compare_base`, `base` has the same for the model before tuning.

    A constraint, or references that are JSON or tool calls, add the share that is `valid`. Those references also add
    `precision`, `recall` and `f1` under `fields`, or under `call_names` and `call_arguments`.

    `model` is a loaded model, or anything that `load` takes. `options` are those of `lora-kit eval`.
    """
    groups = split_options(options, ModelSettings, DataSettings, decoding_options(), EvalSettings)
    loading, reading, decoding, settings = groups
    sources, points = data_sources(data), grid(sweep or (), decoding)
    _check_options(settings, sources, reward, sweep)
    scoring = Scoring.of(settings.extract, Rewards(reward, settings.reward_weights) if reward else None)
    lazy = LazyModel(model, loading)
    sources, overlap = held_out_sources(meta_model := lazy.meta, sources, reading, settings, settings.limit)
    plan = functools.partial(_plan, sources=sources, reading=reading, settings=settings, scoring=scoring)
    variants = [(point, decoding.given() | point) for point in points]
    tuned = plan(meta_model, variants)
    if base := settings.compare_base and Untuned(meta_model):
        variants = _base_variants(base, variants)
        with quiet():  # the rows' notices have been given
            untuned = plan(base.meta, variants)
        _warn_of_other_canvases(tuned, untuned)
    with json_lines(settings.predictions) as write:
        loaded = lazy.load()
        check_same_inputs(loaded, sources, reading, decoding, settings)
        result = _run(loaded, tuned, settings, write, {"model": "adapter"} if base else {})
        result |= {"trained_examples": overlap} if overlap else {}
        if base:
            base = Untuned(loaded)
            del loaded  # before any second model is loaded
            log.info("Measuring the base.")
            with base.model.using_adapter(None):
                result["base"] = {"backbone": base.model.backbone.name}
                result["base"] |= _run(base.model, untuned, settings, write, {"model": "base"})
    if settings.plot:
        on_main_process(lambda: _draw(result, settings.plot))
    return result


def _check_options(settings: EvalSettings, sources: Sequence[str], reward: object, sweep: object) -> None:
    check_predictions_file(settings.predictions, sources)
    if settings.loss_only and settings.predictions:
        raise LoraKitError("--loss-only makes no predictions to write. Leave out one of the two options.")
    if settings.loss_only and (reward or sweep or settings.system):
        raise LoraKitError("--loss-only makes no answers for --reward, --sweep or --system. Leave one out.")
    if settings.loss_only and settings.extract:
        log.warning("--extract has no effect with --loss-only.")
    if settings.reward_weights and not reward:
        raise LoraKitError("--reward-weights has nothing to weigh. Give --reward too.")
    if settings.plot and not sweep:
        raise LoraKitError("--plot draws the results of --sweep. Give that too.")
    if settings.plot:
        on_main_process(lambda: check_plot(settings.plot or "", "eval"))


def _warn_of_other_canvases(tuned: Evaluation, untuned: Evaluation) -> None:
    ours, theirs = ({each.max_new_tokens for _, each in plan.decodings} for plan in (tuned, untuned))
    if ours != theirs:
        log.warning(
            f"The adapter may write {max(ours):,} tokens and the base {max(theirs):,}, each by its own default. Give "
            "--max-new-tokens to compare their passes and time."
        )


def _base_variants(base: Untuned, variants: Sequence[tuple[Options, Options]]) -> list[tuple[Options, Options]]:
    """Each once. Options that the base lacks can make several the same."""
    taken = [(point, base.decoding_options(options)) for point, options in variants]
    taken = [({name: value for name, value in point.items() if name in own}, own) for point, own in taken]
    return [each for index, each in enumerate(taken) if each not in taken[:index]]


def _plan(
    model: Model,
    variants: Sequence[tuple[Options, Options]],
    sources: Sequence[str],
    reading: DataSettings,
    settings: EvalSettings,
    scoring: Scoring,
) -> Evaluation:
    reading, prompts, decodings, has_loss = reading.with_defaults(model.backbone.defaults), None, [], True
    if not settings.loss_only:
        decodings = [(point, model.decoding(**options)) for point, options in variants]
        prompts, scoring, has_loss = _read_prompts(model, sources, reading, settings, scoring)
        warn_of_long_references(model, prompts, min((each for _, each in decodings), key=lambda it: it.max_new_tokens))
    if settings.system or not has_loss:
        cause = "`train` has no --system" if has_loss else "not every row has an answer that `train` would learn"
        log.info(f"There is no loss, since {cause}.")
        return Evaluation(None, prompts, scoring, decodings)
    try:
        examples = model.objective.read(model, sources, reading)
    except LoraKitError as error:
        if not scoring.rewards:
            raise
        log.info(f"There is no loss, since `train` would not take these rows: {error}")
        return Evaluation(None, prompts, scoring, decodings)
    examples = list(itertools.islice(examples, settings.limit)) if settings.limit else examples
    return Evaluation(examples, prompts, scoring, decodings)


def _read_prompts(
    model: Model, sources: Sequence[str], reading: DataSettings, settings: EvalSettings, scoring: Scoring
) -> tuple[Prompts, Scoring, bool]:
    """And how they can be scored, and whether they have a loss. With a reward, rows need no reference."""
    matcher, rewards, lacking = scoring.matcher, scoring.rewards, set[str]()
    assert matcher

    def check(prompt: Prompt) -> None:
        if rewards:
            rewards.check(model, prompt)
        try:
            matcher.references(model, prompt)
        except RowError as error:
            if not rewards or settings.extract:
                raise RowError(f"{error} Or give --reward, or measure only the loss with --loss-only.") from None
            lacking.add("reference")
        if prompt.reference is None:
            lacking.add("loss")

    # Rewards get every row that `grpo` would take, and not only those that `train` would.
    rules = ReadSettings.take_from(reading.given()) if rewards else reading
    prompts = Prompts(
        model, sources, rules, settings.limit, system=settings.system, check=check, continues=bool(rewards)
    )
    return prompts, replace(scoring, matcher=None if "reference" in lacking else matcher), "loss" not in lacking


def _run(
    model: Model, plan: Evaluation, settings: EvalSettings, write: Callable[[Any], object], marks: Options
) -> dict[str, Any]:
    examples, prompts = plan.examples, plan.prompts
    result: dict[str, Any] = {"examples": len(prompts or examples or ())}
    if examples is not None:
        found = held_out_metrics(model, model.objective, examples, settings.token_budget, settings.draws)
        result |= {"scored_examples": len(examples)} if len(examples) != result["examples"] else {}
        result |= {"loss": found["loss"], "loss_kind": _loss_kind(model)}
    measured = []
    for point, decoding in plan.decodings:
        assert prompts
        own = marks | ({"options": point} if point else {})
        if point:
            log.info(f"Answering with {label(point)}.")
        measured.append(plan.scoring.measure(model, prompts, decoding, lambda row, own=own: write({**row, **own})))  # type: ignore[misc]
    if any(point for point, _ in plan.decodings):
        return result | {
            "sweep": [{"options": point} | own for (point, _), own in zip(plan.decodings, measured, strict=True)]
        }
    return result | (measured[0] if measured else {})


def _loss_kind(model: Model) -> str:
    """`exact` for a negative log-likelihood, `bound` for an upper bound on one, and else `training`."""
    if not model.objective.has_likelihood(model):
        return "training"
    return "bound" if model.backbone.is_diffusion else "exact"


def points_by_model(result: Mapping[str, Any]) -> dict[str, list[dict[str, Any]]]:
    """The measures of each set of options, with or without a sweep."""
    models = {"adapter": result} | ({"base": result["base"]} if "base" in result else {})
    return {name: own.get("sweep") or [{"options": {}, **own}] for name, own in models.items()}


def _draw(result: Mapping[str, Any], name: str) -> None:
    with plot_output(name, "eval") as (staging, metadata):
        draw_sweep(points_by_model(result), staging, metadata)
