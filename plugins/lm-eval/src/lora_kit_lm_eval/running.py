"""`lora-kit benchmark`: checks all that it can, then runs each task on the base or the adapter, or both."""

import datetime
import os
import time
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple, Unpack

from lora_kit import LazyModel, LoraKitError, Model, Untuned
from lora_kit.commands import DecodeSettings, ModelSettings, decoding_options, flag, log, split_options, takes
from lora_kit.processes import gather, on_main_process, process_count, sync_errors
from lora_kit_lm_eval.keywords import BenchmarkOptions
from lora_kit_lm_eval.model import FOR_LIKELIHOODS_TOO, Counts, LoraKitLM, check_one_sample
from lora_kit_lm_eval.outputs import check_outputs, saving
from lora_kit_lm_eval.presets import preset_options
from lora_kit_lm_eval.replicas import check_same
from lora_kit_lm_eval.results import RESULTS, plain, predictions, scores
from lora_kit_lm_eval.settings import PromptSettings, RequestSettings, RunSettings
from lora_kit_lm_eval.tasks import SEEDS, Benchmark, Catalogue, check_distinct, check_may_run

Location = str | os.PathLike[str]
_PACKAGES = ("lora-kit", "plugin-lm-eval", "lm-eval", "torch", "transformers")


class _Variant(NamedTuple):
    """A model to score. `untuned` is given for the base of a comparison."""

    model: Model
    adapter: str | None
    origin: dict[str, Any]
    untuned: Untuned | None = None


class _BenchmarkLM(LoraKitLM):
    def __init__(self, variant: _Variant, options: Mapping[str, Any]) -> None:
        super().__init__(variant.model, **options)
        self._untuned = variant.untuned

    def settle(self, name: str, task: Any) -> dict[str, Any]:
        """The settings that a task will run with."""
        shared = self._settings.model_dump(exclude={"draws"}) | {"max_length": self.max_length}
        if task.OUTPUT_TYPE == "generate_until":
            asked = dict(task.get_config("generation_kwargs") or {})
            try:
                return shared | {"decoding": self._decoding_for(asked).plain()}
            except (LoraKitError, TypeError, ValueError) as error:
                # The message may name a flag whose value came from the task's file.
                raise LoraKitError(
                    f"{name} cannot generate with your options and its generation_kwargs, {asked}: {error}"
                ) from error
        if not self.model.objective.has_likelihood(self.model):
            raise LoraKitError(
                f"{name} compares likelihoods, and {self.model.backbone.name} has neither those nor a bound. Choose "
                "tasks that generate, such as gsm8k."
            )
        self.model.log_likelihood([], [], **self._likelihood_options)
        return shared | {"likelihood": self._likelihood_options}

    def outcome(self) -> tuple[Counts, list[str], dict[Any, list[str]]]:
        """Of the requests so far: their counts, the generation_kwargs that were left out, and their reasoning."""
        return self._counts, sorted(self._ignored), self._reasoning

    def _usable(self, options: dict[str, Any]) -> dict[str, Any]:
        return self._untuned.decoding_options(options) if self._untuned else options


class _Run(NamedTuple):
    benchmark: Benchmark
    variant: _Variant
    lm: _BenchmarkLM
    settings: dict[str, Any]


@sync_errors()
@takes(ModelSettings, RunSettings, PromptSettings, RequestSettings, DecodeSettings)
def benchmark(
    model: Model | str | os.PathLike[str],
    tasks: str | Sequence[str],
    *,
    include_path: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None = None,
    **options: Unpack[BenchmarkOptions],
) -> dict[str, Any]:
    """Return the `scores` of lm-eval's tasks, and the `runs` that they came from with every setting.

    `model` is a loaded model, or anything that `load` takes. `options` are those of `lora-kit benchmark`.
    """
    groups = split_options(options, ModelSettings, RunSettings, PromptSettings, RequestSettings, decoding_options())
    loading, settings, prompts, requests, decoding = groups
    check_one_sample(decoding)
    on_main_process(lambda: check_outputs(settings))
    results: dict[str, Any] = {**RESULTS, "complete": False, "scores": [], "runs": []}
    lines: list[dict[str, Any]] = []
    with saving(results, lines, settings) as save:
        source = model.source.name if isinstance(model, Model) else str(model)
        # Tasks that make prompts of given lengths load the tokenizer that this names.
        facts = {"pretrained": loading.tokenizer or source}
        catalogue = Catalogue(_names(tasks), _folders(include_path), facts, settings.preset)
        length = decoding.given().get("max_new_tokens")
        presets = {name: preset_options(settings.preset, name, length) for name in catalogue.names}
        for name in catalogue.names:
            check_may_run(name, catalogue.runs_code(name), settings.confirm_run_unsafe_code)
        benchmarks = [
            Benchmark(catalogue, name, prompts.with_defaults(preset), settings.confirm_run_unsafe_code)
            for name, preset in presets.items()
        ]
        check_distinct(benchmarks)
        model = LazyModel(model, loading).load()
        _warn_of_idle_options(model, benchmarks, prompts, requests, decoding)
        variants = _variants(model, settings, benchmarks)
        runs = []
        for each in benchmarks:
            own = (
                requests.with_defaults(presets[each.name]).given() | decoding.with_defaults(presets[each.name]).given()
            )
            runs += [_plan(variant, each, own) for variant in variants]
        results |= _facts(model, groups)
        check_same([results["model"]["base"], results["model"]["adapter"], settings.limit], "their models or --limit")
        for run in runs:
            _run(run, settings, results, lines)
            save()
        results["complete"] = True
    return gather(results)[0]


def _names(tasks: str | Sequence[str]) -> list[str]:
    given = [tasks] if isinstance(tasks, str | os.PathLike) else tasks
    if names := [name.strip() for each in given for name in str(each).split(",") if name.strip()]:
        return names
    raise LoraKitError("--tasks names no task. Give one or more, such as gsm8k,hellaswag.")


def _folders(include_path: Location | Sequence[Location] | None) -> list[Path]:
    given = [include_path] if isinstance(include_path, str | os.PathLike) else include_path or []
    folders = [Path(each).expanduser() for each in given]
    for folder in folders:
        if not folder.is_dir():
            raise LoraKitError(f"--include-path {folder} is not a folder. Give the one that holds your tasks' files.")
    return folders


def _variants(model: Model, settings: RunSettings, benchmarks: Sequence[Benchmark]) -> list[_Variant]:
    adapter = model.active_adapter
    is_undecided = any("apply_chat_template" not in each.prompts.given() for each in benchmarks)
    if adapter and is_undecided and not settings.preset and model.chat.template != "raw":
        log.info("Prompts are plain text. If the adapter was trained on chats, add --apply-chat-template.")
    given = _Variant(model, adapter, model.origin())
    if not settings.compare_base:
        return [given]
    base = Untuned(model)
    with base.model.using_adapter(None):
        return [_Variant(base.model, None, base.model.origin(), base), given]


def _warn_of_idle_options(
    model: Model,
    benchmarks: Sequence[Benchmark],
    prompts: PromptSettings,
    requests: RequestSettings,
    decoding: DecodeSettings,
) -> None:
    kinds = {task.OUTPUT_TYPE for each in benchmarks for task in each.tasks.values()}
    generates, scores_pairs = "generate_until" in kinds, bool(kinds & {"loglikelihood", "multiple_choice"})
    has_bound = model.backbone.is_diffusion and kinds != {"generate_until"}
    has_chats = any(each.prompts.apply_chat_template for each in benchmarks)
    given = prompts.given() | requests.given() | decoding.given()
    for names, applies, reason in (
        (sorted(decoding.given().keys() - set(FOR_LIKELIHOODS_TOO)), generates, "no task generates"),
        (["draws"], has_bound, "no task takes a diffusion model's likelihoods"),
        (["add_eos_token"], scores_pairs or not requests.add_eos_token, "no task scores continuations"),
        (["fewshot_as_multiturn"], has_chats, "prompts are not chats. Add --apply-chat-template"),
    ):
        if not applies and (idle := [flag(name) for name in names if name in given]):
            log.warning(f"{', '.join(idle)} will have no effect: {reason}.")


def _plan(variant: _Variant, benchmark: Benchmark, options: Mapping[str, Any]) -> _Run:
    """Settles each task's settings, so that none is refused after hours of work on the others."""
    if variant.untuned and not variant.model.backbone.is_diffusion:
        options = _without_diffusion(benchmark.name, options)
    lm = _BenchmarkLM(variant, options)
    with variant.model.using_adapter(variant.adapter):
        tasks = {name: benchmark.prompts.model_dump() | lm.settle(name, task) for name, task in benchmark.tasks.items()}
    return _Run(benchmark, variant, lm, tasks)


def _without_diffusion(name: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """For the causal base of a converted model, whose likelihoods are exact."""
    dropped = [option for option in ("add_eos_token", "guidance") if options.get(option)]
    if dropped:
        flags = ", ".join(map(flag, dropped))
        log.info(f"The base is no diffusion model, so it runs {name} without {flags}.")
    return {option: value for option, value in options.items() if option not in dropped}


def _facts(model: Model, groups: Sequence[Any]) -> dict[str, Any]:
    return plain(
        {
            "date": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            "model": model.origin(),
            "options": {name: value for group in groups for name, value in group.given().items()},
            "task_seeds": SEEDS,
            "device": str(model.device),
            "processes": process_count(),
            "packages": {name: metadata.version(name) for name in _PACKAGES},
        }
    )


def _run(run: _Run, settings: RunSettings, results: dict[str, Any], lines: list[dict[str, Any]]) -> None:
    name, variant, started = run.benchmark.name, "adapter" if run.variant.adapter else "base", time.monotonic()
    log.info(f"Running {name} on the {variant}.")
    with run.lm.model.using_adapter(run.variant.adapter):
        found = run.benchmark.run(run.lm, settings.limit, settings.predictions is not None)
    rows, (counts, ignored, reasoning) = scores(found, variant), run.lm.outcome()
    tasks = {
        task: own | {"num_fewshot": found["n-shot"].get(task), "config": found["configs"].get(task)}
        for task, own in run.settings.items()
    }
    facts = {"name": name, "model": variant, "seconds": round(time.monotonic() - started, 3), **vars(counts)}
    facts |= {"origin": run.variant.origin, "ignored_generation_kwargs": ignored, "tasks": tasks}
    record = plain(facts)
    lines += list(predictions(found, variant, reasoning))  # whole or not at all, if Ctrl-C comes now
    results.update(scores=results["scores"] + rows, runs=[*results["runs"], record])
    # At once, so that not even a kill or a full disk loses a score.
    for row in [row for row in rows if row["task"] == name] or rows:
        log.info(f"  {row['task']}  {row['metric']}  {row['filter']}  {row['value']}")
    for task in sorted(run.benchmark.tasks.keys() - {row["task"] for row in rows}):
        log.warning(f"{task} gave no score. Check that lm-eval has the names in its metric_list for its output_type.")
    if counts.cut_off_answers:
        log.warning(f"{counts.cut_off_answers:,} of {counts.answers:,} answers were cut off by --max-new-tokens.")
