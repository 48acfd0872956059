"""Builds a command's flags from groups of settings, and fills them in from a config file."""

import inspect
import json
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic.fields import FieldInfo

from lora_kit.cli.help import OTHERS, USUAL, heading
from lora_kit.common import LoraKitError, log
from lora_kit.common.errors import printable
from lora_kit.configs import gather_options
from lora_kit.settings import Settings, flag
from lora_kit.settings.base import short_repr
from lora_kit.settings.describing import meaning, plain_type

ModelArgument = Annotated[
    str,
    typer.Argument(
        metavar="MODEL", help="Hub id, model folder or file, backbone, or adapter folder.", show_default=False
    ),
]
DataOption = Annotated[
    list[str], typer.Option(help="File, folder or Hub data set (owner/name:split). Can be repeated.")
]
HeldOutOption = Annotated[list[str] | None, typer.Option(help="Held-out data, given as --data is.")]
RunOption = Annotated[str, typer.Option(help="The run's folder.")]
SystemOption = Annotated[str | None, typer.Option(help="System prompt, for conversations that have none.")]
RewardOption = Annotated[
    list[str] | None,
    typer.Option(help="exact, number, math, regex:PATTERN, FILE.py:FUNCTION or MODULE.FUNCTION. Can be repeated."),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
_CONFIG = Annotated[Path | None, typer.Option(help="TOML or YAML file with any of these options. Flags win.")]


def command(*groups: type[Settings]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a function a flag for each field of these groups, and --config.

    The function's own parameters are annotated as for Typer. The groups' options that were set reach it in `**options`.
    A config file can supply both kinds.
    """

    def decorate(function: Callable[..., None]) -> Callable[..., None]:
        own = {p.name: p for p in inspect.signature(function).parameters.values() if p.kind != p.VAR_KEYWORD}
        fields = {name: field for group in groups for name, field in group.options().items()}

        def run(config: Path | None, other_flags: str | None, **flags: Any) -> None:
            given = {name: value for name, value in flags.items() if value is not None and value != []}
            values = gather_options(json.loads(other_flags or "{}") | given, config, [*own, *fields], groups)
            if lacking := [_spelt(p) for name, p in own.items() if name not in values and p.default is p.empty]:
                rest = f", as {'are' if lacking[2:] else 'is'} {' and '.join(lacking[1:])}" * bool(lacking[1:])
                raise LoraKitError(
                    f"{lacking[0]} is required{rest}. Give it on the command line or in --config; see --help."
                )
            for name, parameter in own.items():
                if name in values and name not in given:
                    values[name] = _own_value(name, values[name], parameter.annotation.__origin__)
            if "model" in own:  # importing PyTorch alone takes seconds
                log.info(f"Opening {printable(str(values['model']))} ...")
            function(**values)

        # A command names its groups from the model on to its own purpose, so help takes them in reverse.
        headings = {name: heading(group, name) for group in reversed(groups) for name in group.options()}
        order = [*(name for name in USUAL if name in fields), *(n for g in reversed(groups) for n in _own_first(g))]
        annotations = {name: p.annotation for name, p in own.items()}
        annotations |= {name: option for name in order if (option := _option(name, fields[name], headings[name]))}
        annotations |= {"config": _CONFIG, "other_flags": Annotated[str | None, typer.Option(OTHERS, hidden=True)]}
        parameters = [
            inspect.Parameter(n, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=a)
            for n, a in annotations.items()
        ]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__name__, run.__doc__, run.__annotations__ = function.__name__, function.__doc__, annotations
        return run

    return decorate


def _spelt(parameter: inspect.Parameter) -> str:
    marker = parameter.annotation.__metadata__[0]
    return str(marker.metavar) if isinstance(marker, typer.models.ArgumentInfo) else flag(parameter.name)


def _own_first(group: type[Settings]) -> list[str]:
    """The group's options, with those under its own title before the inherited ones."""
    return sorted(group.options(), key=lambda name: heading(group, name) != group.model_config.get("title"))


def _option(name: str, field: FieldInfo, section: str) -> Any:
    """Typer's annotation for a field, or None if only a config file can hold it."""
    kind = plain_type(field)
    if typing.get_origin(kind) is tuple and getattr(typing.get_args(kind)[0], "model_fields", None):
        return None
    spelt = flag(name)
    if kind is bool and not name.startswith("no_"):
        spelt += f"/--no-{spelt[2:]}"  # to overrule a config file
    is_hidden = isinstance(field.json_schema_extra, dict) and "hidden" in field.json_schema_extra
    listed = "LIST" if typing.get_origin(kind) is tuple else None
    option = typer.Option(
        spelt, help=meaning(field), show_default=False, metavar=listed, hidden=is_hidden, rich_help_panel=section
    )
    taken = kind if kind in (bool, int, float) else list[str] if typing.get_origin(kind) is tuple else str
    return Annotated[taken | None, option]


def _own_value(name: str, value: Any, kind: Any) -> Any:
    import pydantic

    takes_list = list[str] in (kind, *typing.get_args(kind))
    try:
        return pydantic.TypeAdapter(kind).validate_python([value] if takes_list and isinstance(value, str) else value)
    except pydantic.ValidationError as error:
        raise LoraKitError(
            f"In the config file, {name} cannot be {short_repr(value)}: {error.errors()[0]['msg']}."
        ) from None
