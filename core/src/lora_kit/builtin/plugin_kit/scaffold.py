"""`new-plugin`: writes a plugin package from the files in template/."""

import os
import re
import string
from importlib import metadata, resources
from pathlib import Path

from lora_kit.common.errors import LoraKitError
from lora_kit.common.files import new_folder, write_text
from lora_kit.plugin.registry import registry

_FILES = {
    "pyproject.toml": "pyproject.toml",
    "README.md": "README.md",
    "hooks.py": "src/$module/__init__.py",
    "model.py": "src/$module/model.py",
    "test.py": "tests/test_backbone.py",
}


def write_plugin(name: str, output: str | os.PathLike[str]) -> Path:
    if not re.fullmatch(r"[a-z][a-z0-9]*([-_][a-z0-9]+)*", name):
        raise LoraKitError(
            f"'{name}' cannot name a package. Use lower-case letters, digits and dashes, as in my-model."
        )
    package = f"plugin-{name.replace('_', '-')}"
    if name in registry() or any(metadata.distributions(name=package)):
        raise LoraKitError(f"A backbone '{name}' or a package {package} is installed already. Choose another name.")
    if taker := _taker(name):
        raise LoraKitError(f"The {taker} backbone takes models of the type '{name}' already. Choose another name.")
    values = {"name": name, "package": package, "module": f"lora_kit_{name.replace('-', '_')}"}
    values["core"] = metadata.version("lora-kit")
    with new_folder(output) as folder:
        for template, target in _FILES.items():
            text = (resources.files(__package__) / "template" / f"{template}.in").read_text(encoding="utf-8")
            write_text(folder / string.Template(target).substitute(values), string.Template(text).substitute(values))
        write_text(folder / "src" / values["module"] / "py.typed", "")
    return Path(output).expanduser().resolve()


def _taker(model_type: str) -> str | None:
    try:
        return registry().detect({"model_type": model_type}, "").backbone.name
    except LoraKitError:
        return None
