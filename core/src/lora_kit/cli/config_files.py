"""Reads the file that --config names."""

import collections
import itertools
import os
import re
import tomllib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from lora_kit.common import LoraKitError, suggest
from lora_kit.data.reading.streams import open_text
from lora_kit.settings import CONFIG_VERSION, FROM_PYTHON, RUN_CONFIG, RUN_MARK, overruled_by
from lora_kit.settings.spellings import refuse_foreign, respelt

_MOST_CHARACTERS, _MOST_VALUES = 1_000_000, 100_000


def read_config(path: Path, known: Sequence[str], flags: Mapping[str, Any]) -> dict[str, Any]:
    """The file's options, less those that `flags` overrule."""
    found = {str(key).replace("-", "_"): value for key, value in _parse(path).items() if value is not None}
    if (version := found.pop("format_version", CONFIG_VERSION)) != CONFIG_VERSION:
        raise LoraKitError(
            f"{path} has format_version {version}, and this lora-kit reads {CONFIG_VERSION}. Upgrade it."
        )
    if (command := found.pop("command", None)) == FROM_PYTHON:
        raise LoraKitError(
            f"{path} is of a run that took its data, its adapter or its objective from Python, so it cannot repeat it. "
            "Run the program again or, to use just these options, delete the line with `command` from a copy."
        )
    found = respelt(found, known)
    if unknown := [key for key in found if key not in known]:
        refuse_foreign(unknown[0], f"In {path}, {unknown[0]}")
        hint = f" The file is for `lora-kit {command}`." if command else suggest(unknown[0], known)
        raise LoraKitError(f"{path} has the unknown key '{unknown[0]}'.{hint} The keys are the flags of --help.")
    options = {name: value for name, value in found.items() if name not in overruled_by(flags)}
    is_runs_own = path.name == RUN_CONFIG and path.with_name(RUN_MARK).exists()
    if is_runs_own and Path(str(options.get("output", path.parent))).resolve() != path.parent.resolve():
        raise LoraKitError(
            f"{path} names the output {options['output']}, so its run was moved or copied. Say which folder you mean, "
            f"as in --output {path.parent}."
        )
    return options


def _parse(path: Path) -> Mapping[Any, Any]:
    if path.suffix.lower() not in (".toml", ".yaml", ".yml"):
        raise LoraKitError(f"The config file {path} must be TOML or YAML. Give it the ending .toml or .yaml.")
    values = _read(path, _load_toml) if path.suffix.lower() == ".toml" else read_yaml(path) or {}
    if not isinstance(values, Mapping):
        raise LoraKitError(f"{path} should map option names to values, such as `lr: 0.001`.")
    if twice := [key for key in values if "-" in str(key) and str(key).replace("-", "_") in values]:
        raise LoraKitError(f"{path} has the key '{twice[0]}' twice, in two spellings. Keep one.")
    return values


def read_yaml(path: str | os.PathLike[str]) -> Any:
    """The values in a user's small YAML file. A repeated key, or aliases that expand without end, are refused."""
    return _read(Path(path), _load_yaml)


def _read(path: Path, load: Callable[[str], Any]) -> Any:
    import yaml

    with open_text(path) as file:
        text = file.read(_MOST_CHARACTERS + 1)
    try:
        if len(text) > _MOST_CHARACTERS:
            raise ValueError(f"it is over the limit of {_MOST_CHARACTERS:,} characters")
        return load(text)
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        reason = "it is nested too deeply" if isinstance(error, RecursionError) else error
        if "set_int_max_str_digits" in str(error):
            raise LoraKitError(f"{path} has a number of thousands of digits. Give one below 2**63.") from error
        raise LoraKitError(f"Cannot read the config file {path}: {reason}. Check its syntax.") from error


def _load_toml(text: str) -> Any:
    if re.search(r"(?:\.[ \t]*+[\w\"'-]++[ \t]*+){100}", text):  # the parser's time for a dotted key is quadratic
        raise RecursionError
    return tomllib.loads(text)


def _load_yaml(text: str) -> Any:
    import yaml

    pending, count = [yaml.compose(text, yaml.SafeLoader)], 0
    while pending and (node := pending.pop()):  # an alias is visited as often as it would be expanded
        inside = [] if isinstance(node, yaml.ScalarNode) else node.value
        if node.tag.endswith(":int") and re.fullmatch(r"[-+]?0[\d_]+|.*:.*", node.value):
            raise ValueError(f"YAML reads {node.value} in base 8 or 60. Write it plainly, or in quotes")
        if isinstance(node, yaml.MappingNode):
            keys = collections.Counter(key.value for key, _ in inside if isinstance(key.value, str))
            if twice := [key for key in keys if keys[key] > 1]:
                raise ValueError(f"it has the key '{twice[0]}' twice")
            inside = list(itertools.chain(*inside))
        if (count := count + len(inside)) > _MOST_VALUES:
            raise ValueError(f"with its aliases expanded, it is over the limit of {_MOST_VALUES:,} values")
        pending += inside
    return yaml.safe_load(text)
