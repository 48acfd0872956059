"""Finds the reward that a name stands for."""

import contextlib
import functools
import importlib.util
import pkgutil
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lora_kit.builtin.scores.matching import Matcher, MathMatcher
from lora_kit.builtin.scores.reward_files import RewardFile
from lora_kit.commands import LoraKitError

RewardSource = str | Callable[..., Any]
_MATCHERS: dict[str, Callable[[], Matcher]] = {
    "exact": Matcher,
    "number": lambda: Matcher("number"),
    "math": MathMatcher,
}
_FROM_PYTHON = "python:"


class Reward(NamedTuple):
    name: str
    source: str
    """As a config file has it."""
    scorer: Matcher | Callable[..., Any]
    file: str | None = None
    running: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext


def find_rewards(sources: RewardSource | Sequence[RewardSource]) -> list[Reward]:
    """Each under a name of its own."""
    run_file = functools.cache(RewardFile)
    found = [_find(each, run_file) for each in (sources if isinstance(sources, list | tuple) else [sources])]
    if not found:
        raise LoraKitError("There is no reward. Give at least one with --reward.")
    names = [reward.name for reward in found]
    return [
        reward._replace(name=f"{name}_{names[: index + 1].count(name)}") if names.count(name) > 1 else reward
        for index, (name, reward) in enumerate(zip(names, found, strict=True))
    ]


def _find(source: Any, run_file: Callable[[Path], RewardFile]) -> Reward:
    if callable(source):
        name = getattr(getattr(source, "func", source), "__name__", type(source).__name__)
        return Reward(name, _FROM_PYTHON + name, source)
    source = str(source)
    if source in _MATCHERS:
        return Reward(source, source, _MATCHERS[source]())
    if source.startswith("regex:"):
        return Reward("regex", source, _pattern_reward(source.removeprefix("regex:")))
    if source.startswith(_FROM_PYTHON):
        raise LoraKitError(f"The reward '{source}' was given as a function. Run that program, or use FILE.py:FUNCTION.")
    file, _, name = source.rpartition(":")
    if file.endswith(".py"):
        loaded = run_file(path := Path(file).expanduser().resolve())
        return Reward(name, f"{path}:{name}", _function(loaded.module, name, str(path)), str(path), loaded.running)
    if source.endswith(".py") or not (dotted := re.fullmatch(r"([^\W\d]\w*(?:\.\w+)*)[.:](\w+)", source)):
        raise LoraKitError(
            f"--reward cannot be {source!r}. Use: {', '.join(_MATCHERS)}, regex:PATTERN, FILE.py:FUNCTION or "
            "MODULE.FUNCTION."
        )
    with _current_folder_first():
        if own := _module_file(dotted[1]):
            loaded = run_file(own)
            return Reward(dotted[2], source, _function(loaded.module, dotted[2], dotted[1]), str(own), loaded.running)
        try:
            module = pkgutil.resolve_name(f"{dotted[1]}:")
        except (Exception, SystemExit) as error:
            raise LoraKitError(
                f"Cannot import {dotted[1]}: {type(error).__name__}: {error}. Install it, or give --reward "
                "FILE.py:FUNCTION."
            ) from error
    function = _function(module, dotted[2], dotted[1])
    return Reward(dotted[2], source, function, getattr(getattr(function, "__code__", None), "co_filename", None))


@contextlib.contextmanager
def _current_folder_first() -> Iterator[None]:
    """As with `python -m`."""
    sys.path.insert(0, folder := str(Path.cwd()))
    try:
        yield
    finally:
        sys.path.remove(folder)
        sys.path += [folder] * (folder not in sys.path)


def _module_file(name: str) -> Path | None:
    """Of a plain module in a package that is not imported yet, which may need far more than its rewards do."""
    top, *rest = name.split(".")
    package = importlib.util.find_spec(top) if rest and top not in sys.modules else None
    folders = package and package.origin and package.submodule_search_locations
    files = (Path(folder, *rest).with_suffix(".py").resolve() for folder in folders or ())
    return next(filter(Path.is_file, files), None)


def _function(module: Any, name: str, where: str) -> Callable[..., Any]:
    if callable(function := getattr(module, name, None)):
        return function
    defined = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
    raise LoraKitError(f"{where} has no function '{name}'. Choose from: {', '.join(defined) or 'none'}.")


def _pattern_reward(pattern: str) -> Callable[..., list[float]]:
    try:
        compiled = re.compile(pattern, re.DOTALL)
    except re.error as error:
        raise LoraKitError(f"--reward regex:{pattern} is not a regular expression: {error}. Fix it.") from None

    def matches(completions: list[Any]) -> list[float]:
        texts = (each if isinstance(each, str) else each[0]["content"] for each in completions)
        return [float(bool(compiled.fullmatch(text) or compiled.fullmatch(text.strip()))) for text in texts]

    return matches
