"""`distill`: answer the prompts, train on those answers by certainty forcing, and measure the passes saved."""

import contextlib
import functools
import itertools
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Unpack

from lora_kit import Answer, Callback, LoraKitError, Model, Prompt, Round, Rounds, TrainResult, answer_all, train
from lora_kit.commands import (
    Data,
    DataSettings,
    DecodeSettings,
    GenerationSettings,
    Inputs,
    ModelSettings,
    Plan,
    TrainSettings,
    configurable,
    decoding_options,
    log,
    progress,
    quiet,
    takes,
)
from lora_kit.processes import on_main_process
from lora_kit.scores import RewardSource
from lora_kit_rl.certainty import CertaintyForcing
from lora_kit_rl.judging import Judge
from lora_kit_rl.keywords import DistillOptions
from lora_kit_rl.prompts import FREE_OPTIONS, answered, read_prompts, recorded
from lora_kit_rl.settings import DistillSettings, DistillTraining, take_with_defaults

_FILES = {"data": "generations.jsonl", "eval_data": "held-out-generations.jsonl"}
_MEASURED = 100  # training prompts, if none is held out
_SAME_AFTERWARDS = ("max_new_tokens", "batch_size", "token_budget", "seed", "temperature", "top_k", "top_p", "stop")
_KEPT_OPTIONS = ("decoder", "block_length", "cache", "cache_refresh", "guidance", "end_penalty")


@dataclass(frozen=True, kw_only=True)
class DistillResult(TrainResult):
    """`before` and `after` have the mean `passes`, any `exact_match` and `reward`, and the `agreement` with the
    first answers.
    """

    before: dict[str, float] = field(default_factory=dict)
    after: dict[str, float] = field(default_factory=dict)


class Distill(Rounds):
    command = "distill"
    free_options = (*FREE_OPTIONS, "extract")
    rounds = 1

    def __init__(self, settings: DistillSettings, generation: GenerationSettings, judge: Judge) -> None:
        if generation.samples > 1:
            raise LoraKitError("--samples does not apply: each prompt is answered once. Leave it out.")
        self._settings, self._generation, self._judge = settings, generation, judge
        self.measures: dict[str, Any] = {}

    def read(self, model: Model, sources: Sequence[str], settings: DataSettings) -> Sequence[Prompt]:
        self.check(model)
        check = functools.partial(self._judge.check, model)
        return read_prompts(model, sources, settings, self._settings.system, self._teacher.max_new_tokens, check)

    def lengths(self, example: Prompt) -> Sequence[int]:
        return [len(example.ids) + self._teacher.max_new_tokens] * 2

    def options(self) -> dict[str, Any]:
        sources = {"reward": self._judge.rewards and self._judge.rewards.sources}
        return sources | self._settings.model_dump(mode="json") | recorded(self._generation)

    def input_paths(self) -> Inputs:
        return {"reward": self._judge.rewards.files if self._judge.rewards else []}

    def describe(self, model: Model) -> str:
        return "certainty forcing on the model's own answers"

    def check(self, model: Model) -> dict[str, Any]:
        self._teacher = model.decoding(**self._generation.for_decoding())
        if not model.backbone.is_diffusion or model.mask_id is None:
            raise LoraKitError(
                f"`distill` teaches filling a canvas of masks in fewer passes, and {model.backbone.name} has none. "
                "Use a masked-diffusion backbone."
            )
        try:
            model.decoding(**self._rule())
        except LoraKitError:
            raise LoraKitError(
                f"The decoder '{self._teacher.decoder}' has no --entropy-threshold, which the distilled adapter needs. "
                "Give --decoder confidence."
            ) from None
        return {}

    def _rule(self) -> dict[str, Any]:
        kept = {name: value for name, value in self._generation.for_decoding().items() if name in _KEPT_OPTIONS}
        rule = {"entropy_threshold": self._settings.max_entropy, "threshold": None}
        return kept | rule | {"max_new_tokens": self._teacher.max_new_tokens}

    def train_round(self, model: Model, current: Round) -> TrainResult:
        assert isinstance(current.reading, DataSettings)
        seed = current.options["seed"] if self._generation.seed is None else self._generation.seed
        teacher, prompts, answers, examples = self._teacher.replace(seed=seed), {}, {}, {}
        for name, sources in current.sources.items():
            with quiet():  # its notices have been given
                prompts[name] = self.read(model, sources, current.reading)
            answers[name], is_kept = self._first_answers(model, prompts[name], teacher, current, name)
            pairs = itertools.compress(zip(prompts[name], answers[name], strict=True), is_kept)
            examples[name] = [answered(prompt.ids, answer.ids) for prompt, answer in pairs]
        objective = CertaintyForcing(self._settings.entropy_weight, teacher, self._rule())
        run = current.train(model, objective, examples["data"], examples.get("eval_data") or None)
        self._measure(model, teacher, prompts, answers)
        return run

    def _first_answers(
        self, model: Model, prompts: Sequence[Prompt], settings: DecodeSettings, current: Round, name: str
    ) -> tuple[list[Answer], list[bool]]:
        """And whether each is to be learnt. They are written to the round's file, unless an earlier start did that."""
        path = current.folder / _FILES[name]
        if not on_main_process(path.exists):
            answers = list(answer_prompts(model, prompts, settings))
            is_kept = on_main_process(lambda: self._judge.keeps(model, prompts, answers, is_training=name == "data"))
            with current.json_lines(path.name) as write:
                for prompt, answer, kept in zip(prompts, answers, is_kept, strict=True):
                    write({"row": prompt.where, **answer._asdict(), "kept": kept})
        return on_main_process(lambda: _read_answers(path, len(prompts)))

    def _measure(
        self,
        model: Model,
        teacher: DecodeSettings,
        prompts: Mapping[str, Sequence[Prompt]],
        answers: Mapping[str, Sequence[Answer]],
    ) -> None:
        if "eval_data" not in prompts:
            log.warning(f"With no --eval-data, the result is measured on the first {_MEASURED} training prompts.")
        measured = prompts.get("eval_data") or prompts["data"][:_MEASURED]
        before = answers.get("eval_data") or answers["data"][:_MEASURED]
        others = {name: getattr(teacher, name) for name in _SAME_AFTERWARDS}
        after = list(answer_prompts(model, measured, model.decoding(**others)))
        for name, own in (("before", before), ("after", after)):
            self.measures[name] = on_main_process(functools.partial(self._judge.measure, model, measured, own, before))
        first, last = self.measures["before"], self.measures["after"]
        scores = [name for name in ("exact_match", "reward") if name in first and name in last]
        if lower := [name for name in scores if last[name] < first[name]]:
            log.warning(
                f"The {lower[0].replace('_', ' ')} fell from {first[lower[0]]:.3g} to {last[lower[0]]:.3g}. A stricter "
                "rule takes more passes and errs less: choose one with `eval --sweep entropy-threshold=0.05,0.1,0.2`."
            )


def _read_answers(path: Path, count: int) -> tuple[list[Answer], list[bool]]:
    """A file without `kept` is from a release that kept them all."""
    with contextlib.suppress(ValueError, KeyError, TypeError):
        rows = list(map(json.loads, path.read_bytes().splitlines()))
        if len(answers := [Answer(*(row[name] for name in Answer._fields)) for row in rows]) == count:
            return answers, [row.get("kept", True) for row in rows]
    raise LoraKitError(f"{path} was changed, and no longer has an answer for each prompt. Start again in a new folder.")


def answer_prompts(model: Model, prompts: Sequence[Prompt], settings: DecodeSettings) -> Iterator[Answer]:
    with progress("Generating", len(prompts)) as advance:
        for answer in answer_all(model, enumerate(prompt.ids for prompt in prompts), settings):
            yield answer
            advance()


@configurable
@takes(ModelSettings, Plan, DataSettings, GenerationSettings, DistillTraining, DistillSettings)
def distill(
    model: Model | str | os.PathLike[str],
    data: Data,
    output: str | os.PathLike[str],
    *,
    eval_data: Data | None = None,
    reward: RewardSource | Sequence[RewardSource] | None = None,
    callbacks: Sequence[Callback] = (),
    **options: Unpack[DistillOptions],
) -> DistillResult:
    """As `lora_kit.train`, on the model's own answers to the prompts. `options` are those of `lora-kit distill`.

    Answers are left out if the rows show them to be wrong or, if it is given as to `grpo`, a `reward` does.
    """
    rest: dict[str, Any] = dict(options)
    settings = DistillSettings.take_from(rest)
    objective = Distill(settings, decoding_options(GenerationSettings).take_from(rest), Judge(settings, reward))
    rest |= take_with_defaults(DistillTraining, TrainSettings, rest)
    run = train(model, data, output, eval_data=eval_data, objective=objective, callbacks=callbacks, **rest)
    return DistillResult(**vars(run), **objective.measures)
