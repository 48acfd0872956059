"""What is recorded about a model and its adapters, and checking a record against the model at hand."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from lora_kit.adapters import BaseRecord, Record, StoredAdapter
from lora_kit.adapters.trained_prompts import TrainedPrompts
from lora_kit.common import LoraKitError, content_digest, log
from lora_kit.settings import flag
from lora_kit.sources.identity import earlier_reading, weights_digest

if TYPE_CHECKING:
    from lora_kit.model.model import Model
    from lora_kit.sources import Source


def usage_options(model: Model) -> dict[str, Any]:
    """The model options that an adapter must be used with as it was trained."""
    blocks = {"block_size": model.block_size, "full_attention": model.pattern != model.backbone.pattern}
    usage = {"mask_token": model._mask_token, "template": model.chat.template, **model.chat.options}
    usage |= {"add_tokens": list(model.settings.add_tokens)} if model.settings.add_tokens else {}
    return usage | blocks if model.backbone.has_blocks else usage


def usage_record(model: Model, name: str | None) -> Record:
    """How the model is to be used with this adapter."""
    decoding, training = model.notes[None].decoding | model.notes[name].decoding, model.notes[name].training
    own, usual = (_default_decoders(model, source) for source in (model.source, None))
    if own and own != usual:  # it came from the checkpoint's name, which a merge or a copy lacks
        decoding = {"decoder": own[0]} | decoding
    usage = usage_options(model)
    if name is None and not model._merged:  # nothing was trained on a template, so any tokenizer's own will do
        del usage["template"]
    record = Record(backbone=model.backbone.name, usage=usage, decoding=decoding, training=training)
    return record.model_copy(update=trained_prompts(model, name).fields())


def trained_prompts(model: Model, name: str | None) -> TrainedPrompts:
    """Those of this adapter, and of any that was merged into the base."""
    return model.notes[None]._trained | model.notes[name]._trained


def _default_decoders(model: Model, source: Source | None) -> list[str]:
    return [method.name for method in model._installed.ask("decoders", source=source) or () if method.default]


def base_identity(model: Model) -> BaseRecord:
    """The base as its checkpoint holds it. The first call for a checkpoint reads all its weights."""
    return BaseRecord(
        source=model.source.name,
        revision=model.source.revision,
        layers=model._sites.layer_count,
        weights="merged in memory" if model._merged else weights_digest(model.source),
        config=model._config_values,
        vocabulary=model.chat.vocabulary.fingerprint,
        supplied=model.settings.supplied(),
    )


def origin(model: Model) -> dict[str, Any]:
    name, base = model.active_adapter, base_identity(model)
    folder = name and model.notes[name].folder
    given = {key: getattr(model.settings, key) for key in ("quantize", "trust_remote_code", "allow_different_base")}
    options = {"backbone": model.backbone.name, "revision": base.revision, "dtype": str(model.dtype), **given}
    options |= {"adapter": folder and str(folder), "no_adapter": name is None, **usage_options(model)}
    adapter = name and content_digest([model._adapters.tensors(name), model._adapters.layouts[name].model_dump()])
    return {
        "model": base.source,
        "options": options | base.supplied,
        "base": base.model_dump(include={"weights", "config", "vocabulary"}),
        "adapter": adapter,
    }


def verify_base(model: Model, stored: StoredAdapter, allow_different_base: bool) -> None:
    if stored.record is None:
        log.warning(
            f"{stored.name} has no lora_kit.json. Its names and shapes fit, but its base could not be verified."
        )
        return
    if difference := stored.check_base(base_identity(model)):
        message = f"{stored.name} was trained on a different base: {model.source.name} differs in its {difference}."
        if not allow_different_base:
            if stored.record.base and (found := earlier_reading(model.source, stored.record.base.weights)):
                raise LoraKitError(
                    f"{stored.name} was trained on {model.source.name} as an earlier lora-kit read it, {found[0]}. "
                    "To have it read so again, load the model with the adapter as `adapter=` or --adapter."
                )
            raise LoraKitError(f"{message} Load it on {stored.base[0]} as it was, or pass --allow-different-base.")
        log.warning(message)
    unset = {"template_options": None, "parse_control_tokens": False}  # which are recorded only when set
    ours = {"backbone": model.backbone.name, **unset, **usage_options(model)}
    for name, value in {"backbone": stored.record.backbone, **unset, **stored.record.usage}.items():
        if ours.get(name, value) != value:
            message = f"{stored.name} was trained with {flag(name)} {value}, and the model has {ours[name]}."
            if name not in model.settings.given():
                raise LoraKitError(f"{message} Load the model with that value, or with the adapter as `adapter=`.")
            model._sites.say(message)
