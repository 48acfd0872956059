"""Finds plugins, and the backbone for a name or a config."""

import functools
import importlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import pluggy
from packaging.requirements import Requirement

from lora_kit.common import LoraKitError, suggest
from lora_kit.common.errors import one_line
from lora_kit.plugin import hookspecs
from lora_kit.plugin.records import Backbone, Command

_BUILTIN = "planning preference evaluation chat sharing reports plugin-kit readers kernels migrating sandbox"
_DISABLE = "LORA_KIT_DISABLE_PLUGINS"


@dataclass(frozen=True)
class InstalledBackbone:
    """A backbone, and the package whose plugin declared it."""

    backbone: Backbone
    package: str
    version: str
    _hooks: pluggy.HookRelay

    def ask(self, hook: str, **arguments: Any) -> Any:
        """The plugin's answer to a hook about this backbone, or None if it has none."""
        return getattr(self._hooks, hook)(backbone=self.backbone, **arguments)


class Plugin(NamedTuple):
    name: str
    package: str
    hooks: pluggy.HookRelay
    backbones: list[InstalledBackbone]
    commands: list[Command]


class Registry:
    def __init__(self) -> None:
        self.plugins: list[Plugin] = []
        self.failures: list[str] = []  # why the others could not be loaded

    def add(self, plugin: object, name: str, package: str, version: str) -> None:
        # A manager each, so that no plugin answers for another's backbone.
        manager = pluggy.PluginManager("lora_kit")
        manager.add_hookspecs(hookspecs)
        try:
            manager.register(plugin)
            manager.check_pending()
        except pluggy.PluginValidationError as error:
            reason = one_line(error)
            raise LoraKitError(f"{name} was written for another version of lora-kit: {reason}") from error
        hooks = manager.hook
        declared = [backbone for answer in hooks.backbones() for backbone in answer]
        if not all(isinstance(backbone, Backbone) for backbone in declared):
            raise LoraKitError(f"The `backbones` hook of {name} must return a list of lora_kit.plugin.Backbone")
        if declared and not hooks.load.get_hookimpls():
            raise LoraKitError(f"{name} declares backbones, so it needs a `load` hook")
        backbones = [InstalledBackbone(backbone, package, version, hooks) for backbone in declared]
        commands = [Command(*each) for answer in hooks.commands() for each in answer]
        self.plugins.append(Plugin(name, package, hooks, backbones, commands))

    def add_entry_point(self, entry: metadata.EntryPoint) -> None:
        package, version = (entry.dist.name, entry.dist.version) if entry.dist else (entry.name, "unknown")
        try:
            _check_core_version(entry.dist.requires or [] if entry.dist else [])
            self.add(entry.load(), entry.name, package, version)
        except Exception as error:  # a stranger's plugin may raise anything, and must not take the others down
            reason = f"{type(error).__name__}: {error}"
            self.failures.append(f"The plugin {package} could not be loaded ({reason}). Upgrade or uninstall it.")

    @property
    def claims(self) -> dict[str, list[InstalledBackbone]]:
        """Who declares each backbone's name. More than one is a conflict."""
        found: dict[str, list[InstalledBackbone]] = {}
        for entry in (entry for plugin in self.plugins for entry in plugin.backbones):
            found.setdefault(entry.backbone.name, []).append(entry)
        return found

    @property
    def problems(self) -> list[str]:
        return self.failures + [_conflict(claims) for claims in self.claims.values() if len(claims) > 1]

    def detect(self, config: Mapping[str, Any], source_name: str) -> InstalledBackbone:
        model_type = config.get("model_type")
        everything = [entry for claims in self.claims.values() for entry in claims]
        typed = [entry for entry in everything if model_type in entry.backbone.model_types]
        takers = [entry for entry in typed if not entry.backbone.only_if or entry.backbone.only_if(config)] or [
            entry for entry in everything if entry.backbone.fallback_for and entry.backbone.fallback_for(config)
        ]
        takers = [entry for entry in takers if entry.backbone.hub_id == source_name] or takers
        if not takers:
            raise LoraKitError(
                f"No installed plugin claims {source_name} (model_type '{model_type}'). "
                f"Install the plugin for it, or choose one with --backbone. {_offer()}"
            )
        last_part = Path(source_name).name.lower()
        named = [entry for entry in takers if (entry.backbone.name_has or "") in last_part]
        if len(named) != 1 and all(entry.backbone.name_has for entry in takers):
            names = " or ".join(f"{entry.backbone.name} ('{entry.backbone.name_has}')" for entry in takers)
            raise LoraKitError(
                f"The config of {source_name} fits {names}, and its name does not tell which. "
                "Choose one with --backbone."
            )
        takers, first = named, find_backbone(named[0].backbone.name)
        if len({entry.package for entry in takers}) > 1:
            names = ", ".join(f"{entry.backbone.name} ({entry.package})" for entry in takers)
            raise LoraKitError(f"Several plugins claim model_type '{model_type}': {names}. Choose one with --backbone.")
        return first

    def open_file(self, path: Path, config: Mapping[str, Any]) -> Any:
        """The `Source` of the first plugin that reads this file."""
        for plugin in self.plugins:
            if source := plugin.hooks.sources(path=path, config=config):
                return source
        advice = "Give the folder that holds it, or install the plugin for its format."
        raise LoraKitError(" ".join([f"{path} is a file that no installed plugin reads. {advice}", *self.problems]))


@functools.cache
def registry() -> Registry:
    """The built-in and installed plugins, less those that are switched off, which are never imported."""
    found, off = Registry(), set(os.environ.get(_DISABLE, "").replace(",", " ").split())
    for name in (name for name in _BUILTIN.split() if name not in off):
        found.add(importlib.import_module(f"lora_kit.builtin.{name.replace('-', '_')}"), name, "lora-kit", "built in")
    known = set(_BUILTIN.split())
    for entry in sorted(metadata.entry_points(group="lora_kit"), key=lambda entry: entry.name):
        known |= (names := {entry.name, entry.dist.name if entry.dist else entry.name})
        if not names & off:
            found.add_entry_point(entry)
    found.failures += [f"{_DISABLE} names '{name}', which is no plugin.{suggest(name, known)}" for name in off - known]
    return found


def register(plugin: object, name: str) -> None:
    """Add a plugin to this process: a module, or any object with hooks. It replaces any plugin of that name."""
    registry().add(plugin, name, name, "unknown")
    *others, added = registry().plugins
    registry().plugins = [*(other for other in others if other.name != name), added]


def unregister(name: str) -> None:
    """Switch a plugin off in this process, by its name or its package's. Models that are loaded keep working."""
    plugins = registry().plugins
    registry().plugins = [plugin for plugin in plugins if name not in (plugin.name, plugin.package)]
    if len(registry().plugins) == len(plugins):
        raise LoraKitError(f"There is no plugin '{name}'. Choose from: {', '.join(each.name for each in plugins)}.")


def installed_backbones() -> list[InstalledBackbone]:
    """The backbones that can be used, sorted by name."""
    return [claims[0] for _, claims in sorted(registry().claims.items()) if len(claims) == 1]


def find_backbone(name: str) -> InstalledBackbone:
    """The backbone of this name. Raises if no plugin declares it, or several do."""
    claims = registry().claims
    if name not in claims:
        raise LoraKitError(f"There is no backbone '{name}'.{suggest(name, claims)} {_offer()}")
    if len(claims[name]) > 1:
        raise LoraKitError(_conflict(claims[name]))
    return claims[name][0]


def _offer() -> str:
    names = ", ".join(entry.backbone.name for entry in installed_backbones()) or "none"
    return " ".join([f"Installed backbones: {names}. Others come with plugins.", *registry().problems])


def _conflict(claims: list[InstalledBackbone]) -> str:
    name, packages = claims[0].backbone.name, " and ".join(entry.package for entry in claims)
    return f"The backbone name '{name}' is claimed by {packages}, so it cannot be used. Uninstall one of them."


def _check_core_version(requirements: list[str]) -> None:
    for requirement in map(Requirement, requirements):
        if requirement.name.lower().replace("_", "-") == "lora-kit" and not requirement.marker:
            core = metadata.version("lora-kit")
            if not requirement.specifier.contains(core, prereleases=True):
                raise ImportError(f"it needs lora-kit{requirement.specifier}, and this is lora-kit {core}")
