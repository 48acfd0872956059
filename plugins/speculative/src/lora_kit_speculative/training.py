"""`train-drafter`: answer the prompts, train a drafter on those answers, and measure what it gains."""

import contextlib
import json
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from lora_kit import Callback, LoraKitError, Model, Prompts, Round, Rounds, TrainResult, answer_all, train
from lora_kit.commands import (
    Data,
    DataSettings,
    DecodeSettings,
    ModelSettings,
    ReadSettings,
    configurable,
    log,
    progress,
    quiet,
    takes,
)
from lora_kit.objectives import Example
from lora_kit.processes import on_main_process
from lora_kit_speculative.decoder import check_model
from lora_kit_speculative.gain import measure_gain
from lora_kit_speculative.keywords import DrafterOptions
from lora_kit_speculative.objective import Drafting, drafted_positions
from lora_kit_speculative.settings import AnswerSettings, DrafterPlan, DrafterSettings, DrafterTraining

_FILES = {"data": "generations.jsonl", "eval_data": "held-out-generations.jsonl"}
_HELD_OUT = 16  # rows, unless the user holds some out, and at most a tenth
_MEASURED = 8  # of the held-out prompts


@dataclass(frozen=True, kw_only=True)
class DrafterResult(TrainResult):
    """Its `model` has no drafter attached: give it `output` as `drafter`. A dry run has no figures."""

    tokens_per_pass: float | None = None
    speedup: float | None = None
    """Over plain decoding, on held-out prompts, one at a time."""


class DrafterRun(Rounds):
    """Its examples are prompts that have no answer yet, or with `own_answers` the rows as they are."""

    command = "train-drafter"
    adapter_name = Drafting.adapter_name
    stacks_adapter = True
    free_options = ("generation_batch_size", "generation_token_budget")
    rounds = 1

    def __init__(self, settings: DrafterSettings, answering: AnswerSettings) -> None:
        if answering.samples > 1:
            raise LoraKitError("--samples does not apply: each prompt is answered once. Leave it out.")
        if settings.own_answers and settings.system:
            raise LoraKitError("--own-answers takes the rows as they are. Leave out --system, or put it in the rows.")
        self._settings, self._answering = settings, answering
        self._drafting = Drafting(settings.draft_block, settings.noise_draws)
        self.results: dict[str, Any] = {}

    def options(self) -> dict[str, Any]:
        given = self._answering.model_dump(mode="json", exclude_unset=True)
        return self._settings.model_dump(mode="json") | dict.fromkeys(self._answering.options()) | given

    def describe(self, model: Model) -> str:
        return self._drafting.describe(model)

    def check(self, model: Model) -> dict[str, Any]:
        check_model(model)
        self._plain = model.decoding(**self._answering.for_decoding()).replace(batch_size=self._answering.batch_size)
        return {}

    def read(self, model: Model, sources: Sequence[str], settings: DataSettings) -> Sequence[Example]:
        self.check(model)
        if self._settings.own_answers:
            return super().read(model, sources, settings)
        if settings.overlong not in ("drop", "error"):
            raise LoraKitError(f"--overlong {settings.overlong} would change the question. Use drop or error.")
        prompts = Prompts(model, sources, ReadSettings.take_from(settings.given()), system=self._settings.system)
        limit, canvas = min(settings.max_length, model.max_length or settings.max_length), self._plain.max_new_tokens
        kept, dropped = [], []
        for prompt in prompts:
            if len(prompt.ids) + canvas <= limit:
                kept.append(_answered(prompt.ids, []))
            else:
                dropped.append(prompt.where)
        if dropped:
            count, first = len(dropped), dropped[0]
            problem = f"{count:,} prompts leave no room for {canvas:,} new tokens within {limit:,}, first {first}."
            advice = "Lower --max-new-tokens, or raise --max-length."
            if settings.overlong == "error" or not kept:
                raise LoraKitError(f"{problem} {advice}")
            log.warning(f"{problem} They are dropped. {advice}")
        return kept

    def adapter_files(self) -> dict[str, str]:
        return self._drafting.adapter_files()

    def lengths(self, example: Example) -> Sequence[int]:
        to_come = 0 if self._settings.own_answers else self._plain.max_new_tokens
        return [self._drafting.lengths(example)[0] + (1 + self._settings.noise_draws) * to_come]

    def train_round(self, model: Model, current: Round) -> TrainResult:
        assert isinstance(current.reading, DataSettings)
        with quiet():  # its notices have been given
            rows = {name: self.read(model, sources, current.reading) for name, sources in current.sources.items()}
        seed = current.options["seed"] if self._answering.seed is None else self._answering.seed
        plain, examples = self._plain.replace(seed=seed), {}
        for name, own in _used(rows, current.options).items():
            whole = own if self._settings.own_answers else _answer(model, own, plain, current, _FILES[name])
            examples[name] = [example for example in whole if len(drafted_positions(example))]
            if short := len(whole) - len(examples[name]):
                problem = f"{short:,} of {len(whole):,} answers are a single token, which leaves nothing to draft."
                if not examples[name] and name == "data":
                    raise LoraKitError(f"{problem} Give prompts with longer answers.")
                log.warning(f"{problem} They are left out.")
        self._drafting.keep_phrases(examples["data"])
        run = current.train(model, self._drafting, examples["data"], examples.get("eval_data") or None)
        if not (measured := examples.get("eval_data")):
            log.warning("No answer is held out, so the gain is measured on training prompts, which flatters it.")
        prompts = [each.ids[: max(1, each.answer.argmax())] for each in (measured or examples["data"])[:_MEASURED]]
        saved = model.stack_adapter(current.folder)  # with its phrases
        try:
            gain = measure_gain(model, saved, prompts, self._answering.for_decoding() | {"seed": seed})
        finally:
            model.remove_adapter(saved)
        self.results = {"examples": run.examples} | gain
        return run


def _answered(prompt: Any, answer: Sequence[int]) -> Example:
    ids = np.array([*prompt, *answer], dtype=np.int64)
    return Example(ids, np.arange(len(ids)) >= len(prompt))


def _used(rows: Mapping[str, Sequence[Example]], options: Mapping[str, Any]) -> dict[str, list[Example]]:
    """The held-out rows, and as many others as the steps will read, so that no answer is written in vain."""
    order = np.random.default_rng(options["seed"]).permutation(len(rows["data"])).tolist()
    held = 0 if "eval_data" in rows else min(_HELD_OUT, math.ceil((len(order) - 1) / 10))
    needed = options["steps"] * options["batch_size"] if options.get("steps") else len(order)
    if held:
        log.info(f"Holding out {held} of the {len(order):,} rows. --eval-data or --eval-split chooses others.")
    held_out = list(rows.get("eval_data") or (rows["data"][index] for index in order[:held]))
    return {"data": [rows["data"][index] for index in sorted(order[held:][:needed])], "eval_data": held_out}


def _answer(
    model: Model, prompts: Sequence[Example], settings: DecodeSettings, current: Round, name: str
) -> list[Example]:
    """The answers are written to the round's file, unless an earlier start did that."""
    path = current.folder / name
    if not on_main_process(path.exists):
        with current.json_lines(name) as write, progress("Generating", len(prompts)) as advance:
            for answer in answer_all(model, enumerate(prompt.ids for prompt in prompts), settings):
                write(answer._asdict())
                advance()
    answers = on_main_process(lambda: _read_answers(path, len(prompts)))
    return [_answered(prompt.ids, answer) for prompt, answer in zip(prompts, answers, strict=True)]


def _read_answers(path: Path, count: int) -> list[list[int]]:
    with contextlib.suppress(ValueError, KeyError, TypeError):
        answers = [list(map(int, json.loads(line)["ids"])) for line in path.read_bytes().splitlines()]
        if len(answers) == count:
            return answers
    raise LoraKitError(f"{path} was changed, and no longer has an answer for each prompt. Start again in a new folder.")


def _check_plan(plan: DrafterPlan) -> None:
    """A drafter has one rank and one scale, which is all that SGLang reads."""
    if odd := [name for name in ("select", "rslora", "dropout") if getattr(plan, name)]:
        raise LoraKitError(
            f"A drafter takes no {odd[0]}: it has one rank, alpha / rank for its scale, and no dropout. Leave it out."
        )


@configurable
@takes(ModelSettings, DrafterPlan, DataSettings, DrafterSettings, AnswerSettings, DrafterTraining)
def train_drafter(
    model: Model | str | os.PathLike[str],
    data: Data,
    output: str | os.PathLike[str],
    *,
    eval_data: Data | None = None,
    callbacks: Sequence[Callback] = (),
    **options: Unpack[DrafterOptions],
) -> DrafterResult:
    """Train a drafter for a causal model with its active adapter, if any, which is left as it is.

    `data` needs only prompts. `options` are those of `lora-kit train-drafter`. The rest is as for `lora_kit.train`.
    """
    rest: dict[str, Any] = dict(options)
    objective = DrafterRun(DrafterSettings.take_from(rest), AnswerSettings.take_from(rest))
    plan, training = DrafterPlan.take_from(rest), DrafterTraining.take_from(rest)
    _check_plan(plan)
    rest |= {"rank": plan.rank, "batch_size": training.batch_size, "lr": training.lr} | plan.given() | training.given()
    try:
        run = train(model, data, output, eval_data=eval_data, objective=objective, callbacks=callbacks, **rest)
        model = run.model
    finally:
        if isinstance(model, Model) and objective.adapter_name in model.adapter_info:
            model.remove_adapter(objective.adapter_name)
    return DrafterResult(**vars(run) | objective.results)
