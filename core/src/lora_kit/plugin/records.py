"""What a plugin tells core, and what core hands a plugin. Importing this loads neither torch nor transformers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, get_args

from lora_kit.common import LoraKitError, check_choice
from lora_kit.plugin.methods import DEFAULTS, Noise, Pattern

if TYPE_CHECKING:
    import torch
    from peft import LoraConfig
    from transformers import PreTrainedTokenizerBase

    from lora_kit.batch import Batch
    from lora_kit.sources import Source

MaskFormat = Literal["packed", "2d", "4d"]

ATTENTION_ROLES = ("query", "key", "value", "output", "cross_query", "cross_key", "cross_value", "cross_output")
ROLES = (*ATTENTION_ROLES, "gate", "up", "down", "experts", "head", "embedding")


@dataclass(frozen=True, kw_only=True)
class Backbone:
    """A family of models: how to recognise its checkpoints, and the facts that core needs about it."""

    name: str
    hub_id: str | None = None
    """The checkpoint that the name alone stands for."""
    model_types: tuple[str, ...] = ()
    """The `model_type`s in config.json that it claims."""
    only_if: Callable[[Mapping[str, Any]], bool] | None = None
    """Given a config of one of those types, whether it takes it: for a type that several families share."""
    name_has: str | None = None
    """It is detected only if the last part of a checkpoint's name has this text: for families with equal configs."""
    converts: tuple[str, ...] = ()
    """The `model_type`s of causal models that it teaches diffusion. Core adds `mask_token` to a tokenizer that has no
    mask, and adapters train the mask's row. With the causal pattern, only its own objective and decoders use masks.
    """
    least_tokens: int = 0
    """A conversion that reads fewer answer tokens is warned, before it starts, that it is far too short."""
    fallback_for: Callable[[Mapping[str, Any]], bool] | None = None
    """Given a config that no backbone claims by type, whether this one takes it."""
    pattern: Pattern = "full"
    """Which tokens a token attends to. It also picks the default objective and decoder.

    In `open-block`, clean text is causal and a noisy block sees itself and the text before it, as in
    `lora_kit.layers.open_blocks`. It needs the `decoders` hook.
    """
    block_size: int = 32
    """Tokens in a block of the block-causal and open-block patterns."""
    block_size_key: str | None = None
    """The key of config.json that holds the block size, if any. `merge` writes the adapter's size there."""
    blocks_from_answer: bool = False
    """Whether open blocks count from the answer's first token in training, and not from position 0."""
    fills_last_block: bool = True
    """Whether end tokens fill an example's last block in training. If not, masks do, which are never scored."""
    shift: int = 0
    """Token i is predicted at position i - shift, or 0 if that is less."""
    mask_token: str | None = None
    """Used unless the user or config.json names another. If absent too, the tokenizer's."""
    end_tokens: tuple[str, ...] = ()
    """Tokens that end an answer, besides the tokenizer's end token and the chat template's."""
    toy_config: Mapping[str, Any] | None = None
    """A config.json small enough to train on a CPU in seconds."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Training and decoding options, by their config-file names, for users who leave them out.

    `steps`, `batch_size`, `seed` and `token_budget` are training's. Decoding's have the prefix `generation_`.
    """
    noise: Noise | None = None
    """Whether training corrupts text with a `mask` token or with other `tokens`. The causal and encoder-decoder
    patterns have no noise, and the others `mask` by default. `tokens` needs the `objective` and `decoders` hooks.
    """
    gguf_architecture: str | None = None
    """llama.cpp's name for an architecture that computes what this one does. Without it, `export` refuses."""

    def __post_init__(self) -> None:
        check_choice(f"The pattern of the {self.name} backbone", self.pattern, DEFAULTS)
        check_choice(f"The noise of the {self.name} backbone", self.noise or "mask", get_args(Noise))
        if self.converts and not (self.mask_token and (self.uses_mask or self.pattern == "causal")):
            needs = "a mask_token, and mask noise or the causal pattern"
            raise LoraKitError(f"The {self.name} backbone converts models, so it needs {needs}.")
        if self.noise and not DEFAULTS[self.pattern].noise:
            raise LoraKitError(
                f"The {self.name} backbone has noise, which needs the full or block-causal pattern, or open-block."
            )
        if (self.pattern == "open-block" and self.shift) or (self.pattern != "open-block" and self.blocks_from_answer):
            raise LoraKitError(
                f"Fix the {self.name} backbone: only open-block has blocks_from_answer, and it has no shift."
            )

    @property
    def is_diffusion(self) -> bool:
        return bool(self.noise or DEFAULTS[self.pattern].noise)

    @property
    def has_blocks(self) -> bool:
        return self.pattern in ("block-causal", "open-block")

    @property
    def uses_mask(self) -> bool:
        return (self.noise or DEFAULTS[self.pattern].noise) == "mask"

    @property
    def has_mask_token(self) -> bool:
        return self.uses_mask or bool(self.converts)


@dataclass(frozen=True, kw_only=True)
class LoadRequest:
    """What to load, and how."""

    source: Source
    dtype: torch.dtype
    device: torch.device
    """On the meta device, core wants only the model's structure: read no weights."""
    runs_on: torch.device | None = None
    """With the meta device: core will fill the module itself, and run it here. See `Fillable`."""
    device_map: tuple[torch.device, ...] | Mapping[str, torch.device] | None = None
    """Devices to spread the layers over in order, or a device for each module-name prefix."""
    quantize: Literal["nf4"] | None = None
    attention: str = "auto"
    trust_remote_code: bool = False


@dataclass(frozen=True, kw_only=True)
class Fillable:
    """A promise that core can read this module's weights by their state-dict names, as fsdp and tp need.

    For a request with `runs_on`, the module's attention must suit that device, and its buffers must be real unless the
    checkpoint has them.
    """

    unused: tuple[str, ...] = ()
    """Regular expressions that find the checkpoint's tensors for which the module has no use."""
    check: Callable[[], None] | None = None
    """Called in every process once the weights are in place."""


@dataclass(frozen=True, kw_only=True)
class Loaded:
    """A loaded model. The module has `get_input_embeddings` and `get_output_embeddings`, as in transformers."""

    module: torch.nn.Module
    tokenizer: PreTrainedTokenizerBase
    attention: str = "the model's own"
    """The attention implementation that was taken."""
    config_values: Mapping[str, Any] | None = None
    """The config values that change the maths, for the base's identity. Default: all but bookkeeping."""
    max_length: int | None = None
    """The longest sequence that the model takes. Default: the config's `max_position_embeddings`."""
    block_size: int | None = None
    """This checkpoint's, if it is not the backbone's."""
    adjust_logits: Callable[[torch.Tensor], torch.Tensor] | None = None
    """Whatever the model does to its head's output, such as capping."""
    barred: frozenset[int] = frozenset()
    """Tokens that no answer may hold, such as those that stand for edits. Every `Request` has them as `barred`."""
    fillable: Fillable | None = None
    """Without it, every process loads the whole model."""
    packed_attention: Callable[[Batch], AbstractContextManager[None]] | None = None
    """For a module of a padded format: a block in which it attends as the batch says, given its tokens as one sequence
    of `input_ids` and `position_ids`. With it, decoding can use the engine's cache.
    """
    packed_states: Callable[[Batch], torch.Tensor] | None = None
    """Beside `packed_attention`: the same pass on `lora_kit.layers`, from a batch to the states at its rows. Decoding
    takes it while no module has hooks, and can replay it as a CUDA graph.
    """


@dataclass(frozen=True, kw_only=True)
class LoraTargets:
    """Where adapters go."""

    config: LoraConfig
    """Its `target_modules` are the preset `all`. Its rank, alpha, dropout and task type are the defaults."""
    roles: Mapping[str, str | tuple[str, ...]] = field(default_factory=dict)
    """A role, or several for a fused matrix, for each module-name ending (a regular expression). The first match wins.

    A module's layer is its place in the list of blocks that holds it. Core finds the head and the embedding itself.
    """
    twins: Mapping[str, str] = field(default_factory=dict)
    """For a model that transformers builds twice on the same weights: a module's name here, and its second name there.

    Adapter files hold what is in such a module under both names, and load only if the two are equal.
    """


@dataclass(frozen=True, kw_only=True)
class ParallelPlan:
    """How tensor parallelism splits a model. Core splits the embedding and the head itself.

    Modules go by the endings of their names, as regular expressions. Between `columns` and `rows`, the model must treat
    each head or MLP unit by itself.
    """

    columns: tuple[str, ...]
    """Split by outputs: query, key, value, gate and up, and any embedding with a value for each head."""
    rows: tuple[str, ...]
    """Split by inputs, with their results summed: the attention's output, and down."""
    fused: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """For those of `columns` that hold several matrices one after another, their relative sizes."""
    counts: Mapping[str, int] = field(default_factory=dict)
    """What the degree must divide, by its name for users, such as "key-value heads"."""
    adjust: Callable[[int], None] | None = None
    """Called with the degree after splitting, to tell the modules that count their heads."""

    @classmethod
    def from_roles(cls, roles: Mapping[str, str | tuple[str, ...]], **others: Any) -> ParallelPlan:
        """The usual plan for modules with these roles, as `LoraTargets` takes them."""
        rows = tuple(ending for ending, role in roles.items() if role in ("output", "cross_output", "down"))
        return cls(columns=tuple(ending for ending in roles if ending not in rows), rows=rows, **others)


class Command(NamedTuple):
    """A command of `lora-kit`. Its module is imported only when it runs."""

    name: str
    target: str
    """`module:name` of a function that Typer can run, or of a `typer.Typer` for a group of commands."""
    summary: str
    job: str = "Other"
    """Its heading in --help: Prepare, Train, Use, Measure, Share, Extend, or one of your own."""


class Translation(NamedTuple):
    """What the `translate` hook makes of some options."""

    options: dict[str, Any]
    """Ours, and any that it does not know."""
    unneeded: list[str]
    """The keys that need nothing."""
    problems: dict[str, str]
    """What to do about each key that has no meaning here."""
