"""A loaded model with its adapters: the public methods, whose work its parts do."""

import contextlib
import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, Unpack

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from lora_kit.adapters import AdapterInfo, Adapters, StoredAdapter, resolve_plan
from lora_kit.adapters.merging import merge_in_place
from lora_kit.batch import KeyValueCache, Segment
from lora_kit.common import LoraKitError, progress
from lora_kit.common.devices import dtype_name
from lora_kit.data.chat import ChatFormat
from lora_kit.decoding.engine import generate_in_order
from lora_kit.decoding.options import checked_methods, resolve_decoding
from lora_kit.keywords import DecodeOptions, PlanOptions
from lora_kit.layers.stacking import stacked_names
from lora_kit.model.adapter_files import attach, save, with_tokenizer_of
from lora_kit.model.records import origin, usage_record
from lora_kit.model.stacked import add_stored
from lora_kit.network import head
from lora_kit.network.targets import Target
from lora_kit.parts import ModelParts, parts_of
from lora_kit.plugin import Backbone, Pattern
from lora_kit.plugin.choices import make_objective
from lora_kit.plugin.methods import built_in
from lora_kit.settings import DecodeSettings, ModelSettings, Plan, split_options, takes
from lora_kit.sources import Source
from lora_kit.sources.hub import locate

_TOKENS_PER_PASS = 4096  # of `logits` and `hidden`
_Value = TypeVar("_Value")


@dataclass(frozen=True)
class Likelihood:
    """What `Model.log_likelihood` finds for one answer."""

    value: float
    """log p(answer | prompt) in nats or, for diffusion, the ELBO."""
    is_greedy: bool
    """Whether taking the most probable token each time, left to right, writes the answer."""


class _Kept(Generic[_Value]):
    """An attribute of a model that one of its parts keeps, at a path such as "tokens.mask_id"."""

    def __init__(self, path: str) -> None:
        *self._owner, self._name = path.split(".")

    def __get__(self, model: Any, _: Any = None) -> _Value:
        return self if model is None else getattr(self._part(model), self._name)  # type: ignore[return-value]

    def __set__(self, model: Any, value: _Value) -> None:
        setattr(self._part(model), self._name, value)

    def __delete__(self, model: Any) -> None:
        delattr(self._part(model), self._name)

    def _part(self, model: Any) -> Any:
        return functools.reduce(getattr, self._owner, parts_of(model))


class Model:
    """Made by `lora_kit.load`. It holds any number of named adapters, and applies the active one."""

    source = _Kept[Source]("source")
    settings = _Kept[ModelSettings]("settings")
    backbone = _Kept[Backbone]("network.backbone")
    module = _Kept[nn.Module]("network.module")
    device = _Kept[torch.device]("network.device")
    dtype = _Kept[torch.dtype]("network.dtype")
    width = _Kept[int]("network.width")
    pattern = _Kept[Pattern]("network.pattern")
    block_size = _Kept[int]("network.block_size")
    supports_cache = _Kept[bool]("network.supports_cache")
    targets = _Kept[Mapping[str, Target]]("network.targets.modules")
    tokenizer = _Kept[Any]("tokens.tokenizer")
    chat = _Kept[ChatFormat]("tokens.chat")
    max_length = _Kept[int | None]("tokens.max_length")
    vocabulary_size = _Kept[int]("tokens.vocabulary_size")
    mask_id = _Kept[int | None]("tokens.mask_id")
    stop_ids = _Kept[frozenset[int]]("tokens.stop_ids")
    allowed_tokens = _Kept[Tensor]("tokens.allowed_tokens")
    active_adapter = _Kept[str | None]("adapters.active")
    has_merged_adapter = _Kept[bool]("adapters.has_merged")
    adapter_info = notes = _Kept[dict[str | None, AdapterInfo]]("adapters.infos")

    def __init__(self, parts: ModelParts) -> None:
        self._parts = parts

    def __repr__(self) -> str:
        precision = dtype_name(self.dtype) + (f" and {self.settings.quantize}" if self.settings.quantize else "")
        adapters = ", ".join(
            repr(name) + " (active)" * (name == self.active_adapter) for name in self._adapters.layouts
        )
        held = f"adapters {adapters}" if adapters else "no adapter"
        return f"<Model {self.source.name} as {self.backbone.name} in {precision} on {self.device}, with {held}>"

    @functools.cached_property
    def objective(self) -> Any:
        """The backbone's `Objective`, which `train` optimises and `eval` reports."""
        return make_objective(self._parts.network.installed, {})[0]

    @property
    def _adapters(self) -> Adapters:
        return self._parts.adapters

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
            self.segment(
                self._parts.tokens.checked(ids), source=self._parts.tokens.checked(sources[index]) if sources else None
            )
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
        checked = self._parts.tokens.checked
        ids = [*map(checked, prompts)], [*map(checked, answers)], checked(suffix) if len(suffix) else np.arange(0)
        options = {"draws": draws, "guidance": guidance, "seed": seed, "token_budget": token_budget}
        return built_in("evaluation.likelihood:log_likelihood")(self, *ids, **options)

    def segment(
        self, ids: ArrayLike, rows: ArrayLike | None = None, *, pattern: Pattern | None = None, source: Any = None
    ) -> Segment:
        """One sequence under the model's attention pattern, or another. `rows` defaults to every position.

        Under open-block it is one open block if the model has a mask token, and else clean text.
        """
        return self._parts.network.segment(ids, rows, pattern, source)

    def states(self, segments: Sequence[Segment], cache: KeyValueCache | None = None) -> Tensor:
        """One pass: the state that enters the head at every segment's rows, [rows, width]."""
        if unknown := [name for name in stacked_names(segments) if name not in self._adapters.stacked()]:
            raise LoraKitError(f"There is no stacked adapter '{unknown[0]}'. Take its name from `stack_adapter`.")
        self._parts.network.sync_head(can_stay_split=False)
        return self._parts.network.run(segments, self._parts.tokens, cache)

    def inputs(self, segments: Sequence[Segment], cache: KeyValueCache | None = None) -> dict[str, Any]:
        """The keyword arguments that `module` takes for these segments, on its device."""
        return self._parts.network.inputs(segments, self._parts.tokens, cache)

    def head(self, states: Tensor) -> Tensor:
        """[rows, width] -> logits [rows, vocabulary]"""
        return head.all_logits(self._parts.network, states)

    def soft_embeddings(self, probabilities: Tensor) -> Tensor:
        """[rows, vocabulary] -> each row's mean embedding, [rows, width], as a `Segment` takes for its `vectors`."""
        return head.soft_embeddings(self._parts.network, probabilities)

    def token_logits(self, states: Tensor, tokens: ArrayLike) -> Tensor:
        """[rows, width] -> the logits of some tokens, [rows, tokens]. A plain head computes no others."""
        return head.token_logits(self._parts.network, states, tokens)

    def cross_entropy(self, states: Tensor, targets: ArrayLike) -> Tensor:
        """states [rows, width], target ids [rows] -> float32 losses [rows], without ever holding all the logits."""
        return head.cross_entropy(self._parts.network, states, targets, self._adapters.recompute_options())

    def group(self, lengths: Sequence[int], budget: int) -> list[list[int]]:
        """Indices of sequences, in passes of at most `budget` tokens with any padding. A longer one goes alone."""
        return self._parts.network.group(lengths, budget)

    def enable_checkpointing(self) -> None:
        """From now on, recompute activations in the backward pass in place of storing them."""
        self._parts.network.enable_checkpointing(self._parts.adapters.recompute_options())

    @takes(DecodeSettings)
    def generate(
        self,
        prompts: Sequence[str | Sequence[Mapping[str, Any]]],
        *,
        system: str | None = None,
        trace: str | os.PathLike[str] | None = None,
        trace_plot: str | os.PathLike[str] | None = None,
        **options: Unpack[DecodeOptions],
    ) -> list[str]:
        """Strings or chats -> answers, with each prompt's `samples` in a row. `options` are `lora-kit generate`'s."""
        if isinstance(prompts, str):
            raise LoraKitError("generate takes a list of prompts. Put this one in a list.")
        ids = [
            self._parts.tokens.chat_ids(prompt, f"Prompt {number}", system) for number, prompt in enumerate(prompts, 1)
        ]
        settings, texts = self.decoding(**options), []
        with contextlib.ExitStack() as stack:
            watch = stack.enter_context(built_in("evaluation.trace:tracing")(trace, trace_plot))
            count = len(ids) * settings.samples
            advance = (
                stack.enter_context(progress("Generating", count)) if count > settings.batch_size else lambda: None
            )
            for each in generate_in_order(self, enumerate(ids), settings, watch=watch):
                texts.append(each.text)
                advance()
        return texts

    @takes(DecodeSettings)
    def generate_ids(self, prompts: Sequence[ArrayLike], **options: Unpack[DecodeOptions]) -> list[list[int]]:
        """Lists of token ids -> the ids that follow each, up to and with its first end token."""
        ids = [self._parts.tokens.checked(prompt) for prompt in prompts]
        return [each.ids for each in generate_in_order(self, enumerate(ids), self.decoding(**options))]

    @takes(DecodeSettings)
    def infill(
        self, text: str | Sequence[str | int], *, prompt: Any = None, **options: Unpack[DecodeOptions]
    ) -> list[str]:
        """The text with its gaps filled, once for each of the `samples`. With a `prompt`, the text is its answer.

        A gap of three tokens is `<mask:3>` in a string, or 3 in a list of parts such as ["It opens on", 3, "."].
        """
        ids = None if prompt is None else self._parts.tokens.prompt_ids(prompt).tolist()
        return built_in("evaluation.infilling:infill")(self, text, ids, options)

    @takes(DecodeSettings)
    def decoding(self, **options: Unpack[DecodeOptions]) -> DecodeSettings:
        """The settings that `generate` would use: these options, then the adapter's record, then the backbone's."""
        settings = resolve_decoding(self._parts, self.active_adapter, options)
        checked_methods(self, self.active_adapter, settings)
        return settings

    @takes(Plan)
    def add_adapter(self, name: str = "default", *, seed: int = 0, **plan: Unpack[PlanOptions]) -> None:
        """Add a fresh, trainable adapter and make it active. `plan` takes `rank`, `targets`, `layers`, `select`, ..."""
        layout = resolve_plan(split_options(plan, Plan)[0], self._parts.network.targets)
        tensors = self._adapters.fresh_tensors(layout, seed, self._parts.base_tensor)
        self._adapters.attach(name, layout, tensors, trainable=True)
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
        stored = StoredAdapter(locate(os.fspath(source))).ordinary()
        parts = with_tokenizer_of(self._parts, stored)
        attach(parts, stored, name, trainable, allow_different_base)
        self._parts = parts

    def read_adapter(self, source: str | os.PathLike[str]) -> dict[str, Tensor]:
        """The tensors of an adapter folder or Hub id, once they are known to fit this model. Nothing is attached."""
        return StoredAdapter(locate(os.fspath(source))).ordinary().fit(self._adapters, self._parts.base_tensor)[1]

    def stack_adapter(self, source: str | os.PathLike[str]) -> str:
        """Load an adapter for some tokens only, such as a drafter, unless that is done. Returns its name.

        A `Segment` with that name as its `adapter` takes it on top of the active one.
        """
        return add_stored(self._parts, os.fspath(source))

    def copy_adapter(self, source: str, name: str) -> None:
        """Add a frozen copy of an adapter. The two share no storage."""
        self._adapters.copy(source, name)

    def save_adapter(self, folder: str | os.PathLike[str], name: str | None = None, *, dtype: Any = None) -> None:
        """Write an adapter, by default the active one, as a PEFT folder with a record. It replaces only an adapter."""
        save(self._parts, folder, name, dtype)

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
        merge_in_place(self._adapters, name)

    def record(self) -> dict[str, Any]:
        """How it is to be used, with its active adapter: the `lora_kit.json` of a checkpoint made from it."""
        return usage_record(self._parts, self.active_adapter).model_dump(mode="json")

    def origin(self) -> dict[str, Any]:
        """Where this model came from, to store beside its outputs. `load(model, **options)` loads it again, and `base`
        and `adapter` are fingerprints that tell whether it is still the same.
        """
        return origin(self._parts)
