"""Changes to tasks of lm-eval's own that cannot be loaded, or that score right answers as wrong."""

import functools
import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import datasets
import huggingface_hub

from lora_kit import LoraKitError
from lora_kit.commands import cached_folder

# lm-eval has no public way to change a task before its data is loaded. All that we use of its private names is here.
_MOVED = "This lm-eval builds its tasks in another way. Upgrade plugin-lm-eval, or run: pip install lm-eval==0.4.13"
try:
    from lm_eval.tasks._factory import TaskFactory
    from lm_eval.tasks._yaml_loader import load_yaml as load_yaml
except ImportError as error:
    raise LoraKitError(_MOVED) from error

Config = dict[str, Any]
_FENCE = "```"


def repair_tasks(manager: Any, metadata: Config, preset: str | None) -> None:
    if not (hasattr(manager, "_factory") and hasattr(TaskFactory, "_load_full_config")):
        raise LoraKitError(_MOVED)
    manager._factory = _RepairingFactory(metadata, preset)  # noqa: SLF001


class _RepairingFactory(TaskFactory):
    """Builds tasks for a `TaskManager`. A task's `metadata` says what was changed, and so do the results."""

    def __init__(self, metadata: Config, preset: str | None) -> None:
        super().__init__(meta=metadata)
        self._repairs = [_cmmlu, _mbpp_instruct, *[_mmlu_generative] * (preset == "dream-instruct")]

    def _load_full_config(self, *arguments: Any, **options: Any) -> Config:
        config: Config = super()._load_full_config(*arguments, **options)
        for repair in self._repairs:
            if note := repair(config):
                config["metadata"]["repair"] = note
        if callable(process := config.get("process_docs")):
            config["process_docs"] = _once_for_each_split(process)
        return config


def _once_for_each_split(process: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """lm-eval processes the rows for the prompts and again for the scores, and GPQA would shuffle its choices anew."""
    done: dict[int, tuple[Any, Any]] = {}

    @functools.wraps(process)
    def processed(rows: Any) -> Any:
        if id(rows) not in done:
            done[id(rows)] = rows, process(rows)  # the rows are held, so that no others get their id
        return done[id(rows)][1]

    return processed


def _cmmlu(config: Config) -> str | None:
    """The data set is a script, which `datasets` refuses to run. All it did was read an archive beside it."""
    name = "haonan-li/cmmlu"
    # A local folder of that name, or a revision in a task's file, is the user's own way to the rows.
    if config.get("dataset_path") != name or Path(name).is_dir() or config.get("dataset_kwargs"):
        return None
    archive = huggingface_hub.hf_hub_download(name, "cmmlu_v1_0_1.zip", repo_type="dataset")
    subject, splits = config["dataset_name"], ("dev", "test")

    def unpack(folder: Path) -> None:  # older releases of `datasets` cannot read within a local archive
        with zipfile.ZipFile(archive) as packed:
            for split in splits:
                (folder / f"{split}.csv").write_bytes(packed.read(f"{split}/{subject}.csv"))

    folder = cached_folder("cmmlu", [archive, subject], unpack)
    files = {split: str(folder / f"{split}.csv") for split in splits}
    columns = ["Question", "A", "B", "C", "D", "Answer"]
    # As text, or a choice such as 1.50 or None would change.
    features = datasets.Features(dict.fromkeys(columns, datasets.Value("string")))
    options = {"data_files": files, "usecols": columns, "features": features, "na_filter": False}
    config.update(dataset_path="csv", dataset_name=None, dataset_kwargs=options)
    return "its rows are read from the data set's archive, without its script"


def _mbpp_instruct(config: Config) -> str | None:
    """The prompt opens a block of code, and lm-eval's filter takes the answer's first word for the block's language."""
    for step in (step for each in config.get("filter_list") or () for step in each["filter"]):
        function = step.get("filter_fn")
        if getattr(function, "__module__", None) == "lm_eval.tasks.mbpp.utils":
            step["filter_fn"] = _code_blocks
            return "the code keeps its first word, which lm-eval's filter drops"
    return None


def _code_blocks(responses: list[list[str]], docs: list[Config]) -> list[list[str]]:
    def code(text: str) -> str:
        before, _, after = text.partition(_FENCE)
        opens_again = not before.strip() or after.startswith("python")
        return after.partition("\n")[2].partition(_FENCE)[0] if opens_again else before

    return [[code(text) for text in own] for own in responses]


def _mmlu_generative(config: Config) -> str | None:
    """Dream's makers score the letter that starts an answer. lm-eval compares the whole line, so "B. Paris" fails."""
    is_lm_evals = config.get("dataset_path") == "cais/mmlu"
    if not is_lm_evals or not re.fullmatch(r"mmlu_\w+_generative", str(config.get("task"))):
        return None
    letter = {"function": "regex", "regex_pattern": r"(?i)^\W*([A-D])(?:[^\w\s]|\s*$)"}
    config["filter_list"] = [{"name": "get_response", "filter": [letter, {"function": "take_first"}]}]
    return "only the letter that starts an answer is compared, as Dream's makers do"
