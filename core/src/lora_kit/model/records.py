"""What is recorded about a model and its adapters, and checking a record against the model at hand."""

import os
from pathlib import Path
from typing import Any

from lora_kit.adapters import AdapterRecord, BaseRecord, StoredAdapter, read_record
from lora_kit.common import LoraKitError, content_digest, log
from lora_kit.data.chat import CHAT_OPTIONS
from lora_kit.parts import ModelParts
from lora_kit.settings import flag
from lora_kit.sources import Source
from lora_kit.sources.hub import Repository
from lora_kit.sources.identity import config_values, earlier_reading, weights_digest


def usage_options(parts: ModelParts) -> dict[str, Any]:
    """The model options that an adapter must be used with as it was trained."""
    network, chat = parts.network, parts.tokens.chat
    blocks = {"block_size": network.block_size, "full_attention": network.pattern != network.backbone.pattern}
    usage = {"mask_token": parts.tokens.mask_token, "template": chat.template, **chat.options}
    usage |= {"add_tokens": list(parts.settings.add_tokens)} if parts.settings.add_tokens else {}
    return usage | blocks if network.backbone.has_blocks else usage


def usage_record(parts: ModelParts, name: str | None) -> AdapterRecord:
    """How the model is to be used with this adapter."""
    decoding, training = parts.adapters.decoding(name), parts.adapters.infos[name].training
    own, usual = (_default_decoders(parts, source) for source in (parts.source, None))
    # It may come from the checkpoint's name, which a merge or a copy lacks. Under --full-attention it does not apply.
    if own and own != usual and parts.network.pattern == parts.network.backbone.pattern:
        decoding = {"decoder": own[0]} | decoding
    usage = usage_options(parts)
    if (
        name is None and not parts.adapters.has_merged
    ):  # nothing was trained on a template, so any tokenizer's own will do
        del usage["template"]
    record = AdapterRecord(backbone=parts.network.backbone.name, usage=usage, decoding=decoding, training=training)
    stacked = {"stacked_on": parts.adapters.histories[name].beneath}
    return record.model_copy(update=parts.adapters.trained_prompts(name).fields() | stacked)


def _default_decoders(parts: ModelParts, source: Source | None) -> list[str]:
    return [method.name for method in parts.network.installed.ask("decoders", source=source) or () if method.default]


def config_of(parts: ModelParts) -> dict[str, Any]:
    return config_values(parts.network.loaded.config_values or parts.source.config)


def base_identity(parts: ModelParts) -> BaseRecord:
    """The base as its checkpoint holds it. The first call for a checkpoint reads all its weights."""
    return BaseRecord(
        source=parts.source.name,
        revision=parts.source.revision,
        layers=len(parts.network.targets.blocks),
        weights="merged in memory" if parts.adapters.has_merged else weights_digest(parts.source),
        config=config_of(parts),
        vocabulary=parts.tokens.chat.vocabulary.fingerprint,
        supplied=parts.settings.supplied(),
    )


def origin(parts: ModelParts) -> dict[str, Any]:
    name, base = parts.adapters.active, base_identity(parts)
    folder = name and parts.adapters.infos[name].folder
    given = {key: getattr(parts.settings, key) for key in ("quantize", "trust_remote_code", "allow_different_base")}
    options = {
        "backbone": parts.network.backbone.name,
        "revision": base.revision,
        "dtype": str(parts.network.dtype),
        **given,
    }
    options |= {"adapter": folder and str(folder), "no_adapter": name is None, **usage_options(parts)}
    adapter = name and content_digest([parts.adapters.tensors(name), parts.adapters.layouts[name].model_dump()])
    return {
        "model": base.source,
        "options": options | base.supplied,
        "base": base.model_dump(include={"weights", "config", "vocabulary"}),
        "adapter": adapter,
    }


def verify_base(parts: ModelParts, stored: StoredAdapter, allow_different_base: bool) -> None:
    if stored.record is None:
        log.warning(
            f"{stored.name} has no lora_kit.json. Its names and shapes fit, but its base could not be verified."
        )
        return
    if difference := stored.check_base(base_identity(parts)):
        message = f"{stored.name} was trained on a different base: {parts.source.name} differs in its {difference}."
        if not allow_different_base:
            if stored.record.base and (found := earlier_reading(parts.source, stored.record.base.weights)):
                raise LoraKitError(
                    f"{stored.name} was trained on {parts.source.name} as an earlier lora-kit read it, {found[0]}. "
                    "To have it read so again, load the model with the adapter as `adapter=` or --adapter."
                )
            raise LoraKitError(f"{message} Load it on {stored.base[0]} as it was, or pass --allow-different-base.")
        log.warning(message)
    unset = {name: type(parts.settings).model_fields[name].default for name in CHAT_OPTIONS}
    ours = {"backbone": parts.network.backbone.name, **unset, **usage_options(parts)}
    for name, value in {"backbone": stored.record.backbone, **unset, **stored.record.usage}.items():
        if ours.get(name, value) != value:
            message = f"{stored.name} was trained with {flag(name)} {value}, and the model has {ours[name]}."
            if name == "mask_token" and None in (value, ours[name]):
                raise LoraKitError(
                    f"{stored.name} was trained as {stored.record.backbone}, and only one of that and "
                    f"{ours['backbone']} has a mask token. Merge it, and give --backbone with the merged model."
                )
            if name not in parts.settings.given():
                raise LoraKitError(f"{message} Load the model with that value, or with the adapter as MODEL.")
            parts.network.targets.warn_once(message)


def adapter_record(folder: str | os.PathLike[str]) -> dict[str, Any] | None:
    """The `lora_kit.json` of an adapter or a merged model, if any. An adapter's weights are checked against it."""
    if (record := read_record(path := Path(folder))) and record.adapter:
        _ = StoredAdapter(Repository(str(path), path)).tensors
    return record.model_dump(mode="json") if record else None
