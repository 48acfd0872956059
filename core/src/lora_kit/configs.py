"""Gathers a command's options from flags or keywords, a config file, and other tools' names for them."""

import collections
import functools
import inspect
import itertools
import os
import re
import tomllib
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast

from lora_kit.common import LoraKitError, log, suggest
from lora_kit.data.reading.streams import open_text
from lora_kit.plugin import Translation
from lora_kit.plugin.choices import decoding_options, objective_options
from lora_kit.plugin.registry import registry
from lora_kit.settings import (
    CONFIG_VERSION,
    FROM_PYTHON,
    RUN_CONFIG,
    RUN_MARK,
    DecodeSettings,
    Settings,
    flag,
    overruled_by,
)
from lora_kit.settings.spellings import our_name, respelt

_MOST_CHARACTERS, _MOST_VALUES, _MOST_PROBLEMS = 1_000_000, 100_000, 100
_F = TypeVar("_F", bound=Callable[..., Any])


def configurable(function: _F) -> _F:
    """Let a function that `takes` options have them from a `config` or a `peft_config` too, or under others' names."""
    parameters, groups = inspect.signature(function).parameters, vars(function)["_groups"]

    @functools.wraps(function)
    def configured(*arguments: Any, config: Any = None, **keywords: Any) -> Any:
        added = decoding_options().options().keys() - DecodeSettings.options().keys()
        known = {*parameters, *vars(function)["_options"], *objective_options().options(), *added}
        if config is None and keywords.keys() <= known:
            return function(*arguments, **keywords)
        placed = dict(zip(parameters, arguments, strict=False))
        options = gather_options(keywords | placed, config, known, groups, left_to_callee=keywords)
        for name, each in parameters.items():
            if each.default is each.empty and each.kind != each.VAR_KEYWORD and name not in options:
                raise LoraKitError(f"`{name}` is required. Give it as an argument, or in the config.")
        return function(*arguments, **{name: value for name, value in options.items() if name not in placed})

    vars(configured)["_is_configurable"] = True  # for `make docs`
    return cast(_F, configured)


def gather_options(
    given: Mapping[str, Any],
    config: Any,
    known: Collection[str],
    groups: Sequence[type[Settings]],
    left_to_callee: Collection[str] = (),
) -> dict[str, Any]:
    """Under our names. What is `given` overrules the config, and one error names all that is wrong with either."""
    ours = {name: value for name, value in given.items() if name in known and value is not None}
    theirs = {name: value for name, value in given.items() if name not in known and value is not None}
    if config is None and not theirs:
        return ours
    config = {} if config is None else config
    path = Path(config).expanduser() if isinstance(config, str | os.PathLike) else None
    stored = _read_config(path) if path else dict(config) if isinstance(config, Mapping) else {"args": config}

    def without(options: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
        return {key: each for key, each in options.items() if our_name(key, known) not in names}

    def with_ours(options: Mapping[str, Any]) -> dict[str, Any]:
        """They overrule what was not typed beside them, such as an object's fields."""
        typed = {key: each for key, each in options.items() if key in theirs}
        return respelt(without(options, overruled_by(ours)) | typed | ours, known)

    command, settled = stored.pop("command", None), with_ours(_translated(theirs, ours, known).options)
    kept = without(stored, {*theirs, *overruled_by(settled)})
    found = _translated({key: each for key, each in (kept | theirs).items() if each is not None}, ours, known)
    options, problems = with_ours(found.options), dict(found.problems)
    for key in [key for key in options if key not in known and key not in left_to_callee][:_MOST_PROBLEMS]:
        hint = f" The file is for `lora-kit {command}`." if command and key in stored else suggest(key, known)
        problems[flag(key) if key in theirs else key] = f"This option is unknown.{hint or ' Leave it out.'}"
    if found.unneeded:
        log.warning(f"These need nothing here, or are overruled: {', '.join(found.unneeded)}.")
    lines = [f"{key}: {advice}" for key, advice in problems.items()]
    bad = _bad_values(options, groups) if problems or path else []
    if problems or bad:
        opening = f"Change these options{f', of {path} or the flags' * bool(path)}. --help lists ours."
        raise LoraKitError("\n  ".join([opening, *lines, *bad]) if problems else "\n".join(bad))
    if path and path.name == RUN_CONFIG and path.with_name(RUN_MARK).exists() and "output" not in settled:
        _check_not_moved(path, options.get("output", path.parent))
    return options


def _translated(options: dict[str, Any], settled: Mapping[str, Any], known: Collection[str]) -> Translation:
    found = Translation(options, [], {})
    for plugin in reversed(registry().plugins):
        if own := plugin.hooks.translate(options=found.options, settled=settled, known=known):
            found = Translation(own.options, found.unneeded + own.unneeded, found.problems | own.problems)
    return found


def _bad_values(options: Mapping[str, Any], groups: Sequence[type[Settings]]) -> list[str]:
    lines = []
    for group in groups:
        try:
            group.take_from(dict(options))
        except LoraKitError as error:
            lines += [line for line in str(error).splitlines() if " is required." not in line]
    return list(dict.fromkeys(lines))


def _check_not_moved(path: Path, output: object) -> None:
    if Path(str(output)).resolve() != path.parent.resolve():
        raise LoraKitError(
            f"{path} names the output {output}, so its run was moved or copied. Say which folder you mean, "
            f"as in --output {path.parent}."
        )


def _read_config(path: Path) -> dict[str, Any]:
    found = {str(key).replace("-", "_"): value for key, value in _parse(path).items() if value is not None}
    if (version := found.pop("format_version", CONFIG_VERSION)) != CONFIG_VERSION:
        raise LoraKitError(
            f"{path} has format_version {version}, and this lora-kit reads {CONFIG_VERSION}. Upgrade it."
        )
    if found.get("command") == FROM_PYTHON:
        raise LoraKitError(
            f"{path} is of a run that took its data, its adapter or its objective from Python, so it cannot repeat it. "
            "Run the program again or, to use just these options, delete the line with `command` from a copy."
        )
    return found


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
