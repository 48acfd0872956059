"""Runs a user's reward file, as a script or as a module of its package."""

import contextlib
import importlib.util
import itertools
import pkgutil
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from lora_kit.commands import LoraKitError

_numbers = itertools.count()


class RewardFile:
    def __init__(self, path: Path) -> None:
        packages = list(itertools.takewhile(lambda folder: (folder / "__init__.py").exists(), path.parents))
        self._folders = [str(path.parent), *(str(top.parent) for top in packages[-1:])]
        self._neighbours = {each.name for each in pkgutil.iter_modules(self._folders)} - sys.stdlib_module_names
        self._modules: dict[str, ModuleType] = {}
        sys.path += [folder for folder in self._folders if folder not in sys.path]  # for processes that it starts
        self.module = _new_module(path, reversed(packages or [path.parent]))
        try:
            with self.running():  # not from bytecode, which a quick fix can leave stale
                exec(compile(path.read_bytes(), path, "exec"), vars(self.module))
        except (Exception, SystemExit) as error:
            advice = "Install what it imports" if isinstance(error, ImportError) else "Fix the file or its name"
            raise LoraKitError(f"Cannot load {path}: {type(error).__name__}: {error}. {advice}.") from error

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """As for a script, its neighbours come before installed packages. Our own imports must not get them."""
        names = {name for name in self._neighbours if not self._is_imported_already(name)}

        def swap(modules: dict[str, ModuleType]) -> dict[str, ModuleType]:
            taken = {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in names}
            sys.modules.update(modules)
            return taken

        others = swap(self._modules)
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            sys.meta_path.remove(self)
            self._modules = swap(others)

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, self._folders) if name in self._neighbours else None

    def _is_imported_already(self, name: str) -> bool:
        spec = name in sys.modules and self.find_spec(name, None)
        return bool(spec and spec.origin == getattr(sys.modules[name], "__file__", None))


def _new_module(path: Path, packages: Iterator[Path]) -> ModuleType:
    """Within packages of its own, which serve relative imports. Each runs its __init__.py only once a name from it is
    needed: that of a training library imports far more than its rewards do.
    """
    name = f"lora_kit_rewards_{next(_numbers)}"
    sys.modules[name] = ModuleType(name)
    for folder in packages:
        name += "." + folder.name.replace(".", "_")
        sys.modules[name] = _LazyPackage(name, folder)
    spec = importlib.util.spec_from_file_location(f"{name}.{path.stem.replace('.', '_')}", path)
    assert spec
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    return module


class _LazyPackage(ModuleType):
    def __init__(self, name: str, folder: Path) -> None:
        super().__init__(name)
        self.__path__, self.__package__ = [str(folder)], name
        self._unread = [file for file in [folder / "__init__.py"] if file.exists()]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not self._unread or PathFinder.find_spec(name, self.__path__):
            raise AttributeError(name)
        self.__file__ = str(file := self._unread.pop())
        exec(compile(file.read_bytes(), file, "exec"), vars(self))
        return getattr(self, name)
