"""Runs a loaded backbone on segments, whatever format it takes them in."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor

from lora_kit.adapters.live import Adapters
from lora_kit.adapters.sites import SiteMap
from lora_kit.common.devices import favour_memory
from lora_kit.common.errors import LoraKitError
from lora_kit.data.chat import ChatFormat
from lora_kit.data.examples import Encoder
from lora_kit.layers.batch import KeyValueCache, Segment, pack
from lora_kit.layers.linear import frozen_projection
from lora_kit.layers.loss import chunk_rows, chunked_cross_entropy
from lora_kit.layers.padding import padded_inputs, pattern_spans
from lora_kit.layers.projection import is_observed
from lora_kit.model import hook_defaults
from lora_kit.plugin.records import Loaded, MaskFormat, ParallelPlan, Pattern
from lora_kit.plugin.registry import InstalledBackbone
from lora_kit.processes.dims import ParallelDims
from lora_kit.settings import DataSettings, ModelSettings
from lora_kit.sources import Source

_TOKENS_PER_PASS = 4096  # of `logits` and `hidden`


class Network:
    """The part of a model that objectives and samplers use."""

    def __init__(self, installed: InstalledBackbone, source: Source, loaded: Loaded, settings: ModelSettings) -> None:
        self._installed, self._loaded = installed, loaded
        self.backbone, self.source, self.settings = installed.backbone, source, settings
        self.module = loaded.module.eval().requires_grad_(False)
        self.tokenizer = loaded.tokenizer
        self.attention = loaded.attention
        self.max_length: int | None = loaded.max_length or source.config.get("max_position_embeddings")
        self.mask_format: MaskFormat = installed.ask("mask_format", attention=loaded.attention) or "2d"
        self.pattern: Pattern = "full" if settings.full_attention else self.backbone.pattern
        self.block_size = settings.block_size or self.backbone.block_size
        self.sites = SiteMap(self.module, installed.ask("lora_config", module=self.module))
        self.adapters = Adapters(self.module, self.sites)
        self.vocabulary_size, self.width = self.sites.sites[self.sites.head].shape
        self.dims = ParallelDims.of(settings)
        self.dtype = self.adapters.base_tensor(f"{self.sites.embedding}.weight").dtype
        self.mask_token = self._find_mask_token() if self.backbone.is_diffusion else None
        self.chat = ChatFormat(self.tokenizer, self.backbone, settings.template, self.mask_token)
        self.mask_id = self.chat.vocabulary.ids[self.mask_token] if self.mask_token else None
        self.checkpointing = False
        self.run_to_head: Callable[..., Tensor] = installed.ask(
            "hidden_hook", module=self.module
        ) or hook_defaults.capture_at_head(self.module, self.sites.head)
        self._check()

    @property
    def device(self) -> torch.device:
        """Where the inputs go."""
        return self.adapters.base_tensor(f"{self.sites.embedding}.weight").device

    def logits(self, sequences: Sequence[ArrayLike], sources: Sequence[ArrayLike] | None = None) -> list[Tensor]:
        """Lists of token ids -> one [length, vocabulary] tensor each, unshifted.

        For an encoder-decoder, `sequences` are the decoder's inputs and `sources` the encoder's.
        """
        return [self.head(states) for states in self.hidden(sequences, sources)]

    def hidden(self, sequences: Sequence[ArrayLike], sources: Sequence[ArrayLike] | None = None) -> list[Tensor]:
        """Lists of token ids -> one [length, width] tensor each: the state that enters the head."""
        if (self.pattern == "encoder-decoder") != (sources is not None) or (sources and len(sources) != len(sequences)):
            raise LoraKitError("Give `sources`, one for each sequence, for an encoder-decoder and for no other model.")
        segments = [
            self.segment(self.checked_ids(ids), source=self.checked_ids(sources[index]) if sources else None)
            for index, ids in enumerate(sequences)
        ]
        found: dict[int, Tensor] = {}
        for group in self.group([len(segment) for segment in segments], _TOKENS_PER_PASS):
            states = self.states([segments[index] for index in group])
            found.update(zip(group, states.split([len(segments[index].rows) for index in group]), strict=True))
        return [found[index] for index in range(len(segments))]

    def segment(
        self, ids: ArrayLike, rows: ArrayLike | None = None, *, pattern: Pattern | None = None, source: Any = None
    ) -> Segment:
        """One sequence under the model's attention pattern, or another. `rows` defaults to every position."""
        tokens = np.asarray(ids, dtype=np.int64)
        positions = np.arange(len(tokens))
        spans = pattern_spans(pattern or self.pattern, len(tokens), self.block_size)
        return Segment(
            tokens, positions, positions if rows is None else np.asarray(rows, dtype=np.int64), spans, source
        )

    def states(self, segments: Sequence[Segment], cache: KeyValueCache | None = None) -> Tensor:
        """One pass: the state that enters the head at every segment's rows, [rows, width]."""
        if not any(len(segment.rows) for segment in segments):
            # Still a real pass, with a graph: processes that share a model must all run equally many.
            source = np.array([self.chat.end_id]) if self.pattern == "encoder-decoder" else None
            return self.states([self.segment([self.chat.end_id], source=source)])[:0]
        if self.mask_format == "packed":
            return self.run_to_head(batch=pack(segments, cache).to(self.device))
        inputs = padded_inputs(segments, self.mask_format, self.backbone, self.tokenizer.pad_token_id, self.dtype)
        inputs = {name: tensor.to(self.device) for name, tensor in inputs.items()}
        states = self.run_to_head(**inputs)  # [batch, length, width]
        rows = np.concatenate([segment.rows + index * states.shape[1] for index, segment in enumerate(segments)])
        return states.flatten(0, 1)[torch.from_numpy(rows).to(states.device)]

    def head(self, states: Tensor) -> Tensor:
        """[rows, width] -> logits [rows, vocabulary]"""
        logits = self.module.get_submodule(self.sites.head)(states.to(self._head_device))
        return self._loaded.adjust_logits(logits) if self._loaded.adjust_logits else logits

    def token_logits(self, states: Tensor, tokens: ArrayLike) -> Tensor:
        """[rows, width] -> the logits of some tokens, [rows, tokens]. A plain head computes no others."""
        wanted = torch.as_tensor(tokens, dtype=torch.int64).to(self._head_device)
        head: Any = self.module.get_submodule(self.sites.head)
        whole = head.projection() if hasattr(head, "projection") else frozen_projection(head)
        is_plain = not is_observed(head) and not self._loaded.adjust_logits
        if whole is None or whole.split or not isinstance(whole.weight, Tensor) or not is_plain:
            return torch.cat([self.head(chunk)[:, wanted] for chunk in states.split(self.head_rows)])
        states = states.to(self._head_device)
        logits = F.linear(states, whole.weight[wanted], None if whole.bias is None else whole.bias[wanted])
        if whole.factors:
            a, b = whole.factors
            logits = logits + (whole.scale * (states.to(a.dtype) @ a.T) @ b[wanted].T).to(logits.dtype)
        return logits

    @property
    def head_rows(self) -> int:
        """How many rows to give `head` at a time."""
        return chunk_rows(self.vocabulary_size, self.device)

    def cross_entropy(self, states: Tensor, targets: ArrayLike) -> Tensor:
        """states [rows, width], target ids [rows] -> float32 losses [rows], without ever holding all the logits."""
        trained = any(p.requires_grad for p in self.module.get_submodule(self.sites.head).parameters())
        wanted = torch.as_tensor(targets, dtype=torch.int64).to(self._head_device)
        return chunked_cross_entropy(
            states.to(self._head_device),
            wanted,
            self.head,
            rows=self.head_rows,
            head_is_frozen=not trained,
            **self._recompute_options,
        )

    def group(self, lengths: Sequence[int], budget: int) -> list[list[int]]:
        """Indices of sequences, in passes of at most `budget` tokens with any padding. A longer one goes alone."""
        passes: list[list[int]] = []
        loads: list[int] = []
        for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
            length = lengths[index]
            if self.mask_format == "packed":
                place = next((place for place, load in enumerate(loads) if load + length <= budget), None)
            else:
                padded = lengths[passes[-1][0]] * (len(passes[-1]) + 1) if passes else budget + 1
                wasteful = passes and padded - loads[-1] - length > max(256, padded // 4)
                place = None if padded > budget or wasteful else len(passes) - 1
            if place is None:
                passes.append([index])
                loads.append(length)
            else:
                passes[place].append(index)
                loads[place] += length
        return passes

    def parallel_plan(self) -> ParallelPlan | None:
        return self._installed.ask("parallel_plan", module=self.module)

    def enable_checkpointing(self) -> None:
        """From now on, recompute activations in the backward pass in place of storing them."""
        options = self._recompute_options
        if not self.checkpointing and not self._installed.ask("checkpointing", module=self.module, options=options):
            hook_defaults.checkpoint_blocks(self.module, self.sites.blocks, options)
        self.checkpointing = True
        favour_memory(self.device)

    def encoder(self, settings: DataSettings) -> Encoder:
        limit = min(settings.max_length, self.max_length or settings.max_length)
        return Encoder(self.chat, self.pattern, self.block_size, self.mask_id, limit, settings.end_tail)

    def checked_ids(self, ids: ArrayLike) -> np.ndarray:
        tokens = np.asarray(ids.cpu() if isinstance(ids, Tensor) else ids)
        if tokens.ndim != 1 or tokens.dtype.kind not in "iu" or not len(tokens):
            raise LoraKitError("Give a list of sequences, each a list of one or more token ids, such as [[5, 9, 2]].")
        if tokens.min() < 0 or tokens.max() >= self.vocabulary_size:
            raise LoraKitError(f"Token ids must lie in 0 to {self.vocabulary_size - 1}. Use this model's tokenizer.")
        if self.max_length and len(tokens) > self.max_length:
            raise LoraKitError(
                f"A sequence has {len(tokens):,} tokens, and the model takes {self.max_length:,}. Shorten it."
            )
        return tokens.astype(np.int64)

    @property
    def _recompute_options(self) -> dict[str, Any]:
        return {"use_reentrant": False, "context_fn": self.adapters.recompute_contexts}

    @functools.cached_property
    def _head_device(self) -> torch.device:
        return self.adapters.base_tensor(f"{self.sites.head}.weight").device

    def _find_mask_token(self) -> str:
        vocabulary = self.tokenizer.get_vocab()
        if (chosen := self.settings.mask_token) and chosen not in vocabulary:
            raise LoraKitError(f"The tokenizer of {self.source.name} has no token '{chosen}'. {self._spare_tokens()}")
        configured = next(
            (token for token, id in vocabulary.items() if id == self.source.config.get("mask_token_id")), None
        )
        for token in (chosen, configured, self.backbone.mask_token, self.tokenizer.mask_token):
            if token in vocabulary:
                return str(token)
        raise LoraKitError(f"{self.source.name} has no mask token. {self._spare_tokens()}")

    def _spare_tokens(self) -> str:
        added = [token.content for token in self.tokenizer.added_tokens_decoder.values()]
        used = [*self.tokenizer.all_special_tokens, self.tokenizer.chat_template or ""]
        spare = [token for token in added if not any(token in text for text in used)][-3:]
        return "Give --mask-token a token that no text uses" + (f", such as {' or '.join(spare)}." if spare else ".")

    def _check(self) -> None:
        name, settings = self.backbone.name, self.settings
        if self.backbone.pattern != "block-causal" and (
            settings.block_size or (settings.full_attention and not self.mask_token)
        ):
            raise LoraKitError(
                f"--block-size and --full-attention are for block-causal backbones, not {name}. Leave them out."
            )
        if settings.mask_token and not self.mask_token:
            raise LoraKitError(
                f"{name} is not a diffusion backbone. Leave out --mask-token, or choose one with --backbone."
            )
        if self.mask_id in self.chat.stop_ids:
            raise LoraKitError(f"{self.mask_token} ends answers, so it cannot be the mask. {self._spare_tokens()}")
        if max(self.mask_id or 0, *self.chat.stop_ids) >= self.vocabulary_size:
            raise LoraKitError(
                f"The tokenizer of {self.source.name} has tokens that its model lacks. Use the model's own."
            )
        if self.backbone.pattern == "block-causal" and self.backbone.shift:
            raise LoraKitError(
                f"The {name} backbone is block-causal and shifted, which is not supported. Its plugin must choose."
            )
