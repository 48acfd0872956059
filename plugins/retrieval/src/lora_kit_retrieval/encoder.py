"""Turns texts into K unit vectors and sparse token weights, in one pass."""

import contextlib
import os
from collections.abc import Sequence
from typing import Any, NamedTuple, Unpack

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import lora_kit
from lora_kit import LoraKitError, Model
from lora_kit.commands import ModelSettings, read_json, split_options, takes
from lora_kit.layers import Segment
from lora_kit.sources import small_files
from lora_kit_retrieval.keywords import EncoderLoadOptions, EncoderOptions
from lora_kit_retrieval.prompts import RETRIEVER_CONFIG, complete
from lora_kit_retrieval.settings import EncoderSettings
from lora_kit_retrieval.words import content_words


class Encoded(NamedTuple):
    """The vectors of some texts."""

    dense: Tensor  # [texts, K, width], of unit length
    sparse: Tensor  # [texts, vocabulary], in the sparse COO layout


class Input(NamedTuple):
    """A text in its prompt, as a pass takes it."""

    segment: Segment
    content: np.ndarray  # the tokens that may have a sparse weight


def with_named_backbone(source: str | os.PathLike[str], options: dict[str, Any]) -> dict[str, Any]:
    """The model options, with the backbone that a DiffRetriever checkpoint names."""
    name = str(options.get("adapter") or source)
    with contextlib.suppress(LoraKitError):  # a file, a backbone's name, or a mistake that loading will explain
        config = small_files(name, None if options.get("adapter") else options.get("revision")) / RETRIEVER_CONFIG
        if config.exists():
            return {"backbone": read_json(config).get("model_type"), **options}
    return options


class Encoder:
    """Turns queries and passages into dense and sparse vectors, with a loaded masked-diffusion model."""

    @takes(EncoderSettings)
    def __init__(self, model: Model, **options: Unpack[EncoderOptions]) -> None:
        if not isinstance(model, Model):
            raise LoraKitError("Encoder takes a loaded model. For a name or a folder, use Encoder.load.")
        if model.mask_id is None or not model.backbone.uses_mask:
            raise LoraKitError(
                f"Retrieval fills masks, and {model.backbone.name} has none. Use a masked-diffusion --backbone."
            )
        self.model, self.settings = model, complete(model, split_options(options, EncoderSettings)[0])
        closing = [*model.chat.vocabulary.encode_text('"')[-1:], model.chat.turn_end_id, model.chat.end_id]
        self._frames: dict[bool, tuple[list[int], list[int], int, int]] = {}
        for is_query, side in ((True, "query"), (False, "passage")):
            prompt, masks = getattr(self.settings, f"{side}_prompt"), getattr(self.settings, f"{side}_masks")
            before, after = list(prompt["prefix_ids"]), list(prompt["suffix_ids"])
            limit = min(self.settings.max_length, (model.max_length or 1 << 62) - masks - len(closing))
            if (room := limit - len(before) - len(after)) < 1:
                raise LoraKitError(f"The {side} prompt leaves no room for text in {limit} tokens. Raise --max-length.")
            self._frames[is_query] = before, [*after, *[model.mask_id] * masks, *closing], masks, room

    def __repr__(self) -> str:
        masks = f"{self.settings.query_masks} query and {self.settings.passage_masks} passage masks"
        return f"<Encoder with {masks}, on {self.model}>"

    @classmethod
    @takes(ModelSettings, EncoderSettings)
    def load(cls, source: str | os.PathLike[str], **options: Unpack[EncoderLoadOptions]) -> "Encoder":
        """From anything that `lora_kit.load` takes, with its options and this class's."""
        own = EncoderSettings.take_from(rest := dict(options))
        return cls(lora_kit.load(source, **with_named_backbone(source, rest)), **own.given())

    def encode_queries(self, texts: Sequence[str], token_budget: int = 4096) -> Encoded:
        return self._encode(self.inputs(texts, is_query=True), token_budget)

    def encode_passages(self, texts: Sequence[str], token_budget: int = 4096) -> Encoded:
        return self._encode(self.inputs(texts, is_query=False), token_budget)

    def inputs(self, texts: Sequence[str], is_query: bool) -> list[Input]:
        if isinstance(texts, str) or not len(texts) or not all(isinstance(text, str) for text in texts):
            raise LoraKitError("Give a list of one or more texts.")
        before, after, masks, room = self._frames[is_query]
        encode, everything = self.model.chat.vocabulary.encode_text, np.arange(self.model.vocabulary_size)
        found = []
        for text in texts:
            ids = [*before, *encode(text)[:room], *after]
            content = everything
            if self.settings.content_filter:
                content = np.unique(
                    np.array([token for word in content_words(text) for token in encode(word)], np.int64)
                )
            rows = np.arange(len(ids) - 3 - masks, len(ids) - 3)  # the masks themselves, with no shift
            found.append(Input(self.model.segment(ids, rows, pattern="full"), content))
        return found

    def represent(self, inputs: Sequence[Input], tokens: np.ndarray) -> tuple[Tensor, Tensor]:
        """One differentiable pass over texts of one side: dense [texts, K, width], sparse [texts, tokens]."""
        states = self.model.states([each.segment for each in inputs])  # [texts * K, width]
        logits = self.model.token_logits(states, tokens).unflatten(0, (len(inputs), -1))  # [texts, K, tokens]
        allowed = torch.from_numpy(np.stack([np.isin(tokens, each.content) for each in inputs])).to(logits.device)
        dense = F.normalize(states.float(), dim=-1).unflatten(0, (len(inputs), -1))
        return dense, logits.max(1).values.float().relu().log1p() * allowed

    @torch.no_grad()
    def _encode(self, inputs: list[Input], token_budget: int) -> Encoded:
        dense = torch.empty(len(inputs), len(inputs[0].segment.rows), self.model.width)
        places, weights = [], []
        for group in self.model.group([len(each.segment) for each in inputs], token_budget):
            tokens = np.unique(np.concatenate([inputs[index].content for index in group]))
            dense[group], sparse = (part.cpu() for part in self.represent([inputs[index] for index in group], tokens))
            rows, columns = sparse.nonzero().T
            places.append(torch.stack([torch.tensor(group)[rows], torch.from_numpy(tokens)[columns]]))
            weights.append(sparse[rows, columns])
        size = len(inputs), self.model.vocabulary_size
        return Encoded(dense, sparse_matrix(torch.cat(places, 1), torch.cat(weights), size).coalesce())


def sparse_matrix(places: Tensor, weights: Tensor, size: tuple[int, int]) -> Tensor:
    """places [2, entries], weights [entries]"""
    with torch.sparse.check_sparse_tensor_invariants():  # PyTorch 2.11 warns unless it is told this way
        return torch.sparse_coo_tensor(places, weights, size)


def maxsim(queries: Tensor, passages: Tensor) -> Tensor:
    """[queries, K, width], [passages, L, width] -> [queries, passages]: each query vector's best match, summed."""
    return torch.einsum("qkw,plw->qkpl", queries, passages).amax(-1).sum(1)
