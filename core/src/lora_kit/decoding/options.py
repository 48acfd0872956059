"""Which decoder and constraint a request gets, and with which options."""

from collections.abc import Container, Mapping
from typing import Any

from lora_kit.common import LoraKitError, check_choice, log
from lora_kit.decoding.decoder import Constraint, Decoder
from lora_kit.decoding.diffusion import CanvasDecoder
from lora_kit.parts import DecodingModel, ModelParts, parts_of
from lora_kit.plugin.choices import constraints_in, decoders_of, decoding_options, with_constraints
from lora_kit.plugin.methods import Method, imported
from lora_kit.settings import DecodeSettings, GenerationSettings, flag, split_options


def resolve_decoding(parts: ModelParts, adapter: str | None, options: Mapping[str, Any]) -> DecodeSettings:
    given = split_options(options, decoding_options())[0].given()
    replaced = DecodeSettings.rules_replaced_by(given) - {"steps"}
    defaults = {option: value for option, value in _defaults(parts, adapter).items() if option not in replaced}
    method = _method(parts, given.get("decoder"), given, defaults.get("decoder"))
    group = with_constraints(imported(method.options or DecodeSettings), given)
    unsupported = _unsupported(imported(method.target))
    for option, value in given.items():
        if option not in group.options():
            raise _refusal(option, f"is an option of another decoder than '{method.name}'. See --decoder.")
        if option in unsupported and value != group.options()[option].default:
            raise _refusal(option, f"{_why_not(parts, method.name, option)}. Leave it out.")
    for option, core in DecodeSettings.options().items():
        if group.options()[option].default != core.default and option not in parts.adapters.decoding(adapter):
            defaults.pop(option, None)  # the decoder has a default of its own, which comes before the backbone's
    settings = group(**given | {"decoder": given.get("decoder", method.name)}).with_defaults(defaults)
    _warn_of_idle_options(settings, given)
    return settings


def checked_methods(
    model: DecodingModel, adapter: str | None, settings: DecodeSettings
) -> tuple[type[Decoder], type[Constraint] | None]:
    """It refuses settings that would not be obeyed. They may have been made by hand, or for another model."""
    kind = _decoder(parts_of(model), adapter, settings)
    kind.check_supported(model, settings)
    if not (chosen := constraints_in(settings.given())):
        return kind, None
    (option, method), *others = chosen.items()
    if others:
        raise _refusal(option, f"and {flag(others[0][0])} do not go together. Give one of them.")
    if kind.gaps is Decoder.gaps:
        raise _refusal(option, f"is not supported by the decoder '{settings.decoder}'. Leave it out, or see --decoder.")
    imported(method.target).check_supported(model, settings)
    return kind, imported(method.target)


def _decoder(parts: ModelParts, adapter: str | None, settings: DecodeSettings) -> type[Decoder]:
    method, network = _method(parts, settings.decoder), parts.network
    for option in _unsupported(kind := imported(method.target)):
        value = getattr(settings, option)
        if value != DecodeSettings.model_fields[option].default and value != _defaults(parts, adapter).get(option):
            raise _refusal(option, f"{_why_not(parts, method.name, option)}. Leave it out.")
    if settings.cache != "none" and "cache" in kind.supported_options and not network.supports_cache:
        raise _refusal("cache", f"does not apply: the {network.backbone.name} backbone keeps no cache. Leave it out.")
    return kind


def _method(parts: ModelParts, name: Any, given: Container[object] = (), default: str | None = None) -> Method:
    """The one that is named, else one that a `given` option chooses, else the default."""
    methods = decoders_of(parts.network.installed, parts.source, parts.network.pattern)
    if isinstance(name, type):
        if not issubclass(name, Decoder):
            raise _refusal("decoder", f"cannot be {name.__name__}. Give a subclass of lora_kit.decoding.Decoder.")
        if lacking := sorted(name.__abstractmethods__):
            raise _refusal("decoder", f"cannot be {name.__name__}, which lacks {', '.join(lacking)}. Define those.")
        offered = {imported(each.target): each for each in methods.values()}  # a subclass has its parent's options
        parent = next((offered[each] for each in name.__mro__ if each in offered), Method("", name))
        return Method(name.__name__, name, parent.options)
    chosen = next((each.name for each in methods.values() if each.chosen_by in given), None)
    name = name or chosen or default or next(iter(methods))
    check_choice(f"For {parts.network.backbone.name}, --decoder", name, methods, "decoder")
    return methods[name]


def _unsupported(kind: type[Decoder]) -> list[str]:
    return [option for option in CanvasDecoder.supported_options if option not in kind.supported_options]


def _defaults(parts: ModelParts, adapter: str | None) -> dict[str, Any]:
    defaults = decoding_options(GenerationSettings)().with_defaults(parts.network.backbone.defaults).for_decoding()
    return defaults | parts.adapters.decoding(adapter)


def _refusal(option: str, problem: str) -> LoraKitError:
    return LoraKitError(f"{flag(option)} {problem}", code="unsupported_parameter", option=option)


def _why_not(parts: ModelParts, decoder: str, option: str) -> str:
    backbone = parts.network.backbone
    if not backbone.is_diffusion and not backbone.has_mask_token:
        return f"is for diffusion backbones, and {backbone.name} is not one"
    if option == "grow_by" and parts.network.pattern != "full":
        return f"is for full attention. {backbone.name} stops at the block in which its answer ends"
    if option.startswith("cache") and parts.network.pattern != "full":
        return f"is for full attention. {backbone.name} always keeps a cache, which is exact"
    return f"is not supported by the decoder '{decoder}'"


def _warn_of_idle_options(settings: DecodeSettings, given: Mapping[str, Any]) -> None:
    if not settings.temperature and given.keys() & {"top_k", "top_p"}:
        log.warning("--top-k and --top-p have no effect without a --temperature above 0.")
    if settings.samples > 1 and not settings.temperature and settings.order != "random":
        log.warning("Without a --temperature above 0, a prompt's --samples are likely all the same.")
    if settings.cache_refresh and settings.cache == "none":
        log.warning("--cache-refresh has no effect without --cache.")
