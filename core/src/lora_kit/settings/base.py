"""What every group of options can do, with errors in the user's terms."""

import reprlib
from collections.abc import Collection, Mapping
from typing import Any, Self

import pydantic
from pydantic.fields import FieldInfo

from lora_kit.common import LoraKitError
from lora_kit.settings.spellings import our_name, respelt, unknown

CONFIG_VERSION = 1  # of config files, whose keys are the options below
RUN_CONFIG, RUN_MARK = "config.toml", ".lora-kit-run"  # the config that a run writes, and a marker beside it
FROM_PYTHON = "python"  # such a config's `command`, if no command could repeat the run
_CUT_TO_THE_MODELS_LIMIT = ("max_length", "max_new_tokens")  # transformers writes "no limit" as int(1e30)
_ALTERNATIVES = ({"steps", "epochs"}, {"resume", "overwrite"}, {"adapter", "no_adapter"})


def overruled_by(given: Collection[str]) -> set[str]:
    """The options that a default or a config file may not set once these are given: they and their alternatives."""
    return set(given).union(*(pair for pair in _ALTERNATIVES if not pair.isdisjoint(given)))


def flag(name: str) -> str:
    """An option's spelling on the command line."""
    return "--" + name.replace("_", "-")


def short_repr(value: object) -> str:
    try:
        return reprlib.repr(value)
    except ValueError:  # Python does not write out an integer that long
        return "a number of thousands of digits"


class Settings(pydantic.BaseModel):
    """A group of options. A field's name is its config key and, with dashes, its flag.

    In a command's help, the options stand under the `title` of the group's `model_config`, or else its docstring.
    """

    model_config = pydantic.ConfigDict(
        extra="forbid", frozen=True, defer_build=True, allow_inf_nan=False, serialize_by_alias=True
    )

    def __init__(self, **values: Any) -> None:
        try:
            super().__init__(**respelt(values, self.options()))
        except pydantic.ValidationError as error:
            first = next((str(name) for problem in error.errors() for name in problem["loc"]), None)
            raise LoraKitError("\n".join(map(self._explain, error.errors())), option=first) from None
        except TypeError as error:  # from a nested selection whose keys are not names
            raise LoraKitError(f"An option is malformed ({error}). Write each as a name and a value.") from None

    @pydantic.field_validator("*", mode="wrap")
    @classmethod
    def _check_number(cls, value: Any, validate: Any, info: pydantic.ValidationInfo) -> Any:
        result = validate(value)
        if isinstance(value, bool) and type(result) in (int, float):  # as YAML reads yes, on and true
            raise ValueError("give a number")
        if type(result) is int and abs(result) >= 2**63 and info.field_name not in _CUT_TO_THE_MODELS_LIMIT:
            raise ValueError("give a number below 2**63")  # which is all that numpy and itertools take
        for number in result if isinstance(result, tuple) else [result]:  # float32 ends soon after either limit
            if type(number) in (int, float) and abs(number) > 1e30:
                raise ValueError("give a number below 1e30")
            if type(number) is float and 0 < abs(number) < 1e-30:
                raise ValueError("give a number of at least 1e-30 in size")
        return result

    @classmethod
    def options(cls) -> dict[str, FieldInfo]:
        """The fields, by their names as config keys."""
        return {field.alias or name: field for name, field in cls.model_fields.items()}

    @classmethod
    def take_from(cls, options: dict[str, Any]) -> Self:
        """This group's options, which are removed from `options`. None stands for an option left out."""
        known = cls.options()
        taken = {name: options.pop(name) for name in list(options) if our_name(name, known) in known}
        return cls(**{name: value for name, value in taken.items() if value is not None})

    @classmethod
    def _explain(cls, problem: Mapping[str, Any]) -> str:
        reason = problem["msg"].removeprefix("Value error, ")
        if not problem["loc"]:
            return f"{reason}."
        name = str(problem["loc"][0])
        if problem["type"] == "extra_forbidden":
            return unknown(name, cls.options())
        if problem["type"] == "missing":
            return f"{flag(name)} is required. Give it as a flag or in --config."
        return f"{flag(name)} cannot be {short_repr(problem['input'])}: {reason[0].lower()}{reason[1:]}."

    def given(self) -> dict[str, Any]:
        """The options that were set, as opposed to left at their defaults."""
        return {type(self).model_fields[name].alias or name: getattr(self, name) for name in self.model_fields_set}

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        """A copy in which `defaults` fill the options that were not set. Keys of other groups are ignored."""
        unset = self.options().keys() - overruled_by(self.given())
        return type(self)(**{name: defaults[name] for name in defaults if name in unset}, **self.given())

    def plain(self) -> dict[str, Any]:
        """Every option that has a value, as a config file would hold it."""
        values = self.model_dump(mode="json", exclude_none=True)
        as_given = self.model_dump(mode="json", exclude_none=True, exclude_unset=True)  # for nested selections
        return values | as_given

    def refuse(self, reason: str) -> None:
        """Raise if any of these options was set, since it would have no effect."""
        if given := sorted(self.given()):
            raise LoraKitError(f"{flag(given[0])} does not apply: {reason}.", option=given[0])

    def replace(self, **changes: Any) -> Self:
        """A copy with some options changed."""
        return type(self)(**{**self.given(), **changes})


def split_options(options: Mapping[str, Any], *groups: type[Settings]) -> list[Any]:
    """One settings object for each group, from keyword options. None stands for an option left out."""
    known = [name for group in groups for name in group.options()]
    options = respelt(options, known)
    if strays := [name for name in options if name not in known]:
        raise LoraKitError("\n".join(unknown(name, known) for name in strays[:20]))
    given = {name: value for name, value in options.items() if value is not None}
    return [group(**{name: given[name] for name in group.options() if name in given}) for group in groups]
