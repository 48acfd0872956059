"""A model's tokens: its tokenizer and chat format, its mask, and the ids that it may take and generate."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from tokenizers import AddedToken

from lora_kit.batch import Attached, Batch, KeyValueCache, Segment, pack
from lora_kit.common import LoraKitError, WarnOnce, cached_folder, name_some
from lora_kit.data.attachments import FIRST_ID, Attachments, keys_and_places
from lora_kit.data.chat import MOST_TOKENS, ChatFormat
from lora_kit.data.legacy import LegacyChatFormat
from lora_kit.plugin import Backbone
from lora_kit.settings import SourceSettings
from lora_kit.sources import Source
from lora_kit.sources.tokenizer import owner, tokenizer_files


class Tokens:
    def __init__(
        self,
        tokenizer: Any,
        backbone: Backbone,
        source: Source,
        settings: SourceSettings,
        max_length: int | None,
        warn_once: WarnOnce,
        attachments: Attachments | None,
    ) -> None:
        self.tokenizer, self.max_length, self._source = tokenizer, max_length, source
        self.files: list[Path] = []  # of a tokenizer that is not the base's own, to be saved with each adapter
        self.mask_token = _find_mask(tokenizer, backbone, source, settings) if backbone.has_mask_token else None
        kind = LegacyChatFormat if settings.legacy_reading else ChatFormat
        self.chat = kind(tokenizer, backbone, source, settings, self.mask_token, warn_once, attachments)
        self.mask_id = self.chat.vocabulary.ids[self.mask_token] if self.mask_token else None
        self.stop_ids = self.chat.stop_ids
        if self.mask_id in self.stop_ids:
            raise LoraKitError(f"{self.mask_token} ends answers, so it cannot be the mask. {_spare_tokens(tokenizer)}")

    def fit_head(self, size: int) -> None:
        """Take a head of this many rows, which can be more than there are tokens."""
        self.vocabulary_size, self.allowed_tokens = size, torch.zeros(size, dtype=torch.bool)
        known = [id for id in self.chat.vocabulary.ids.values() if id < size and id != self.mask_id]
        self.allowed_tokens[np.array(known)] = True

    def check_rows(self, size: int) -> None:
        if max(self.mask_id or 0, *self.stop_ids) >= size:
            raise lacks_tokens(self._source)

    def checked(self, ids: ArrayLike) -> NDArray[np.int64]:
        tokens = np.asarray(ids.cpu() if isinstance(ids, torch.Tensor) else ids)
        if tokens.ndim != 1 or tokens.dtype.kind not in "iu" or not len(tokens):
            raise LoraKitError("Give a list of sequences, each a list of one or more token ids, such as [[5, 9, 2]].")
        plain = tokens[tokens < FIRST_ID] if self.hold(tokens.astype(np.int64)) else tokens
        if plain.min(initial=0) < 0 or plain.max(initial=0) >= self.vocabulary_size:
            raise LoraKitError(f"Token ids must lie in 0 to {self.vocabulary_size - 1}. Use this model's tokenizer.")
        if self.max_length and len(tokens) > self.max_length:
            raise LoraKitError(
                f"A sequence has {len(tokens):,} tokens, and the model takes {self.max_length:,}. Shorten it.",
                code="context_length_exceeded",
            )
        return tokens.astype(np.int64)

    def hold(self, ids: NDArray[np.int64]) -> list[object]:
        """What keeps the attachments among these ids known."""
        attachments = self.chat.attachments
        return [attachments.hold(key) for key in np.unique(keys_and_places(ids)[0]).tolist()] if attachments else []

    def packed(self, segments: Sequence[Segment], cache: KeyValueCache | None, like: torch.Tensor) -> Batch:
        """On the device of `like`, with any attachments as their placeholders and their vectors."""
        batch, attachments = pack(segments, cache), self.chat.attachments
        if attachments and len(rows := np.flatnonzero(batch.ids.numpy() >= FIRST_ID)):
            if any(each.ids.dtype.kind == "f" for each in segments):
                raise LoraKitError("A segment has its ids as floats, which lose those of attachments. Keep them int64.")
            keys, places = keys_and_places(batch.ids.numpy())
            cuts = np.flatnonzero(np.diff(keys)) + 1
            runs = zip(keys[[0, *cuts]].tolist(), np.split(places, cuts), strict=True)
            vectors = torch.cat([attachments.vectors(key, like)[own] for key, own in runs])
            batch.ids[rows] = self.chat.vocabulary.ids[attachments.token]
            batch = dataclasses.replace(batch, attached=Attached(rows, vectors))
        return batch.to(like.device)

    def prompt_ids(self, prompt: Any) -> NDArray[np.int64]:
        """For a string, a chat or token ids."""
        is_chat = isinstance(prompt, Sequence) and prompt and isinstance(prompt[0], Mapping)
        return self.checked(self.chat_ids(prompt, "The prompt") if is_chat or isinstance(prompt, str) else prompt)

    def chat_ids(self, prompt: Any, where: str, system: str | None = None) -> list[int]:
        chat = self.chat.layouts.chat(
            where, [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        )
        limit = (self.max_length or MOST_TOKENS) + self.chat.has_encoder  # which needs no room for the answer
        return self.chat.prompt_ids(chat.with_system(system), limit)


def add_new_tokens(
    tokenizer: Any, backbone: Backbone, source: Source, settings: SourceSettings
) -> tuple[dict[str, int], str | None, list[Path]]:
    """Those of --add-tokens, and the mask of a causal model that is converted. Each gets the next id unless it has one.

    Returns their ids, which of them is that mask, and the tokenizer's files if it has changed.
    """
    words, mask = settings.add_tokens, None
    if backbone.converts:
        mask = settings.mask_token or _own_mask(tokenizer, backbone, source) or backbone.mask_token
    if special := [word for word in words if word in (mask, *tokenizer.all_special_tokens)]:
        raise LoraKitError(f"--add-tokens names {name_some(special)}, which is a control token already. Leave it out.")
    wanted, files = dict.fromkeys(filter(None, [mask, *words])), []
    known = tokenizer.get_vocab() if wanted else {}
    # The user's are not special, or they would be taken as ordinary text wherever the data has them.
    if lacking := [AddedToken(each, special=each == mask, normalized=False) for each in wanted if each not in known]:
        tokenizer.add_tokens(lacking)
        if mask:
            tokenizer.mask_token = mask
        contents = [tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template, tokenizer.special_tokens_map]
        files = tokenizer_files(cached_folder("tokenizers", contents, tokenizer.save_pretrained))
    return {token: tokenizer.convert_tokens_to_ids(token) for token in wanted}, mask, files


def lacks_tokens(source: Source) -> LoraKitError:
    return LoraKitError(f"The tokenizer of {owner(source)} has tokens that the model lacks. Use the model's own.")


def _find_mask(tokenizer: Any, backbone: Backbone, source: Source, settings: SourceSettings) -> str:
    if (chosen := settings.mask_token) and chosen not in tokenizer.get_vocab():
        raise LoraKitError(f"The tokenizer of {owner(source)} has no token '{chosen}'. {_spare_tokens(tokenizer)}")
    if token := chosen or _own_mask(tokenizer, backbone, source):
        return token
    raise LoraKitError(f"{owner(source)} has no mask token. {_spare_tokens(tokenizer)}")


def _own_mask(tokenizer: Any, backbone: Backbone, source: Source) -> str | None:
    vocabulary, mask_id = tokenizer.get_vocab(), source.config.get("mask_token_id")
    configured = next((token for token, id in vocabulary.items() if id == mask_id), None)
    candidates = configured, backbone.mask_token, tokenizer.mask_token
    return next((str(token) for token in candidates if token in vocabulary), None)


def _spare_tokens(tokenizer: Any) -> str:
    added = [token.content for token in tokenizer.added_tokens_decoder.values()]
    used = [*tokenizer.all_special_tokens, tokenizer.chat_template or ""]
    spare = [token for token in added if not any(token in text for text in used)][-3:]
    return "Give --mask-token a token that no text uses" + (f", such as {' or '.join(spare)}." if spare else ".")
