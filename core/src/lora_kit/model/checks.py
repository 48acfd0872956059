"""Finds a model's mask token, and refuses options and inputs that do not suit the model."""

from __future__ import annotations

from typing import TYPE_CHECKING

from lora_kit.common import LoraKitError

if TYPE_CHECKING:
    from lora_kit.model.model import Model


def find_mask_token(model: Model) -> str | None:
    if not model.backbone.uses_mask:
        return None
    if (chosen := model.settings.mask_token) and chosen not in model.tokenizer.get_vocab():
        raise LoraKitError(f"The tokenizer of {model.source.name} has no token '{chosen}'. {_spare_tokens(model)}")
    if token := chosen or own_mask_token(model):
        return token
    raise LoraKitError(f"{model.source.name} has no mask token. {_spare_tokens(model)}")


def own_mask_token(model: Model) -> str | None:
    vocabulary, mask_id = model.tokenizer.get_vocab(), model.source.config.get("mask_token_id")
    configured = next((token for token, id in vocabulary.items() if id == mask_id), None)
    candidates = configured, model.backbone.mask_token, model.tokenizer.mask_token
    return next((str(token) for token in candidates if token in vocabulary), None)


def check_options(model: Model) -> None:
    name, settings, has_blocks = model.backbone.name, model.settings, model.backbone.has_blocks
    if not has_blocks and (settings.block_size or (settings.full_attention and not model.backbone.is_diffusion)):
        raise LoraKitError(f"--block-size and --full-attention are for block-causal backbones, not {name}. Omit them.")
    if settings.full_attention and model.backbone.pattern == "open-block" and model.mask_id is None:
        raise LoraKitError(f"{name} tells noise from text by its attention, so it has no --full-attention. Omit it.")
    if settings.mask_token and model.mask_id is None:
        raise LoraKitError(f"{name} is not a diffusion backbone with masks. Leave out --mask-token, or see --backbone.")
    if model.mask_id in model.stop_ids:
        raise LoraKitError(f"{model._mask_token} ends answers, so it cannot be the mask. {_spare_tokens(model)}")


def check_vocabulary(model: Model, size: int) -> None:
    if max(model.mask_id or 0, *model.stop_ids) >= size:
        raise LoraKitError(
            f"The tokenizer of {model.source.name} has tokens that its model lacks. Use the model's own."
        )


def _spare_tokens(model: Model) -> str:
    added = [token.content for token in model.tokenizer.added_tokens_decoder.values()]
    used = [*model.tokenizer.all_special_tokens, model.tokenizer.chat_template or ""]
    spare = [token for token in added if not any(token in text for text in used)][-3:]
    return "Give --mask-token a token that no text uses" + (f", such as {' or '.join(spare)}." if spare else ".")
