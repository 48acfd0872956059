"""Says what options mean, for a command's help and for a function's docstring."""

import inspect
import types
import typing
from collections.abc import Callable
from typing import Annotated, Any, Literal, TypeVar

from pydantic.fields import FieldInfo

from lora_kit.settings.base import Settings

OPTIONS_HEADING = "\n\nOptions:\n"
_F = TypeVar("_F", bound=Callable[..., Any])


def plain_type(field: FieldInfo) -> Any:
    """Without None, and without its validators."""
    kind: Any = field.annotation
    while typing.get_origin(kind) in (typing.Union, types.UnionType, Annotated):
        kind = typing.get_args(kind)[0]
    return kind


def meaning(field: FieldInfo) -> str:
    """Its description, its choices and its default."""
    choices = typing.get_args(kind) if typing.get_origin(kind := plain_type(field)) is Literal else ()
    default = ",".join(field.default) if isinstance(field.default, tuple) else field.default
    text = " ".join(filter(None, [field.description, f"One of: {', '.join(choices)}." * bool(choices)]))
    has_default = (
        not field.is_required() and default not in (None, "") and default is not False and "Default" not in text
    )
    return text + f" Default: {default}." * has_default


def takes(*groups: type[Settings]) -> Callable[[_F], _F]:
    """List these groups' options in the docstring of a function that takes them as keywords."""

    def decorate(function: _F) -> _F:
        own = inspect.signature(function).parameters
        fields = {name: field for group in groups for name, field in group.options().items() if name not in own}
        lines = "\n".join(f"    {name}: {meaning(field)}" for name, field in fields.items())
        function.__doc__ = inspect.cleandoc(function.__doc__ or "") + OPTIONS_HEADING + lines
        vars(function).update(_options=fields, _groups=groups)  # for `make docs` and `configurable`
        return function

    return decorate
