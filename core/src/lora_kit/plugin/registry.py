"""Finds plugins, and the backbone for a name or a config."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import pluggy
from packaging.requirements import Requirement

from lora_kit.common.errors import LoraKitError, suggest
from lora_kit.plugin import hookspecs
from lora_kit.plugin.records import Backbone, Command


@dataclass(frozen=True)
class InstalledBackbone:
    """A backbone and the plugin that answers for it."""

    backbone: Backbone
    package: str
    version: str
    hooks: pluggy.HookRelay

    def ask(self, hook: str, **arguments: Any) -> Any:
        return getattr(self.hooks, hook)(backbone=self.backbone, **arguments)


class Registry:
    """The working plugins. What was wrong with the others is in `problems`."""

    def __init__(self) -> None:
        self.problems: list[str] = []
        self.commands: list[tuple[str, Command]] = []  # with their packages
        self._readers: list[pluggy.HookCaller] = []
        self._claims: dict[str, list[InstalledBackbone]] = {}

    def add(self, plugin: object, package: str, version: str) -> None:
        # A manager each, so that no plugin answers for another's backbone.
        manager = pluggy.PluginManager("lora_kit")
        manager.add_hookspecs(hookspecs)
        manager.register(plugin)
        manager.check_pending()
        declared = [backbone for answer in manager.hook.backbones() for backbone in answer]
        if not all(isinstance(backbone, Backbone) for backbone in declared):
            raise TypeError("its `backbones` hook must return a list of lora_kit.plugin.Backbone")
        if declared and not manager.hook.load.get_hookimpls():
            raise TypeError("it declares backbones but has no `load` hook")
        self.commands += [(package, Command(*each)) for answer in manager.hook.commands() for each in answer]
        self._readers.append(manager.hook.sources)
        for backbone in declared:
            claims = self._claims.setdefault(backbone.name, [])
            claims.append(InstalledBackbone(backbone, package, version, manager.hook))
            if len(claims) > 1:
                self.problems.append(self._conflict(backbone.name))

    def add_entry_point(self, entry: metadata.EntryPoint) -> None:
        package, version = (entry.dist.name, entry.dist.version) if entry.dist else (entry.name, "unknown")
        try:
            _check_core_version(entry.dist.requires or [] if entry.dist else [])
            self.add(entry.load(), package, version)
        except pluggy.PluginValidationError as error:
            reason = " ".join(str(error).split())
            self.report(package, f"it was written for another version of lora-kit: {reason}")
        except Exception as error:  # a stranger's plugin may raise anything, and must not take the others down
            self.report(package, f"{type(error).__name__}: {error}")

    def report(self, package: str, reason: str) -> None:
        self.problems.append(f"The plugin {package} could not be loaded ({reason}). Upgrade or uninstall it.")

    @property
    def installed(self) -> list[InstalledBackbone]:
        return [claims[0] for _, claims in sorted(self._claims.items()) if len(claims) == 1]

    def __contains__(self, name: str) -> bool:
        return name in self._claims

    def get(self, name: str) -> InstalledBackbone:
        if name not in self._claims:
            raise LoraKitError(f"There is no backbone '{name}'.{suggest(name, self._claims)} {self._offer()}")
        if len(self._claims[name]) > 1:
            raise LoraKitError(self._conflict(name))
        return self._claims[name][0]

    def detect(self, config: Mapping[str, Any], source_name: str) -> InstalledBackbone:
        model_type = config.get("model_type")
        everything = [entry for claims in self._claims.values() for entry in claims]
        takers = [entry for entry in everything if model_type in entry.backbone.model_types] or [
            entry for entry in everything if entry.backbone.fallback_for and entry.backbone.fallback_for(config)
        ]
        takers = [entry for entry in takers if entry.backbone.hub_id == source_name] or takers
        if not takers:
            raise LoraKitError(
                f"No installed plugin claims {source_name} (model_type '{model_type}'). "
                f"Install the plugin for it, or choose one with --backbone. {self._offer()}"
            )
        first = self.get(takers[0].backbone.name)
        if len({entry.package for entry in takers}) > 1:
            names = ", ".join(f"{entry.backbone.name} ({entry.package})" for entry in takers)
            raise LoraKitError(f"Several plugins claim model_type '{model_type}': {names}. Choose one with --backbone.")
        return first

    def open_file(self, path: Path, config: Mapping[str, Any]) -> Any:
        """The `Source` of the first plugin that reads this file."""
        for reader in self._readers:
            if source := reader(path=path, config=config):
                return source
        advice = "Give the folder that holds it, or install the plugin for its format."
        raise LoraKitError(" ".join([f"{path} is a file that no installed plugin reads. {advice}", *self.problems]))

    def _offer(self) -> str:
        names = ", ".join(entry.backbone.name for entry in self.installed) or "none; install a backbone plugin"
        return " ".join([f"Installed backbones: {names}.", *self.problems])

    def _conflict(self, name: str) -> str:
        packages = " and ".join(entry.package for entry in self._claims[name])
        return f"The backbone name '{name}' is claimed by {packages}, so it cannot be used. Uninstall one of them."


def _check_core_version(requirements: list[str]) -> None:
    for requirement in map(Requirement, requirements):
        if requirement.name.lower().replace("_", "-") == "lora-kit" and not requirement.marker:
            core = metadata.version("lora-kit")
            if not requirement.specifier.contains(core, prereleases=True):
                raise ImportError(f"it needs lora-kit{requirement.specifier}, and this is lora-kit {core}")


@functools.cache
def registry() -> Registry:
    """The plugins of this environment."""
    found = Registry()
    for entry in sorted(metadata.entry_points(group="lora_kit"), key=lambda entry: entry.name):
        found.add_entry_point(entry)
    return found
