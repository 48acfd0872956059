"""`new-plugin`: writes a plugin package from the files in template/."""

import os
import re
import string
from importlib import metadata, resources
from pathlib import Path

from lora_kit.commands import LoraKitError, new_folder
from lora_kit.plugin import installed_backbones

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
    backbones = [entry.backbone for entry in installed_backbones()]
    if name in [each.name for each in backbones] or any(metadata.distributions(name=package)):
        raise LoraKitError(f"A backbone '{name}' or a package {package} is installed already. Choose another name.")
    for each in backbones:
        if name in each.model_types or (each.fallback_for and each.fallback_for({"model_type": name})):
            raise LoraKitError(
                f"The {each.name} backbone takes models of the type '{name}' already. Choose another name."
            )
    values = {"name": name, "package": package, "module": f"lora_kit_{name.replace('-', '_')}"}
    values["core"] = metadata.version("lora-kit")
    with new_folder(output) as folder:
        for template, target in _FILES.items():
            text = (resources.files(__package__) / "template" / f"{template}.in").read_text(encoding="utf-8")
            (path := folder / string.Template(target).substitute(values)).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(string.Template(text).substitute(values), encoding="utf-8")
        (folder / "src" / values["module"] / "py.typed").touch()
    return Path(output).expanduser().resolve()
