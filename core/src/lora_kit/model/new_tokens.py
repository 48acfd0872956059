"""Tokens that a base was not trained on: those of --add-tokens, and the mask of a causal model that is converted."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from tokenizers import AddedToken

from lora_kit.adapters.resizing import resize_vocabulary
from lora_kit.common import LoraKitError, cached_folder, name_some
from lora_kit.model import checks
from lora_kit.sources.tokenizer import tokenizer_files

if TYPE_CHECKING:
    from lora_kit.model.model import Model


def add_new_tokens(model: Model) -> None:
    """Give each the next id unless it has one, and with it a spare row or a new one. New adapters train those rows."""
    tokenizer, backbone, words = model.tokenizer, model.backbone, model.settings.add_tokens
    if not (words or backbone.converts):
        return
    mask = (
        (model.settings.mask_token or checks.own_mask_token(model) or backbone.mask_token)
        if backbone.converts
        else None
    )
    known = tokenizer.get_vocab()
    if special := [word for word in words if word in (mask, *tokenizer.all_special_tokens)]:
        raise LoraKitError(f"--add-tokens names {name_some(special)}, which is a control token already. Leave it out.")
    # The user's are not special, or they would be taken as ordinary text wherever the data has them.
    wanted = dict.fromkeys(filter(None, [mask, *words]))
    lacking = [AddedToken(token, special=token == mask, normalized=False) for token in wanted if token not in known]
    if lacking:
        tokenizer.add_tokens(lacking)
        if mask:
            tokenizer.mask_token = mask
        model._adapters.tokenizer_files = tokenizer_files(_saved(tokenizer))
    ids = {token: tokenizer.convert_tokens_to_ids(token) for token in wanted}
    size, rows = max(ids.values()) + 1, model._sites.vocabulary_size
    if size > rows + len(ids):
        raise LoraKitError(
            f"The tokenizer of {model.source.name} has tokens that its model lacks. Use the model's own."
        )
    if size > rows:
        resize_vocabulary(model._adapters, size)
    model._sites.new_tokens, model._sites.input_only = ids, mask


def _saved(tokenizer: Any) -> Path:
    contents = [tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template, tokenizer.special_tokens_map]
    return cached_folder("tokenizers", contents, tokenizer.save_pretrained)
