"""Reads the file that --config names."""

import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lora_kit.common import LoraKitError, suggest
from lora_kit.settings import CONFIG_VERSION, FROM_PYTHON, RUN_CONFIG, RUN_MARK, overruled_by


def read_config(path: Path, known: Sequence[str], flags: Mapping[str, Any]) -> dict[str, Any]:
    """The file's options, less those that `flags` overrule."""
    found = {str(key).replace("-", "_"): value for key, value in _parse(path).items() if value is not None}
    if (version := found.pop("format_version", CONFIG_VERSION)) != CONFIG_VERSION:
        raise LoraKitError(
            f"{path} has format_version {version}, and this lora-kit reads {CONFIG_VERSION}. Upgrade it."
        )
    if (command := found.pop("command", None)) == FROM_PYTHON:
        raise LoraKitError(
            f"{path} is of a run that took its adapter or its objective from Python, so it cannot repeat that run. "
            "Run the program again or, to use just these options, delete the line with `command` from a copy."
        )
    if unknown := [key for key in found if key not in known]:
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
    import yaml

    if path.suffix.lower() not in (".toml", ".yaml", ".yml"):
        raise LoraKitError(f"The config file {path} must be TOML or YAML. Give it the ending .toml or .yaml.")
    try:
        raw = path.read_bytes()
        text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        values = tomllib.loads(text) if path.suffix.lower() == ".toml" else yaml.safe_load(text) or {}
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise LoraKitError(f"Cannot read the config file {path}: {error}. Check its path and its syntax.") from error
    if not isinstance(values, Mapping):
        raise LoraKitError(f"{path} should map option names to values, such as `lr: 0.001`.")
    return values
