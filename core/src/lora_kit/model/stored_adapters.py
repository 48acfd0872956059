"""Saves a model's adapter, and attaches a stored one with any tokenizer and vocabulary size that come with it."""

from __future__ import annotations

import copy
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from lora_kit.adapters import StoredAdapter, saving
from lora_kit.adapters.resizing import resize_vocabulary
from lora_kit.common import LoraKitError, log, name_some, staged_folder
from lora_kit.common.files import is_partial
from lora_kit.model import checks, records
from lora_kit.plugin import LoadRequest
from lora_kit.settings import TrainSettings
from lora_kit.sources.tokenizer import find_tokenizer, tokenizer_files

if TYPE_CHECKING:
    from lora_kit.model.model import Model


def attach(model: Model, stored: StoredAdapter, name: str, trainable: bool, allow_different_base: bool) -> None:
    """Every check comes before the first change to the module."""
    adapters, size = model._adapters, _new_vocabulary_size(model, stored)
    layout, tensors = stored.fit(adapters, model._whole_tensor, size)
    checks.check_vocabulary(model, size or model.vocabulary_size)
    if model.device.type != "meta":
        records.verify_base(model, stored, allow_different_base)
    if size:
        sites, supplied = adapters.sites, {*layout.base_copies, *layout.whole_parameters(adapters.sites)}
        if model.device.type != "meta":
            log.info(f"{stored.name} resizes the vocabulary from {sites.vocabulary_size:,} to {size:,} tokens.")
            if size > sites.vocabulary_size and not stored.record and not supplied >= set(sites.token_tables):
                log.warning(f"{stored.name} lacks rows for its new tokens. Those are the mean of the other rows.")
        resize_vocabulary(adapters, size)
        model._use_tokenizer(model.tokenizer)
    adapters.attach(name, layout, tensors, trainable)
    has_own_files = adapters.sites.new_tokens and adapters.tokenizer_files  # which hold tokens that the adapter's lack
    if stored.folder == model.source.given_tokenizer != model.source.folder and not has_own_files:
        adapters.tokenizer_files = tokenizer_files(find_tokenizer(model.source))


def adopt_tokenizer(model: Model, stored: StoredAdapter) -> None:
    """Give a loaded model the tokenizer beside an adapter, unless the user or other adapters need the one it has."""
    if not stored.has_tokenizer or stored.folder in (model.source.folder, model.source.given_tokenizer):
        return
    source = copy.copy(model.source)
    source.given_tokenizer = stored.folder
    request = LoadRequest(
        source=source,
        dtype=model.dtype,
        device=torch.device("meta"),
        trust_remote_code=model.settings.trust_remote_code,
    )
    theirs = model._installed.ask("load", request=request).tokenizer  # only the plugin knows how to read it
    ours, its = ((each.get_vocab(), each.chat_template, each.eos_token) for each in (model.tokenizer, theirs))
    if ours == its:
        return
    if model._adapters.layouts or model.settings.tokenizer or not model._sites.new_tokens.items() <= its[0].items():
        log.warning(
            f"{stored.name} comes with another tokenizer or chat template, and the model keeps the one that it has. "
            "To use the adapter's, load the model with it as `adapter=`."
        )
        return
    log.info(f"Using the tokenizer saved with {stored.name}.")
    model.source, model.settings = source, model.settings.replace(tokenizer=str(stored.folder))
    model._adapters.tokenizer_files = []
    model._use_tokenizer(theirs)
    checks.check_options(model)


def _new_vocabulary_size(model: Model, stored: StoredAdapter) -> int | None:
    """The size that the model must take for this adapter, if it differs and the model is free to change."""
    sites, size = model._sites, stored.vocabulary_size(model._adapters)
    if size is None and not stored.record and model.source.given_tokenizer == stored.folder:
        size = max(len(model.tokenizer), sites.vocabulary_size)  # as in PEFT's auto classes
    is_free = not (model._adapters.layouts or sites.is_resized or sites.split)
    return size if is_free and size != sites.vocabulary_size else None


def save(model: Model, folder: str | os.PathLike[str], name: str | None, dtype: Any) -> None:
    name, path = model._adapters.named(name), Path(folder).expanduser()
    own = {*saving.FILES, *(file.name for file in model._adapters.tokenizer_files), "lost+found"}
    if path.is_file() or (others := {file.name for file in path.glob("*") if not is_partial(file)} - own):
        held = "is a file" if path.is_file() else f"holds {name_some(sorted(others), 3)}"
        raise LoraKitError(f"{path} {held}, which saving would replace. Choose a new or empty folder.")
    check_saveable(model, name)
    layout, tensors = saving.export(model._adapters, name, TrainSettings(save_dtype=dtype).save_dtype)
    record = records.usage_record(model, name).model_copy(
        update={"base": records.base_identity(model), "adapter": layout}
    )
    with staged_folder(path) as staging:
        saving.write_adapter(staging, model._adapters, record, tensors)


def check_saveable(model: Model, name: str | None = None) -> None:
    """Raise now for what would stop `save_adapter` whatever the adapter's values."""
    if model._merged:
        raise LoraKitError(
            "This base exists only in memory, since an adapter was merged into it, so nothing could load an "
            "adapter for it. Write it with `lora-kit merge`, and train on that."
        )
    saving.check_nothing_is_left_out(model._adapters, model._adapters.named(name))
