"""Which objective and decoders a backbone has, and the options that plugins add with theirs."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import pydantic

from lora_kit.common import LoraKitError, log, suggest
from lora_kit.plugin.methods import DEFAULTS, Method, imported
from lora_kit.plugin.registry import InstalledBackbone, installed_backbones, registry
from lora_kit.settings import (
    DataSettings,
    DecodeSettings,
    GenerationSettings,
    NoiseSettings,
    Plan,
    Settings,
    TrainSettings,
    flag,
)


def objective_of(installed: InstalledBackbone) -> Method:
    backbone, implied = installed.backbone, DEFAULTS[installed.backbone.pattern]
    default = implied.objective if backbone.noise in (None, implied.noise) else None
    return _checked(installed, "objective", [installed.ask("objective") or default])[0]


def make_objective(installed: InstalledBackbone, given: Mapping[str, Any]) -> tuple[Any, Settings]:
    """The backbone's objective, and its options: those given, then the backbone's defaults."""
    method, backbone = objective_of(installed), installed.backbone
    group = imported(method.options or Settings)
    for name in given.keys() - group.options().keys():
        raise LoraKitError(f"{flag(name)} does not apply: {backbone.name}'s loss has no such option. Leave it out.")
    settings = group(**given).with_defaults(backbone.defaults)
    return imported(method.target)(*[settings] if method.options else []), settings


def decoders_of(installed: InstalledBackbone, source: Any = None, pattern: str | None = None) -> dict[str, Method]:
    """By name, with the default first. `pattern` is the model's, if the user has changed it."""
    backbone, implied = installed.backbone, DEFAULTS[pattern or installed.backbone.pattern]
    own = _checked(installed, "decoders", installed.ask("decoders", source=source) or ())
    default = [implied.decoder] if backbone.noise in (None, implied.noise) else []
    found = [*(method for method in own if method.default), *default, *own] or _checked(installed, "decoders", [None])
    for plugin in (plugin for plugin in registry().plugins if not plugin.backbones):
        found += plugin.hooks.decoders(backbone=backbone, source=source) or ()
    by_name: dict[str, Method] = {}
    for method in found:
        if by_name.setdefault(method.name, method) is not method:
            raise LoraKitError(f"{backbone.name} has two decoders named '{method.name}'. Switch one's plugin off.")
    return by_name


def objective_options() -> type[Settings]:
    """The options of every backbone's objective, as one group."""
    return _with_options_of(lambda installed: [objective_of(installed)], NoiseSettings)


def decoding_options(base: type[DecodeSettings] = DecodeSettings) -> Any:
    """`base` with the options of every plugin's decoders added. Pass those that were given to `Model.decoding`."""
    return _with_options_of(lambda installed: decoders_of(installed).values(), base)


def check_defaults(installed: InstalledBackbone) -> None:
    """Refuse a bad value in `Backbone.defaults`, and warn of a key that is no option."""
    name, defaults = installed.backbone.name, installed.backbone.defaults
    groups = Plan, DataSettings, TrainSettings, objective_options(), decoding_options(GenerationSettings)
    known = [option for group in groups for option in group.options()]
    for key in (key for key in defaults if key not in known):
        log.warning(f"The {name} backbone has a default for '{key}', which is no option.{suggest(key, known)}")
    try:
        for group in groups:
            group().with_defaults(defaults)
    except LoraKitError as error:
        raise LoraKitError(f"The {name} backbone has a bad default, to fix in {installed.package}: {error}") from None


def _checked(installed: InstalledBackbone, hook: str, methods: Any) -> list[Method]:
    if not all(isinstance(method, Method) for method in methods):
        raise LoraKitError(
            f"The {installed.backbone.name} backbone needs its `{hook}` hook to answer with lora_kit.plugin.Method. "
            f"Fix or upgrade {installed.package}."
        )
    return list(methods)


def _with_options_of(methods_of: Callable[[InstalledBackbone], Iterable[Method]], base: type[Settings]) -> Any:
    added: dict[str, Any] = {}
    for installed in installed_backbones():
        try:
            groups = [imported(method.options) for method in methods_of(installed) if method.options]
        except Exception:  # raised again for whoever uses that backbone; the others must keep working
            continue
        for name, field in (item for group in groups for item in group.model_fields.items()):
            # Without its bounds: the method that is chosen checks them, and another may share the name.
            added.setdefault(name, (field.annotation, pydantic.Field(field.default, description=field.description)))
    fields = {name: field for name, field in added.items() if name not in base.model_fields}
    return pydantic.create_model(base.__name__, __base__=base, **fields) if fields else base
