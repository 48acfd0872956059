"""Which decoder a request gets, and with which options."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from lora_kit.common import LoraKitError, check_choice, log
from lora_kit.decoding import CanvasDecoder, Decoder
from lora_kit.plugin.choices import decoders_of, decoding_options
from lora_kit.plugin.methods import imported
from lora_kit.settings import DecodeSettings, GenerationSettings, flag, split_options

if TYPE_CHECKING:
    from lora_kit.model.model import Model


def resolve_decoding(model: Model, adapter: str | None, options: Mapping[str, Any]) -> DecodeSettings:
    given = split_options(options, decoding_options())[0].given()
    defaults = _defaults(model, adapter)
    rules = {"threshold", "factor", "entropy_threshold"}
    if given.keys() & {"steps", *rules} or given.get("order", "confidence") != "confidence":  # the user's own rule
        defaults = {option: value for option, value in defaults.items() if option not in rules}
    methods = decoders_of(model._installed, model.source, model.pattern)
    name = given.get("decoder") or defaults.get("decoder") or next(iter(methods))
    supported, group = decoder_class(model, name).supported_options, imported(methods[name].options or DecodeSettings)
    for option, value in given.items():
        if option not in group.options():
            raise LoraKitError(f"{flag(option)} is an option of another decoder than '{name}'. See --decoder.")
        if (
            option in CanvasDecoder.supported_options
            and option not in supported
            and value != group.options()[option].default
        ):
            raise LoraKitError(f"{flag(option)} {_why_not(model, name, option)}. Leave it out.")
    recorded = model.notes[None].decoding | model.notes[adapter].decoding
    for option, core in DecodeSettings.options().items():
        if group.options()[option].default != core.default and option not in recorded:
            defaults.pop(option, None)  # the decoder has a default of its own, which comes before the backbone's
    settings = group(**given | {"decoder": name}).with_defaults(defaults)
    check_decoding(model, adapter, settings)
    _warn_of_idle_options(settings, given)
    return settings


def check_decoding(model: Model, adapter: str | None, settings: DecodeSettings) -> None:
    """Refuse settings that this model would not obey. They may have been made by hand, or for another."""
    supported = decoder_class(model, settings.decoder).supported_options
    for option in (option for option in CanvasDecoder.supported_options if option not in supported):
        value = getattr(settings, option)
        if value != DecodeSettings.model_fields[option].default and value != _defaults(model, adapter).get(option):
            raise LoraKitError(f"{flag(option)} {_why_not(model, settings.decoder, option)}. Leave it out.")
    if settings.cache != "none" and "cache" in supported and not model.supports_cache:
        raise LoraKitError(f"The {model.backbone.name} backbone keeps no cache. Leave out --cache.")


def foreign_options(model: Model, options: Mapping[str, Any]) -> set[str]:
    """Those of another model's options that this one's decoder would refuse."""
    methods = decoders_of(model._installed, model.source, model.pattern)
    asked = options.get("decoder")
    name = asked if asked in methods else _defaults(model, None).get("decoder") or next(iter(methods))
    unsupported = {*CanvasDecoder.supported_options} - {*decoder_class(model, name).supported_options}
    taken = imported(methods[name].options or DecodeSettings).options().keys() - unsupported
    return options.keys() - (taken if asked == name else taken - {"decoder"})


def decoder_class(model: Model, name: str | None) -> type[Decoder]:
    methods = decoders_of(model._installed, model.source, model.pattern)
    name = name or next(iter(methods))
    check_choice(f"For {model.backbone.name}, --decoder", name, methods)
    return imported(methods[name].target)


def _defaults(model: Model, adapter: str | None) -> dict[str, Any]:
    defaults = decoding_options(GenerationSettings)().with_defaults(model.backbone.defaults).for_decoding()
    return defaults | model.notes[None].decoding | model.notes[adapter].decoding


def _why_not(model: Model, decoder: str | None, option: str) -> str:
    if not model.backbone.is_diffusion:
        return f"is for diffusion backbones, and {model.backbone.name} is not one"
    if option.startswith("cache") and model.pattern != "full":
        return f"is for full attention. {model.backbone.name} always keeps a cache, which is exact"
    return f"is not supported by the decoder '{decoder}'" if decoder else "is not supported by the backbone's decoder"


def _warn_of_idle_options(settings: DecodeSettings, given: Mapping[str, Any]) -> None:
    if not settings.temperature and given.keys() & {"top_k", "top_p"}:
        log.warning("--top-k and --top-p have no effect without a --temperature above 0.")
    if settings.samples > 1 and not settings.temperature and settings.order != "random":
        log.warning("Without a --temperature above 0, a prompt's --samples are likely all the same.")
    if settings.cache_refresh and settings.cache == "none":
        log.warning("--cache-refresh has no effect without --cache.")
