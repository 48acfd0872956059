"""Finds lm-eval's tasks and the user's own, and loads their data."""

import contextlib
import difflib
import io
import os
import random
import re
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import datasets
import numpy as np
from datasets.arrow_writer import SchemaInferenceError
from datasets.exceptions import DatasetGenerationError
from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED
from lm_eval.evaluator import evaluate
from lm_eval.tasks import TaskManager

from lora_kit import LoraKitError
from lora_kit.commands import log
from lora_kit.processes import is_main_process
from lora_kit_lm_eval.model import LoraKitLM
from lora_kit_lm_eval.repairs import load_yaml, repair_tasks
from lora_kit_lm_eval.settings import PromptSettings

# Those of lm-eval's own command, so that the prompts are the same.
SEEDS = {"random": DEFAULT_RANDOM_SEED, "numpy": DEFAULT_OTHER_SEED, "fewshot": DEFAULT_OTHER_SEED}
_CONSENT = "HF_ALLOW_CODE_EVAL"
_DEFINING_KEYS = {"group", "dataset_path", "include"}
_RESAMPLES = 100_000  # for a standard error that has no formula


class Catalogue:
    """The tasks, groups and tags that some names or patterns stand for."""

    def __init__(
        self, patterns: Sequence[str], folders: Sequence[Path], metadata: Mapping[str, Any], preset: str | None = None
    ) -> None:
        for path in (path for folder in folders for path in sorted(folder.glob("**/*.yaml"))):
            if ".ipynb_checkpoints" not in path.parts:  # which lm-eval leaves out too
                _check_readable(path)
        self.manager = TaskManager(include_path=list(folders), include_defaults=False, metadata=dict(metadata))
        # Reading lm-eval's thousands of files takes seconds, which the user's own tasks can do without.
        if any(isinstance(config, str) for pattern in patterns for config in self._configs(pattern)):
            self.manager = TaskManager(include_path=list(folders), metadata=dict(metadata))
        repair_tasks(self.manager, dict(metadata), preset)
        matches = (self.manager.match_tasks([each]) or [_as_file(each, self.manager)] for each in patterns)
        self.names = list(dict.fromkeys(name for found in matches for name in found))

    def runs_code(self, name: str) -> bool:
        """Known without loading the task, which for some already runs code."""
        return any(isinstance(config, Mapping) and config.get("unsafe_code") for config in self._configs(name))

    def undefined_members(self, name: str) -> list[str]:
        """Those of a group that neither it nor another file defines."""
        found = list(self._configs(name))
        configs = [each for each in found if isinstance(each, Mapping)]
        inline = [each.get("group") or each.get("task") for each in configs if each.keys() & _DEFINING_KEYS]
        return [each for each in found if isinstance(each, str) and each not in (name, *inline)]

    def _configs(self, member: Any, within: tuple[str, ...] = ()) -> Iterator[Mapping[str, Any] | str]:
        """Of a name or a group's member, and of all that it holds. A name that is not known stands for itself."""
        if isinstance(member, Mapping):
            yield member
            for part in (member.get("task"), member.get("group")):
                for each in filter(None, part if isinstance(part, list) else [part]):
                    yield from self._configs(each, within)
        elif (entry := self.manager.task_index.get(member)) is None:
            yield str(member)
        elif member not in within:  # a tag has no config, and its `tags` are its tasks
            yield from self._configs(entry.cfg or {"task": sorted(entry.tags)}, (*within, member))


class Benchmark:
    """One name's tasks, with their data."""

    def __init__(self, catalogue: Catalogue, name: str, prompts: PromptSettings, may_run_code: bool) -> None:
        self.name, self.prompts, self._may_run_code = name, prompts, may_run_code
        random.seed(SEEDS["random"])
        np.random.seed(SEEDS["numpy"])
        advice = "Check its file, and that its data set and the packages that it needs can be reached."
        if unknown := catalogue.undefined_members(name):
            advice = f"No file defines its {', '.join(unknown)}: check the spelling, and --include-path. {advice}"
        with self._in_lm_eval("could not be loaded", advice):
            self._loaded = catalogue.manager.load([name])
        self._random_states: Any = random.getstate(), np.random.get_state()  # some tasks shuffle their choices
        self.tasks: dict[str, Any] = self._loaded["tasks"]
        if not self.tasks:
            raise LoraKitError(f"{name} holds no task. Fix its file.")
        repairs = {(task.get_config("metadata") or {}).get("repair") for task in self.tasks.values()}
        for repair in sorted(filter(None, repairs)):
            log.info(f"{name} differs from lm-eval's own: {repair}.")
        for own_name, task in self.tasks.items():
            check_may_run(own_name, getattr(task, "UNSAFE_CODE", False), may_run_code)
            if getattr(task, "MULTIMODAL", False):
                raise LoraKitError(f"{own_name} has images or sound, and lora-kit takes only text. Leave it out.")
            own = task.get_config("num_fewshot")
            if own == 0 and prompts.num_fewshot:
                log.warning(f"{own_name} is defined without solved examples, so --num-fewshot does not apply to it.")
            shots = own if own == 0 or prompts.num_fewshot is None else prompts.num_fewshot
            task.set_config("num_fewshot", shots or 0)
            if shots:  # now, and not after the tasks before it have run
                advice = f"If {own_name} has too few solved examples for {shots} in a prompt, lower --num-fewshot."
                with self._in_lm_eval("could not write a prompt", advice), contextlib.redirect_stderr(io.StringIO()):
                    task.build_all_requests(limit=1)

    def run(self, model: LoraKitLM, limit: int | None, keep_samples: bool) -> dict[str, Any]:
        """lm-eval's results. Every call has the same prompts."""
        random.setstate(self._random_states[0])
        np.random.set_state(self._random_states[1])
        for task in self.tasks.values():
            task.set_fewshot_seed(SEEDS["fewshot"])
        with self._in_lm_eval("failed", "Check its templates, metrics and data, and --num-fewshot."):
            return evaluate(
                lm=model,
                task_dict=self._loaded,
                limit=limit,
                bootstrap_iters=_RESAMPLES if is_main_process() else 0,
                log_samples=keep_samples,
                system_instruction=self.prompts.system,
                apply_chat_template=self.prompts.apply_chat_template,
                fewshot_as_multiturn=self.prompts.fewshot_as_multiturn,
                confirm_run_unsafe_code=self._may_run_code,
            )

    @contextlib.contextmanager
    def _in_lm_eval(self, outcome: str, advice: str) -> Iterator[None]:
        """A block of lm-eval's code and the task's, which may print and may raise anything."""
        # The code metrics ask for consent too. And `datasets` would tell the Hub even of a local file that it reads.
        adds_consent = self._may_run_code and _CONSENT not in os.environ
        if adds_consent:
            os.environ[_CONSENT] = "1"
        counts, datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = datasets.config.HF_UPDATE_DOWNLOAD_COUNTS, False
        try:
            with contextlib.redirect_stdout(sys.stderr):
                yield
        except (LoraKitError, MemoryError):
            raise
        except Exception as error:
            if isinstance(error, RuntimeError) and _passed_through_model(error):
                raise  # of the device or of another process, which core explains
            raise LoraKitError(f"The task {self.name} {outcome} ({_cause(error)}). {advice}") from error
        finally:
            datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = counts
            if adds_consent:
                os.environ.pop(_CONSENT, None)


def _cause(error: BaseException) -> str:
    if isinstance(error, DatasetGenerationError) and error.__cause__:  # its own words name no cause
        error = error.__cause__
    is_empty = isinstance(error, StopIteration | SchemaInferenceError)
    return "a split has no rows" if is_empty else f"{type(error).__name__}: {error}"


def check_may_run(name: str, runs_code: bool, is_allowed: bool) -> None:
    if runs_code and not is_allowed:
        raise LoraKitError(
            f"{name} runs the code that the model writes, with your permissions. In a sandbox, add "
            "--confirm-run-unsafe-code."
        )


def check_distinct(benchmarks: Sequence[Benchmark]) -> None:
    """Scores are known by their task, and a group can change its members' settings."""
    holders: dict[str, str] = {}
    for benchmark in benchmarks:
        for task in benchmark.tasks:
            if (first := holders.setdefault(task, benchmark.name)) != benchmark.name:
                raise LoraKitError(
                    f"Both {first} and {benchmark.name} would run {task}. Give --tasks only one of them."
                )


def _passed_through_model(error: Exception) -> bool:
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_globals.get("__name__") == LoraKitLM.__module__ for frame, _ in frames)


def _check_readable(path: Path) -> None:
    """lm-eval passes over such a file in silence, and would run its own task of that name, or a tag without it."""
    try:
        load_yaml(path, resolve_func=False)
    except Exception as error:
        if path.is_file() and re.search(rb"""\b(task|group)["']?\s*:""", path.read_bytes()):
            problem = " ".join(str(error).split())
            raise LoraKitError(f"{path} cannot be read ({problem}). Fix it, or move it out of the folder.") from None


def _as_file(name: str, manager: TaskManager) -> str:
    """For a name that is no task's: it must be a task's file."""
    if name.endswith(".yaml") and Path(name).expanduser().is_file():
        return name
    near = difflib.get_close_matches(name, manager.all_tasks, n=3)
    raise LoraKitError(
        f"There is no task '{name}'.{' Did you mean ' + ' or '.join(near) + '?' if near else ''} `lm-eval ls tasks` "
        "lists them, and --include-path adds a folder of your own .yaml files."
    )
