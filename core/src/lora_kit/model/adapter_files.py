"""Saves a model's adapter, and attaches a stored one with any tokenizer and vocabulary size that come with it."""

import copy
import dataclasses
import os
from pathlib import Path
from typing import Any

import torch

from lora_kit.adapters import StoredAdapter, saving
from lora_kit.common import LoraKitError, log, name_some, staged_folder
from lora_kit.common.files import is_partial
from lora_kit.model.records import base_identity, usage_record, verify_base
from lora_kit.network.resizing import resize_vocabulary
from lora_kit.network.tokens import Tokens
from lora_kit.parts import ModelParts
from lora_kit.plugin import LoadRequest
from lora_kit.settings import TrainSettings
from lora_kit.sources.tokenizer import find_tokenizer, tokenizer_files


def attach(parts: ModelParts, stored: StoredAdapter, name: str, trainable: bool, allow_different_base: bool) -> None:
    """Make it the active adapter. Every check comes before the first change."""
    adapters, network, tokens = parts.adapters, parts.network, parts.tokens
    adapters.check_new_name(name)
    layout, tensors = stored.fit(adapters, parts.base_tensor, size := _new_vocabulary_size(parts, stored))
    tokens.check_rows(size or tokens.vocabulary_size)
    if network.device.type != "meta":
        verify_base(parts, stored, allow_different_base)
    if size:
        targets, supplied = network.targets, {*layout.base_copies, *layout.whole_parameters(network.targets)}
        if network.device.type != "meta":
            log.info(f"{stored.name} resizes the vocabulary from {targets.vocabulary_size:,} to {size:,} tokens.")
            if size > targets.vocabulary_size and not stored.record and not supplied >= set(targets.token_tables):
                log.warning(f"{stored.name} lacks rows for its new tokens. Those are the mean of the other rows.")
        resize_vocabulary(network, size)
        tokens.fit_head(size)
    adapters.attach(name, layout, tensors, trainable)
    adapters.describe(name, stored.record, stored.folder)
    adapters.select(name)
    has_own_files = network.targets.new_tokens and tokens.files  # which hold tokens that the adapter's lack
    if stored.folder == parts.source.given_tokenizer != parts.source.folder and not has_own_files:
        tokens.files = tokenizer_files(find_tokenizer(parts.source))


def with_tokenizer_of(parts: ModelParts, stored: StoredAdapter) -> ModelParts:
    """The parts with the tokenizer beside an adapter, unless the user or other adapters need the present one."""
    if not stored.has_tokenizer or stored.folder in (parts.source.folder, parts.source.given_tokenizer):
        return parts
    network, source, trusts = parts.network, copy.copy(parts.source), parts.settings.trust_remote_code
    source.given_tokenizer = stored.folder
    request = LoadRequest(source=source, dtype=network.dtype, device=torch.device("meta"), trust_remote_code=trusts)
    theirs = network.installed.ask("load", request=request).tokenizer  # only the plugin knows how to read it
    ours, its = ((each.get_vocab(), each.chat_template, each.eos_token) for each in (parts.tokens.tokenizer, theirs))
    if ours == its:
        return parts
    if parts.adapters.layouts or parts.settings.tokenizer or not network.targets.new_tokens.items() <= its[0].items():
        log.warning(
            f"{stored.name} comes with another tokenizer or chat template, and the model keeps the one that it has. "
            "To use the adapter's, load the model with it as MODEL or `adapter=`."
        )
        return parts
    log.info(f"Using the tokenizer saved with {stored.name}.")
    settings = parts.settings.replace(tokenizer=str(stored.folder))
    kept = parts.tokens.max_length, network.targets.warn_once, parts.tokens.chat.attachments
    tokens = Tokens(theirs, network.backbone, source, settings, *kept)
    tokens.fit_head(network.targets.vocabulary_size)
    return dataclasses.replace(parts, source=source, settings=settings, tokens=tokens)


def _new_vocabulary_size(parts: ModelParts, stored: StoredAdapter) -> int | None:
    """The size that the model must take for this adapter, if it differs and the model is free to change."""
    targets, size = parts.network.targets, stored.vocabulary_size(parts.adapters)
    if size is None and not stored.record and parts.source.given_tokenizer == stored.folder:
        size = max(len(parts.tokens.tokenizer), targets.vocabulary_size)  # as in PEFT's auto classes
    is_free = not (parts.adapters.layouts or targets.is_resized or targets.split)
    return size if is_free and size != targets.vocabulary_size else None


def save(parts: ModelParts, folder: str | os.PathLike[str], name: str | None, dtype: Any) -> None:
    name, path = parts.adapters.named(name), Path(folder).expanduser()
    own = {*saving.FILES, *(file.name for file in parts.tokens.files), "lost+found"}
    if path.is_file() or (others := {file.name for file in path.glob("*") if not is_partial(file)} - own):
        held = "is a file" if path.is_file() else f"holds {name_some(sorted(others), 3)}"
        raise LoraKitError(f"{path} {held}, which saving would replace. Choose a new or empty folder.")
    check_saveable(parts, name)
    layout, tensors = saving.export(parts.adapters, name, TrainSettings(save_dtype=dtype).save_dtype)
    record = usage_record(parts, name).model_copy(update={"base": base_identity(parts), "adapter": layout})
    with staged_folder(path) as staging:
        saving.write_adapter(staging, parts.network.targets, record, tensors, parts.tokens.files)


def check_saveable(parts: ModelParts, name: str | None = None) -> None:
    """Raise now for what would stop `save_adapter` whatever the adapter's values."""
    if parts.adapters.has_merged:
        raise LoraKitError(
            "This base exists only in memory, since an adapter was merged into it, so nothing could load an "
            "adapter for it. Write it with `lora-kit merge`, and train on that."
        )
    saving.check_nothing_is_left_out(parts.adapters, parts.adapters.named(name))
