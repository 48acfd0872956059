"""A loaded model with its adapters: its state and its public methods, whose work the modules beside this one do."""

import contextlib
import copy
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Unpack, get_args

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from lora_kit.adapters import Adapters, Record, SiteMap, StoredAdapter, merge_in_place, resolve_plan
from lora_kit.adapters.resizing import ResizedSource
from lora_kit.adapters.trained_prompts import TrainedPrompts
from lora_kit.common import LoraKitError, check_choice, name_some
from lora_kit.common.devices import dtype_name, favour_memory
from lora_kit.data.chat import ChatFormat
from lora_kit.data.examples import Encoder
from lora_kit.keywords import DecodeOptions, PlanOptions
from lora_kit.layers import KeyValueCache, Segment, elementwise
from lora_kit.layers.batch import pattern_spans
from lora_kit.layers.grouping import group_by_budget
from lora_kit.layers.loss import chunk_rows
from lora_kit.layers.usual_sizes import wants_usual_sizes
from lora_kit.layers.weights import stored_name
from lora_kit.model import checks, hook_defaults, infilling, likelihood, passes, records, stored_adapters, token_tables
from lora_kit.model.decoding_options import resolve_decoding
from lora_kit.model.engine import generate_all
from lora_kit.model.likelihood import Likelihood
from lora_kit.model.new_tokens import add_new_tokens
from lora_kit.model.prompt_ids import chat_ids
from lora_kit.model.split_head import SplitHead
from lora_kit.plugin import InstalledBackbone, Loaded, MaskFormat, Pattern
from lora_kit.plugin.choices import make_objective
from lora_kit.processes.dims import ParallelDims
from lora_kit.settings import DataSettings, DecodeSettings, ModelSettings, Plan, split_options, takes
from lora_kit.sources import Source
from lora_kit.sources.hub import locate
from lora_kit.sources.identity import config_values

_TOKENS_PER_PASS = 4096  # of `logits` and `hidden`
_MOST_TOKENS = 1 << 17  # of a prompt, for a model that states no limit


@dataclass(eq=False)
class Notes:
    """What an adapter's record says of it: its `decoding` defaults, its `training` settings, and its `folder`."""

    decoding: dict[str, Any] = field(default_factory=dict)
    training: dict[str, Any] = field(default_factory=dict)
    folder: Path | None = None
    _trained: TrainedPrompts = field(default_factory=TrainedPrompts, init=False, repr=False)


class Model:
    """Made by `lora_kit.load`. It holds any number of named adapters, and applies the active one.

    Members that begin with an underscore are for the rest of core, and may change.
    """

    def __init__(
        self,
        installed: InstalledBackbone,
        source: Source,
        loaded: Loaded,
        settings: ModelSettings,
        record: Record | None,
    ) -> None:
        self._installed, self._loaded, self._merged, self._checkpointing = installed, loaded, False, False
        self._split_head: SplitHead | None = None
        self.backbone, self.source, self.settings = installed.backbone, source, settings
        self.module, self.tokenizer = loaded.module.eval().requires_grad_(False), loaded.tokenizer
        self.max_length: int | None = loaded.max_length or source.config.get("max_position_embeddings")
        self.pattern: Pattern = "full" if settings.full_attention else self.backbone.pattern
        self.block_size = settings.block_size or loaded.block_size or self.backbone.block_size
        self._mask_format: MaskFormat = installed.ask("mask_format", attention=loaded.attention) or "2d"
        check_choice(f"The mask format of the {self.backbone.name} backbone", self._mask_format, get_args(MaskFormat))
        self.supports_cache = self._mask_format == "packed" or bool(loaded.packed_attention)
        sites = SiteMap(self.module, installed.ask("lora_config", module=self.module), self.backbone.defaults)
        sites.unused = loaded.fillable.unused if loaded.fillable else ()
        self._adapters, self._dims = Adapters(self.module, sites), ParallelDims.of(settings)
        self._kernels, self._config_values = elementwise.EAGER, config_values(loaded.config_values or source.config)
        self.dtype = self._embedding.dtype
        if record and record.eos_token and not source.given_tokenizer:
            self.tokenizer.eos_token = record.eos_token
        add_new_tokens(self)
        self._use_tokenizer(self.tokenizer)
        hidden = installed.ask("hidden_hook", module=self.module)
        self._run_to_head: Callable[..., Tensor] = hidden or hook_defaults.capture_at_head(
            self.module, self._sites.head
        )
        base = Notes(record.decoding, record.training, source.folder) if record else Notes()
        base._trained = TrainedPrompts.of(record) if record else TrainedPrompts()
        self.notes: dict[str | None, Notes] = {None: base}  # None is the base, with any adapter merged into it
        checks.check_options(self)

    def __repr__(self) -> str:
        precision = dtype_name(self.dtype) + (f" and {self.settings.quantize}" if self.settings.quantize else "")
        adapters = ", ".join(
            repr(name) + " (active)" * (name == self.active_adapter) for name in self._adapters.layouts
        )
        held = f"adapters {adapters}" if adapters else "no adapter"
        return f"<Model {self.source.name} as {self.backbone.name} in {precision} on {self.device}, with {held}>"

    @property
    def device(self) -> torch.device:
        """The embedding's device, where inputs go."""
        return self._embedding.device

    def logits(self, sequences: Sequence[ArrayLike], sources: Sequence[ArrayLike] | None = None) -> list[Tensor]:
        """Lists of token ids -> one [length, vocabulary] tensor each, unshifted.

        For an encoder-decoder, `sequences` are the decoder's inputs and `sources` the encoder's.
        """
        return [self.head(states) for states in self.hidden(sequences, sources)]

    def hidden(self, sequences: Sequence[ArrayLike], sources: Sequence[ArrayLike] | None = None) -> list[Tensor]:
        """Lists of token ids -> one [length, width] tensor each: the state that enters the head."""
        if self.chat.has_encoder != (sources is not None) or (sources and len(sources) != len(sequences)):
            raise LoraKitError("Give `sources`, one for each sequence, for an encoder-decoder and for no other model.")
        segments = [
            self.segment(self._checked_ids(ids), source=self._checked_ids(sources[index]) if sources else None)
            for index, ids in enumerate(sequences)
        ]
        found: dict[int, Tensor] = {}
        for group in self.group([len(segment) for segment in segments], _TOKENS_PER_PASS):
            states = self.states([segments[index] for index in group])
            found.update(zip(group, states.split([len(segments[index].rows) for index in group]), strict=True))
        return [found[index] for index in range(len(segments))]

    def log_likelihood(
        self,
        prompts: Sequence[ArrayLike],
        answers: Sequence[ArrayLike],
        *,
        draws: int = 128,
        guidance: float = 0.0,
        suffix: Sequence[int] = (),
        seed: int = 0,
        token_budget: int = 4096,
    ) -> list[Likelihood]:
        """Lists of token ids -> each answer's log-likelihood after its prompt or, for diffusion, the ELBO.

        The ELBO is exact if there are at most `draws` ways to mask an answer, and else estimated from that many.
        For diffusion, `guidance` is as in `generate`, and the ids of `suffix` follow each answer, neither masked
        nor scored.
        """
        settings = likelihood.LikelihoodSettings(draws=draws, guidance=guidance, seed=seed, token_budget=token_budget)
        return likelihood.log_likelihood(self, prompts, answers, suffix, settings)

    def segment(
        self, ids: ArrayLike, rows: ArrayLike | None = None, *, pattern: Pattern | None = None, source: Any = None
    ) -> Segment:
        """One sequence under the model's attention pattern, or another. `rows` defaults to every position.

        Under open-block it is one open block if the model has a mask token, and else clean text.
        """
        if (pattern := pattern or self.pattern) == "open-block":
            pattern = "causal" if self.mask_id is None else "full"
        tokens = np.asarray(ids, dtype=np.int64)
        positions = np.arange(len(tokens))
        spans = pattern_spans(pattern, len(tokens), self.block_size)
        return Segment(
            tokens, positions, positions if rows is None else np.asarray(rows, dtype=np.int64), spans, source
        )

    def states(self, segments: Sequence[Segment], cache: KeyValueCache | None = None) -> Tensor:
        """One pass: the state that enters the head at every segment's rows, [rows, width]."""
        passes.agree_on_head(self, can_stay_split=False)
        return passes.run(self, segments, cache)

    def inputs(self, segments: Sequence[Segment], cache: KeyValueCache | None = None) -> dict[str, Any]:
        """The keyword arguments that `module` takes for these segments, on its device."""
        return passes.inputs(self, segments, cache)

    def head(self, states: Tensor) -> Tensor:
        """[rows, width] -> logits [rows, vocabulary]"""
        return token_tables.all_logits(self, states)

    def soft_embeddings(self, probabilities: Tensor) -> Tensor:
        """[rows, vocabulary] -> each row's mean embedding, [rows, width], as a `Segment` takes for its `vectors`."""
        return token_tables.soft_embeddings(self, probabilities)

    def token_logits(self, states: Tensor, tokens: ArrayLike) -> Tensor:
        """[rows, width] -> the logits of some tokens, [rows, tokens]. A plain head computes no others."""
        return token_tables.token_logits(self, states, tokens)

    def cross_entropy(self, states: Tensor, targets: ArrayLike) -> Tensor:
        """states [rows, width], target ids [rows] -> float32 losses [rows], without ever holding all the logits."""
        return token_tables.cross_entropy(self, states, targets)

    def group(self, lengths: Sequence[int], budget: int) -> list[list[int]]:
        """Indices of sequences, in passes of at most `budget` tokens with any padding. A longer one goes alone."""
        return group_by_budget(lengths, budget, self._mask_format == "packed")

    def enable_checkpointing(self) -> None:
        """From now on, recompute activations in the backward pass in place of storing them."""
        options = passes.recompute_options(self)
        if not self._checkpointing and not self._installed.ask("checkpointing", module=self.module, options=options):
            hook_defaults.checkpoint_blocks(self.module, self._sites.blocks, options)
        self._checkpointing = True
        favour_memory(self.device)

    @takes(DecodeSettings)
    def generate(
        self,
        prompts: Sequence[str | Sequence[Mapping[str, Any]]],
        *,
        system: str | None = None,
        **options: Unpack[DecodeOptions],
    ) -> list[str]:
        """Strings or chats -> answers, with each prompt's `samples` in a row. `options` are `lora-kit generate`'s."""
        if isinstance(prompts, str):
            raise LoraKitError("generate takes a list of prompts. Put this one in a list.")
        ids = [chat_ids(self, prompt, f"Prompt {number}", system) for number, prompt in enumerate(prompts, 1)]
        return [each.text for each in generate_all(self, ids, self.decoding(**options))]

    @takes(DecodeSettings)
    def generate_ids(self, prompts: Sequence[ArrayLike], **options: Unpack[DecodeOptions]) -> list[list[int]]:
        """Lists of token ids -> the ids that follow each, up to and with its first end token."""
        ids = [self._checked_ids(prompt) for prompt in prompts]
        return [each.ids for each in generate_all(self, ids, self.decoding(**options))]

    @takes(DecodeSettings)
    def infill(
        self, text: str | Sequence[str | int], *, prompt: Any = None, **options: Unpack[DecodeOptions]
    ) -> list[str]:
        """The text with its gaps filled, once for each of the `samples`. With a `prompt`, the text is its answer.

        A gap of three tokens is `<mask:3>` in a string, or 3 in a list of parts such as ["It opens on", 3, "."].
        """
        return infilling.infill(self, text, prompt, options)

    @takes(DecodeSettings)
    def decoding(self, **options: Unpack[DecodeOptions]) -> DecodeSettings:
        """The settings that `generate` would use: these options, then the adapter's record, then the backbone's."""
        return resolve_decoding(self, self.active_adapter, options)

    @property
    def active_adapter(self) -> str | None:
        return self._adapters.active

    @takes(Plan)
    def add_adapter(self, name: str = "default", *, seed: int = 0, **plan: Unpack[PlanOptions]) -> None:
        """Add a fresh, trainable adapter and make it active. `plan` takes `rank`, `targets`, `layers`, `select`, ..."""
        layout = resolve_plan(split_options(plan, Plan)[0], self._sites)
        tensors = self._adapters.fresh_tensors(layout, seed, self._whole_tensor)
        self._adapters.attach(name, layout, tensors, trainable=True)
        self.notes[name] = Notes()
        self._adapters.select(name)

    def load_adapter(
        self,
        source: str | os.PathLike[str],
        name: str = "default",
        *,
        trainable: bool = True,
        allow_different_base: bool = False,
    ) -> None:
        """Load an adapter folder or Hub id and make it active. It loads whole, or the model stays as it was."""
        self._adapters.check_new_name(name)
        stored, before = StoredAdapter(locate(os.fspath(source))), dict(vars(self))
        try:
            stored_adapters.adopt_tokenizer(self, stored)
            self._attach_stored(stored, name, trainable, allow_different_base)
        except BaseException:
            vars(self).update(before)
            raise

    def read_adapter(self, source: str | os.PathLike[str]) -> dict[str, Tensor]:
        """The tensors of an adapter folder or Hub id, once they are known to fit this model. Nothing is attached."""
        return StoredAdapter(locate(os.fspath(source))).fit(self._adapters, self._whole_tensor)[1]

    def copy_adapter(self, source: str, name: str) -> None:
        """Add a frozen copy of an adapter. The two share no storage."""
        tensors = self.adapter_tensors(source)
        self._adapters.attach(name, self._adapters.layouts[source], tensors, trainable=False)
        self.notes[name] = copy.deepcopy(self.notes[source])

    def save_adapter(self, folder: str | os.PathLike[str], name: str | None = None, *, dtype: Any = None) -> None:
        """Write an adapter, by default the active one, as a PEFT folder with a record. It replaces only an adapter."""
        stored_adapters.save(self, folder, name, dtype)

    def set_adapter(self, name: str | None) -> None:
        """Make an adapter active, or with None the bare base. It never changes which parameters are frozen."""
        self._adapters.select(name)

    def using_adapter(
        self, name: str | None, *, dropout: bool | None = None
    ) -> contextlib.AbstractContextManager[None]:
        """`set_adapter` for the length of a `with` block. `dropout` switches the adapter's dropout there too."""
        return self._adapters.using(name, dropout)

    def remove_adapter(self, name: str) -> None:
        self._adapters.remove(name)
        del self.notes[name]

    def adapter_parameters(self, name: str | None = None) -> dict[str, nn.Parameter]:
        """The parameters of an adapter, by default the active one, each once."""
        return self._adapters.parameters(self._adapters.named(name))

    def adapter_tensors(self, name: str | None = None) -> dict[str, Tensor]:
        """The live values of an adapter, by default the active one, under their keys in a PEFT file."""
        return self._adapters.tensors(self._adapters.named(name))

    def merge_adapter(self) -> None:
        """Add the model's one adapter into its weights, in float32, and remove it."""
        name = self._adapters.named(None)
        if self.settings.quantize:
            raise LoraKitError(
                "Merging into 4-bit weights would lose the adapter. Run `lora-kit merge`, then quantise."
            )
        if self._sites.split:
            raise LoraKitError("This model is split over processes. Merge with `lora-kit merge`, in one process.")
        if others := [other for other in self._adapters.layouts if other != name]:
            raise LoraKitError(
                f"Merging would change the base under {name_some(others)}. Remove the other adapters first."
            )
        merge_in_place(self._adapters, name)
        merged, self._merged = self.notes.pop(name), True
        base = self.notes[None]
        self.notes[None] = Notes(base.decoding | merged.decoding, merged.training, merged.folder)
        self.notes[None]._trained = base._trained | merged._trained

    def origin(self) -> dict[str, Any]:
        """Where this model came from, to store beside its outputs. `load(model, **options)` loads it again, and `base`
        and `adapter` are fingerprints that tell whether it is still the same.
        """
        return records.origin(self)

    @property
    def _sites(self) -> SiteMap:
        return self._adapters.sites

    @property
    def _embedding(self) -> Tensor:
        return self._adapters.base_tensor(f"{self._sites.embedding}.weight")

    @property
    def _has_blocks(self) -> bool:
        return self.backbone.has_blocks and self.pattern != "full"

    def _use_tokenizer(self, tokenizer: Any) -> None:
        """Set all that follows from the tokenizer and the size of the head."""
        self.tokenizer = tokenizer
        self.vocabulary_size, self.width = self._sites[self._sites.head].shape
        self._mask_token = checks.find_mask_token(self)
        self.chat = ChatFormat(self.tokenizer, self.backbone, self.source, self.settings, self._mask_token)
        self.mask_id = self.chat.vocabulary.ids[self._mask_token] if self._mask_token else None
        self.stop_ids = self.chat.stop_ids
        self.allowed_tokens = torch.zeros(self.vocabulary_size, dtype=torch.bool)  # a head can have rows to spare
        known = [id for id in self.chat.vocabulary.ids.values() if id < self.vocabulary_size and id != self.mask_id]
        self.allowed_tokens[np.array(known)] = True

    def _attach_stored(self, stored: StoredAdapter, name: str, trainable: bool, allow_different_base: bool) -> None:
        stored_adapters.attach(self, stored, name, trainable, allow_different_base)
        self.notes[name] = Notes(stored.record.decoding, stored.record.training) if stored.record else Notes()
        self.notes[name].folder, self.notes[name]._trained = stored.folder, TrainedPrompts.of(stored.record)
        self._adapters.select(name)

    def _whole_tensor(self, parameter: str) -> Tensor:
        """A base parameter. It comes from the checkpoint if this process holds only a part."""
        if parameter not in self._sites.split or self.device.type == "meta":
            return self._adapters.base_tensor(parameter)
        names = (stored_name(self.module, self.source, alias) for alias in self._sites.tied_to(parameter))
        return self._weights.read(next(filter(None, names)))

    @property
    def _weights(self) -> Source:
        """The checkpoint, with a row for each of the model's tokens."""
        return ResizedSource(self.source, self._adapters) if self._sites.is_resized else self.source

    @functools.cached_property
    def _objective(self) -> Any:
        return make_objective(self._installed, {})[0]

    def _encoder(self, settings: DataSettings) -> Encoder:
        limit = min(settings.max_length, self.max_length or settings.max_length)
        backbone, causal = self.backbone, self.pattern == "causal"
        size = self.block_size if self._has_blocks else None
        return Encoder(
            self.chat, causal, size, backbone.is_diffusion, self.mask_id, limit, settings, backbone.blocks_from_answer
        )

    def _checked_ids(self, ids: ArrayLike) -> np.ndarray:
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
    def _token_limit(self) -> int:
        """The length at which a prompt is refused, and not tokenised any further."""
        return self.max_length or _MOST_TOKENS

    @property
    def _wants_usual_sizes(self) -> bool:
        return wants_usual_sizes(self._embedding)

    @property
    def _head_rows(self) -> int:
        return chunk_rows(self.vocabulary_size, self.device)

    @functools.cached_property
    def _head_device(self) -> torch.device:
        return self._adapters.base_tensor(f"{self._sites.head}.weight").device
