"""Writes each package's keywords.py, the types of its functions' options, from their `@takes`: `make docs`."""

import importlib
import inspect
import re
import sys
import textwrap
import types
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, TypedDict

from pydantic.fields import FieldInfo

from lora_kit.settings import DataSettings, ReadSettings, SourceSettings, TrainSettings
from lora_kit.settings.describing import meaning, plain_type

ROOT = Path(__file__).parents[1]
FILES = {path.parent.name: path for path in sorted(ROOT.glob("[cp]*/**/src/*/keywords.py"))}
# Groups that several functions take, which would otherwise be written out in each.
SHARED = {
    "SourceOptions": SourceSettings,
    "ReadOptions": ReadSettings,
    "DataOptions": DataSettings,
    "LoopOptions": TrainSettings,
}
# What the validators of these options take, besides the type that they give.
LOOSE = {
    **dict.fromkeys(("dtype", "adapter_dtype", "save_dtype"), "str | torch.dtype"),
    "device": "str | int | torch.device",
    "device_map": "str | Mapping[str, str | int]",
    "decoder": "str | type",
    "layers": "str | int | Sequence[int]",
    "select": "Sequence[Mapping[str, Any] | Selection]",
    "template_options": "str | Mapping[str, Any]",
}
CONFIGS = {
    "config": ("Any", "Any of these options: a TOML or YAML file, a dict, or a `TrainingArguments`. Keywords win."),
    "peft_config": ("Any", "The adapter's options, as a `LoraConfig` or its dict."),
}
IMPORTS = {
    "os.": "import os",
    "Mapping[": "from collections.abc import Mapping",
    "Sequence[": "from collections.abc import Sequence",
    "Any": "from typing import Any",
    "Literal[": "from typing import Literal",
    "TypedDict": "from typing import TypedDict",
    "torch.": "import torch",
    "Selection]": "from lora_kit.settings import Selection",
}
Fields = dict[str, tuple[str, str]]  # each option's type and meaning


def type_text(name: str, field: FieldInfo) -> str:
    kind = plain_type(field)
    if name in LOOSE:
        return LOOSE[name]
    if "_path_text" in repr(field):
        return "str | os.PathLike[str]"
    if typing.get_origin(kind) is tuple:
        return "str | float | Sequence[float]" if typing.get_args(kind)[0] is float else "str | Sequence[str]"
    if typing.get_origin(kind) is dict:
        return "str | Mapping[str, Any]"
    return str(kind).removeprefix("typing.").replace("'", '"') if typing.get_origin(kind) is Literal else kind.__name__


def described(fields: dict[str, FieldInfo]) -> Fields:
    return {name: (type_text(name, field), meaning(field)) for name, field in fields.items()}


def wanted(package: str) -> Iterator[tuple[str, Fields]]:
    """Each class that the package's public functions unpack."""
    module = importlib.import_module(package)
    for value in (getattr(module, name) for name in module.__all__):
        members = [getattr(value, name) for name in vars(value)] if inspect.isclass(value) else [value]
        for function in (each for each in members if inspect.isroutine(each) and hasattr(each, "_options")):
            name = re.search(r"(\w+Options)\b", str(function.__annotations__))
            assert name, f"{function.__qualname__} has @takes, and no Unpack"
            yield name[1], described(function._options) | (CONFIGS if "_is_configurable" in vars(function) else {})


def class_text(name: str, fields: Fields, earlier: dict[str, Fields]) -> str:
    """It inherits from the largest earlier classes whose options it has."""
    bases, rest = [], dict(fields)
    for other, theirs in sorted(earlier.items(), key=lambda item: -len(item[1])):
        is_part = all(key in fields and fields[key][0] == kind for key, (kind, _) in theirs.items())
        if is_part and len(rest.keys() & theirs.keys()) > len(theirs) / 2 > 2:
            bases.append(other)
            rest = {key: value for key, value in rest.items() if key not in theirs}
    lines = [f"class {name}({', '.join(bases) or 'TypedDict'}, total=False):"]
    for key, (kind, text) in rest.items():
        wrapped = textwrap.wrap(text.replace("\\", "\\\\"), 108)
        lines += [
            f"    {key}: {kind} | None",
            '    """' + "\n    ".join(wrapped) + "\n    " * (len(wrapped) > 1) + '"""',
        ]
    return "\n".join(lines if rest else [*lines, "    pass"])


def pages() -> dict[Path, str]:
    found, core = {}, dict[str, Fields]()
    for package, path in FILES.items():
        own = dict(wanted(package))
        if package == "lora_kit":
            own |= {name: described(group.options()) for name, group in SHARED.items()}
        known, classes = dict(core), []
        for name, fields in sorted(own.items(), key=lambda item: (len(item[1]), item[0])):
            classes.append(class_text(name, fields, known))
            known[name] = fields
        body = "\n\n\n".join(classes)
        code = re.sub(r'""".*?"""', "", body, flags=re.S)
        imports = [line for used, line in IMPORTS.items() if used in code]
        imports += [f"from lora_kit.keywords import {name}" for name in core if re.search(rf"\b{name}\b", code)]
        exported = f"__all__ = {sorted(own)}\n".replace("'", '"') * (package == "lora_kit")
        opening = '"""The options of each function, for editors and type checkers. `make docs` writes this file."""'
        found[path], core = "\n".join([opening, "", *imports, "", exported, "", body, ""]), core or known
    return found


def _any_class(name: str) -> Any:
    if not name.endswith("Options"):
        raise AttributeError(name)
    return types.new_class(name, (TypedDict,))


if __name__ == "__main__":
    # The packages import these files, which may lack a new class.
    stand_ins = {f"{package}.keywords": types.ModuleType("keywords") for package in FILES}
    for stand_in in stand_ins.values():
        vars(stand_in)["__getattr__"] = _any_class
    sys.modules.update(stand_ins)
    for file, text in pages().items():
        file.write_text(text)
