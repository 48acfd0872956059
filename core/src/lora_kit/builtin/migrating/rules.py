"""Puts other tools' keys into ours. A rule takes the keys that it understands, and the rest are left as they are."""

import contextlib
import math
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from lora_kit.builtin.migrating.objects import keys_of
from lora_kit.builtin.migrating.tables import ONLY, RENAMED, UNNEEDED, VALUES
from lora_kit.commands import flag
from lora_kit.plugin import Translation

_USUAL_BATCH = 8  # of transformers, on each device
_SWITCHES = ("use_peft", "lora")
_LORA_KEYS = re.compile(r"lora_\w+|r|target_modules|modules_to_save|use_(rslora|dora)")
_DLLM_DATA = re.compile(r"([^\[\]]+)(?:\[train:(\d+)(?:, ?test:(\d+))?\])?")


def translate(options: Mapping[str, Any], settled: Mapping[str, Any], known: Collection[str]) -> Translation:
    keys = _Keys(options, settled, known)
    for rule in (_objects, _renamed, _values, _dtype, _adapter, _length, _batch, _data, _rewards, _fixed):
        rule(keys)
    return Translation(keys.ours | keys.left, keys.unneeded, keys.problems)


class _Keys:
    def __init__(self, options: Mapping[str, Any], settled: Mapping[str, Any], known: Collection[str]) -> None:
        self.left, self.settled, self.known = dict(options), settled, known
        self.ours: dict[str, Any] = {}
        self.unneeded: list[str] = []
        self.problems: dict[str, str] = {}

    def take(self, key: str, default: Any = None) -> Any:
        """Unless the command has an option of that name. A flag's text is read as a config would hold it."""
        return default if key in self.known or key not in self.left else _plain(self.left.pop(key))

    def peek(self, *names: str, default: Any = None) -> Any:
        every = {**self.ours, **self.left, **self.settled}
        return next((_plain(every[name]) for name in names if name in every), default)

    def drop(self, key: str) -> None:
        self.left.pop(key, None)
        self.unneeded.append(key)

    def put(self, key: str, option: str, value: Any) -> None:
        """Our own name for an option comes before theirs."""
        if option not in self.known:
            self.problems[key] = "This command has no such option. Leave it out."
        elif option in self.left or option in self.settled:
            self.unneeded.append(key)
        else:
            self.ours[option] = value

    def refuse(self, key: str, option: str, advice: str) -> None:
        """Unless the user has given that option already."""
        if option in self.left or option in self.settled:
            self.unneeded.append(key)
        else:
            self.problems[key] = advice

    def count(self, key: str, default: int) -> int:
        if type(value := self.take(key, default)) is int and value > 0:
            return value
        self.problems[key] = "Give a whole number above 0."
        return default


def _plain(value: Any) -> Any:
    if isinstance(value, str) and value.lower() in ("true", "false"):
        return value.lower() == "true"
    for kind in (int, float) if isinstance(value, str) else ():
        with contextlib.suppress(ValueError):
            return kind(value)
    return value


def _is_among(value: Any, choices: Collection[Any]) -> bool:
    return (value or "") in list(choices) if isinstance(value, list | dict) else value in list(choices)


def _objects(keys: _Keys) -> None:
    if (arguments := keys.take("args")) is not None:
        keys.left = keys_of("args", arguments) | keys.left
    if (config := keys.take("peft_config")) is None:
        return
    own = keys_of("peft_config", config)
    for key in keys.left.keys() & set(_SWITCHES):
        keys.drop(key)
    if own.pop("peft_type", "LORA") != "LORA":
        keys.problems["peft_config"] = "Only LoRA is trained here. Give a LoraConfig."
        return
    targets = own.setdefault("target_modules", "qv")  # PEFT's default for most models
    if isinstance(targets, str) and not re.fullmatch(r"[\w-]+", targets):
        keys.refuse("target_modules", "targets", "Give a list of names, in place of a regular expression.")
        del own["target_modules"]
    keys.left = {key: value for key, value in own.items() if key not in ("revision", "task_type")} | keys.left


def _renamed(keys: _Keys) -> None:
    for option, names in RENAMED.items():
        for key in (key for key in names if key in keys.left and key not in keys.known):
            keys.put(key, option, keys.left.pop(key))
    if keys.left.get("model_revision") == "main":  # the default, and refused for a folder
        keys.drop("model_revision")
    if "num_generations" in keys.left and keys.left.get("top_k") == 0:
        keys.drop("top_k")


def _values(keys: _Keys) -> None:
    for key in [key for key in keys.left if key in VALUES]:  # flags come last, and so count
        option, meanings = VALUES[key]
        if (value := keys.take(key)) is None:
            continue
        if not _is_among(value, meanings):
            taken = ", ".join(str(each).lower() for each in meanings)
            keys.refuse(key, option, f"{value!r:.60} has no counterpart. Give one of: {taken}. See {flag(option)}.")
        elif meanings[value] is None:
            keys.unneeded.append(key)
        else:
            keys.put(key, option, meanings[value])
    if keys.ours.get("overwrite") and keys.peek("resume"):
        del keys.ours["overwrite"]
        keys.unneeded.append("overwrite_output_dir")


def _dtype(keys: _Keys) -> None:
    """Mixed precision decides the products' dtype, and so comes first."""
    if (dtype := keys.take("torch_dtype")) is not None:
        if "dtype" in keys.ours:
            return keys.unneeded.append("torch_dtype")
        keys.put("torch_dtype", "dtype", dtype)
    elif "bf16" in keys.unneeded and "dtype" in keys.known and keys.peek("dtype") is None:  # it is turned off
        keys.unneeded.remove("bf16")
        keys.put("bf16", "dtype", "fp32")


def _adapter(keys: _Keys) -> None:
    for key in _SWITCHES:
        if (wanted := keys.take(key)) is False:
            keys.put(key, "full", True)
        elif wanted is not None:
            keys.unneeded.append(key)
    for key in list(filter(_LORA_KEYS.fullmatch, keys.left)) if keys.peek("full") is True else ():
        keys.drop(key)


def _length(keys: _Keys) -> None:
    """As transformers: `max_steps` overrules the epochs unless negative, and `warmup_steps` the ratio unless 0."""
    if type(steps := _plain(keys.left.get("max_steps"))) is int:
        for key in keys.left.keys() & {"max_steps" if steps < 0 else "num_train_epochs"}:
            keys.drop(key)
    if keys.left.keys() >= {"warmup_steps", "warmup_ratio"}:
        keys.drop("warmup_ratio" if _plain(keys.left["warmup_steps"]) else "warmup_steps")
    total = keys.peek("steps", "max_steps")
    for key, option in (("eval_steps", "eval_every"), ("save_steps", "save_every")):
        if isinstance(share := _plain(keys.left.get(key)), float) and 0 < share < 1:
            del keys.left[key]
            if type(total) is int:
                keys.put(key, option, math.ceil(share * total))
            else:
                keys.refuse(key, option, "Give a number of steps, in place of a share of the run.")


def _batch(keys: _Keys) -> None:
    """Ours counts a whole step over all processes, and for groups of answers their prompts."""
    names = ("per_device_train_batch_size", "gradient_accumulation_steps", "grad_accum_steps")
    if "lr" not in keys.known or not (given := [name for name in names if name in keys.left]):
        return
    if "grad_accum_steps" in given and "batch_size" in keys.left:  # d1's, which is of one device
        keys.left[names[0]] = keys.left.pop("batch_size")
    elif "grad_accum_steps" in given:
        for name in given:
            del keys.left[name]
        keys.problems["grad_accum_steps"] = "Leave it out, and give a whole step's examples as --batch-size."
        return
    from lora_kit.processes import process_count  # which loads PyTorch

    size = math.prod(keys.count(name, default) for name, default in zip(names, (_USUAL_BATCH, 1, 1), strict=True))
    processes, group = keys.peek("gpus", default=process_count()), keys.peek("group_size", "num_generations", default=8)
    split = keys.peek("tp_size", default=processes) if keys.peek("parallel") == "tp" else 1
    if all(type(each) is int and each > 0 for each in (processes, group, split)):  # or their own checks say why not
        size *= 1 if keys.peek("device_map") else max(1, processes // split)
        keys.put(given[0], "batch_size", math.ceil(size / group) if "group_size" in keys.known else size)


def _data(keys: _Keys) -> None:
    if "data" not in keys.known:
        return
    columns = {"dataset_text_field": "text", "text_field": "text", "dataset_prompt_column": "prompt"}
    for key in (key for key in columns if key in keys.left):
        if (column := keys.left.pop(key)) == columns[key]:
            keys.unneeded.append(key)
        else:
            keys.put(key, "columns", [*keys.ours.get("columns", ()), f"{columns[key]}={column}"])
    if keys.take("dataset") is not None:
        keys.refuse("dataset", "data", "Give the rows as --data: a file, or a Hub data set as owner/name:config:split.")
    strategies = {
        key: keys.take(key) for key in ("eval_strategy", "evaluation_strategy", "do_eval") if key in keys.left
    }
    evaluates = any(each not in (False, "no") for each in strategies.values())
    parts = {
        key: str(keys.left.pop(key)) for key in list(keys.left) if re.fullmatch(r"dataset_(name|config|\w+_split)", key)
    }
    if (name := parts.get("dataset_name")) and "data" not in keys.settled:
        is_local, start = Path(name).expanduser().exists(), ":".join(filter(None, [name, parts.get("dataset_config")]))
        if is_local:  # it is read whole
            usual = ("dataset_name", "dataset_test_split")
            for key in (key for key in parts if key not in usual and parts[key] not in ("train", "default")):
                keys.problems[key] = "A file or folder is read whole. Leave it out, and give --data just those rows."
        keys.put("dataset_name", "data", name if is_local else f"{start}:{parts.get('dataset_train_split', 'train')}")
        if evaluates and not is_local and not keys.peek("eval_split"):
            keys.put("dataset_test_split", "eval_data", f"{start}:{parts.get('dataset_test_split', 'test')}")
    else:
        keys.unneeded += parts
    if (listed := keys.take("dataset_args")) is not None:
        _dllm_data(keys, str(listed))
    if evaluates and keys.peek("eval_data") is None and not keys.peek("eval_split"):
        keys.problems[next(iter(strategies))] = (
            "There is nothing held out. Add --eval-data or --eval-split, or leave it out."
        )
    else:
        keys.unneeded += strategies


def _dllm_data(keys: _Keys, listed: str) -> None:
    """Such as owner/name[train:10000,test:1000]+owner/other. The held-out rows follow the others."""
    found = [match for each in listed.split("+") if (match := _DLLM_DATA.fullmatch(each.strip()))]
    if len(found) <= listed.count("+"):
        return keys.refuse("dataset_args", "data", "Give the rows as --data owner/name:config:split.")
    keys.put("dataset_args", "data", [f"{each[1]}:train[:{each[2]}]" if each[2] else each[1] for each in found])
    held_out = [f"{each[1]}:train[{each[2]}:{int(each[2]) + int(each[3])}]" for each in found if each[3]]
    if held_out and "data" in keys.ours:
        keys.put("dataset_args", "eval_data", held_out)


def _rewards(keys: _Keys) -> None:
    if (given := keys.take("reward_funcs")) is None:
        return
    rewards = ["math" if each == "accuracy" else each for each in (given if isinstance(given, list) else [given])]
    if bare := [each for each in rewards if isinstance(each, str) and re.fullmatch(r"(?!math$)\w+", each)]:
        advice = f"Say where to find {', '.join(bare)}: as FILE.py:FUNCTION, MODULE.FUNCTION or regex:PATTERN."
        return keys.refuse("reward_funcs", "reward", advice)
    keys.put("reward_funcs", "reward", rewards)


def _fixed(keys: _Keys) -> None:
    if isinstance(named := keys.left.get("callbacks"), list) and any(isinstance(each, str) for each in named):
        keys.known = {*keys.known} - {"callbacks"}  # open-r1's are names, and ours are functions
    loss = "sigmoid" if "reference" in keys.known else "nll"
    only = ONLY | {"loss_type": ((loss,), "Each command has one loss. Leave it out.")}
    for key in [key for key in keys.left if key not in keys.known]:
        if key in UNNEEDED or (key in only and _is_among(_plain(keys.left[key]), only[key][0])):
            keys.drop(key)
        elif key in only:
            del keys.left[key]
            keys.problems[key] = only[key][1]
