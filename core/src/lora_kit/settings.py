"""Every option, declared once. These groups serve the command line, config files and Python alike."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import BeforeValidator, Field
from pydantic.fields import FieldInfo

from lora_kit.errors import LoraKitError, suggest

CONFIG_VERSION = 1  # of config files, whose keys are the options below

_DTYPES = {
    **dict.fromkeys(("bfloat16", "bf16"), "bfloat16"),
    **dict.fromkeys(("float16", "fp16", "half"), "float16"),
    **dict.fromkeys(("float32", "fp32", "float"), "float32"),
}


def _dtype_name(value: object) -> str:
    name = str(value).strip().lower().removeprefix("torch.")
    if name not in _DTYPES:
        raise ValueError("use a floating dtype: bfloat16 (bf16), float16 (fp16, half) or float32 (fp32)")
    return _DTYPES[name]


def _words(value: object) -> object:
    """A list, from a list or from words between commas."""
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, list | tuple):
        return value
    return [word.strip() for item in items for word in str(item).split(",") if word.strip()]


def _layer_numbers(value: object) -> list[int]:
    words = _words(list(value) if isinstance(value, range) else str(value) if isinstance(value, int) else value)
    numbers: list[int] = []
    for word in words if isinstance(words, list) else [str(words)]:
        match = re.fullmatch(r"(\d{1,5})(?:-(\d{1,5}))?", word)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise ValueError("give zero-based layer numbers or rising ranges, such as 0-3,7")
        numbers += range(int(match[1]), int(match[2] or match[1]) + 1)
    return numbers


def _each_once(items: tuple[Any, ...]) -> tuple[Any, ...]:
    if not items:
        raise ValueError("the list is empty: name at least one, or leave the option out")
    if repeated := [item for item in items if items.count(item) > 1]:
        raise ValueError(f"{repeated[0]} is named twice: name it once")
    return items


def _path_text(value: object) -> object:
    return str(value) if hasattr(value, "__fspath__") else value


Dtype = Annotated[str, BeforeValidator(_dtype_name)]
DtypeOrAuto = Annotated[str, BeforeValidator(lambda name: "auto" if str(name).lower() == "auto" else _dtype_name(name))]
Location = Annotated[str, BeforeValidator(_path_text)]
Locations = Annotated[
    tuple[Location, ...], BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
]
Words = Annotated[tuple[str, ...], BeforeValidator(_words)]
Targets = Annotated[Words, pydantic.AfterValidator(_each_once)]
Layers = Annotated[tuple[int, ...], BeforeValidator(_layer_numbers), pydantic.AfterValidator(_each_once)]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


class Settings(pydantic.BaseModel):
    """A group of options. A field's name is its config key and, with dashes, its flag."""

    model_config = pydantic.ConfigDict(
        extra="forbid", frozen=True, defer_build=True, allow_inf_nan=False, serialize_by_alias=True
    )

    def __init__(self, **values: Any) -> None:
        try:
            super().__init__(**values)
        except pydantic.ValidationError as error:
            raise LoraKitError("\n".join(self._explain(problem) for problem in error.errors())) from None
        except TypeError as error:  # from a nested selection whose keys are not names
            raise LoraKitError(f"An option is malformed ({error}). Write each as a name and a value.") from None

    @classmethod
    def options(cls) -> dict[str, FieldInfo]:
        """The fields, by their names for users."""
        return {field.alias or name: field for name, field in cls.model_fields.items()}

    @classmethod
    def _explain(cls, problem: Mapping[str, Any]) -> str:
        reason = problem["msg"].removeprefix("Value error, ")
        if not problem["loc"]:
            return f"{reason}."
        name = str(problem["loc"][0])
        if problem["type"] == "extra_forbidden":
            return f"Unknown option '{name}'.{suggest(name, cls.options())} Choose from: {', '.join(cls.options())}."
        if problem["type"] == "missing":
            return f"{flag(name)} is required. Give it as a flag or in --config."
        return f"{flag(name)} cannot be {problem['input']!r}: {reason[0].lower()}{reason[1:]}."

    def given(self) -> dict[str, Any]:
        """The options that were set, as opposed to left at their defaults."""
        return {type(self).model_fields[name].alias or name: getattr(self, name) for name in self.model_fields_set}

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        """A copy in which `defaults` fill the options that were not set. Keys of other groups are ignored."""
        own = {name: value for name, value in defaults.items() if name in self.options()}
        return type(self)(**{**own, **self.given()})

    def plain(self) -> dict[str, Any]:
        """Every option that has a value, as a config file would hold it."""
        values = self.model_dump(mode="json", exclude_none=True)
        as_given = self.model_dump(mode="json", exclude_none=True, exclude_unset=True)  # for nested selections
        return values | as_given

    def refuse(self, reason: str) -> None:
        """Raise if any of these options was set, since it would have no effect."""
        if given := sorted(self.given()):
            raise LoraKitError(f"{flag(given[0])} does not apply: {reason}.")

    def replace(self, **changes: Any) -> Self:
        """A copy with some options changed."""
        return type(self)(**{**self.given(), **changes})


def split_options(options: Mapping[str, Any], *groups: type[Settings]) -> list[Any]:
    """One settings object for each group, from keyword options. None stands for an option left out."""
    known = [name for group in groups for name in group.options()]
    if unknown := [name for name in options if name not in known]:
        raise LoraKitError(
            f"Unknown option '{unknown[0]}'.{suggest(unknown[0], known)} Choose from: {', '.join(known)}."
        )
    given = {name: value for name, value in options.items() if value is not None}
    return [group(**{name: given[name] for name in group.options() if name in given}) for group in groups]


class ModelSettings(Settings):
    """Which model to load, and how."""

    backbone: str | None = Field(default=None, description="Backbone to use in place of the detected one.")
    adapter: Location | None = Field(default=None, description="Adapter folder or Hub id to load on the model.")
    no_adapter: bool = Field(default=False, description="Leave off the adapter that MODEL's folder holds.")
    allow_different_base: bool = Field(
        default=False, description="Accept an adapter trained on another base of this shape."
    )
    revision: str | None = Field(default=None, description="Hub branch, tag or commit.")
    config_file: Location | None = Field(
        default=None,
        alias="model_config",  # which pydantic keeps for itself
        description="A config.json whose values add to the model's own, and overrule them.",
    )
    tokenizer: Location | None = Field(
        default=None, description="Folder, Hub id or tokenizer.json to use in place of the model's own tokenizer."
    )
    dtype: DtypeOrAuto = Field(
        default="auto", description="bf16, fp16, fp32, or auto for one that is fast on the device."
    )
    device: Annotated[str, BeforeValidator(str)] = Field(default="auto", description="cuda, cuda:1, mps, cpu, or auto.")
    device_map: str | dict[str, str | int] | None = Field(
        default=None, description="Spread the layers over devices: auto, or a list such as cuda:0,cuda:1."
    )
    parallel: Literal["ddp", "fsdp", "tp"] | None = Field(
        default=None,
        description="Under torchrun: a model for each process (the default), its weights sharded, or split.",
    )
    tp_size: int | None = Field(
        default=None, ge=1, description="With --parallel tp: processes that split one model. Default: all."
    )
    quantize: Literal["nf4"] | None = Field(default=None, description="Hold the base's projections in 4 bits.")
    attention: Literal["auto", "flash3", "flash2", "varlen", "sdpa"] = Field(
        default="auto", description="Attention kernel. auto takes the first of these that can run."
    )
    compile: bool = Field(default=False, description="Use torch.compile.")
    mask_token: str | None = Field(
        default=None, description="Token to use as the mask, for a checkpoint that has none."
    )
    block_size: int | None = Field(default=None, ge=1, description="Block size of a block-causal backbone.")
    full_attention: bool = Field(default=False, description="Let a block-causal backbone see every token.")
    template: Literal["auto", "plain", "raw"] = Field(
        default="auto",
        description="auto: the tokenizer's chat template. plain: 'User:' and 'Assistant:'. raw: the text alone.",
    )
    trust_remote_code: bool = Field(
        default=False, description="Let transformers run code that comes with the checkpoint."
    )

    def supplied(self) -> dict[str, str]:
        """The options that supply parts of the model."""
        return {name: value for name, value in self.plain().items() if name in ("model_config", "tokenizer")}


class Selection(Settings):
    """Layers and roles that get one rank, alpha, dropout and dtype. What it leaves out comes from its plan."""

    targets: Targets = Field(
        default=("all",),
        description="Presets (all, attention, qv), roles (query, up, head, experts, ...) or module names.",
    )
    layers: Layers | None = Field(default=None, description="Zero-based layers, such as 0-3,7. Default: every layer.")
    stack: Literal["encoder", "decoder"] | None = Field(default=None, description="One half of an encoder-decoder.")
    rank: int = Field(default=16, ge=0, description="LoRA rank. 0 leaves the selection dense.")
    alpha: float | None = Field(
        default=None, gt=0, le=1e9, description="The update is scaled by alpha / rank. Default: twice the rank."
    )
    dropout: float = Field(default=0.0, ge=0, lt=1, description="Dropout on the adapter's input.")
    adapter_dtype: Dtype = Field(default="float32", description="Precision of the adapter's weights while training.")
    tie: Literal["A", "B", "both"] | None = Field(
        default=None, description="Share these factors across the selected layers."
    )


class Plan(Selection):
    """What an adapter adapts: one selection, or with `select` several that take their defaults from it."""

    select: tuple[Selection, ...] = Field(default=(), description="Per-layer selections (config file and Python only).")
    rslora: bool = Field(default=False, description="Scale by alpha / sqrt(rank).")
    dora: bool = Field(default=False, description="Learn each output's magnitude apart from its direction.")
    modules_to_save: Words = Field(default=(), description="Modules to train whole, by name or as embedding or head.")


class ReadSettings(Settings):
    """How to read data files."""

    columns: Words = Field(default=(), description="Your column names, such as prompt=title,completion=summary.")
    encoding: str | None = Field(default=None, description="Text encoding of the files. Default: detected.")
    delimiter: str | None = Field(default=None, description="Delimiter of CSV files. Default: detected.")
    skip_bad_rows: bool = Field(default=False, description="Count and skip rows that are wrong, in place of stopping.")


class DataSettings(ReadSettings):
    """How data files become examples."""

    max_length: int = Field(
        default=2048, ge=2, description="Most tokens in an example; never above the model's own limit."
    )
    overlong: Literal["drop", "truncate", "error"] = Field(
        default="drop", description="What to do with longer examples."
    )
    end_tail: int = Field(
        default=8, ge=0, description="Diffusion: most end tokens that are supervised after an answer."
    )


class NoiseSettings(Settings):
    """The masked-diffusion loss."""

    weighting: Literal["inverse", "none", "context"] = Field(
        default="inverse", description="Weight of a masked token: 1/t, 1, or by its unmasked neighbours."
    )
    min_noise: float | None = Field(
        default=None, gt=0, le=1, description="Lowest t. Default: 0.001, or 0.3 with no weighting."
    )
    max_noise: float | None = Field(
        default=None, gt=0, le=1, description="Highest t. Default: 1, or 0.8 with no weighting."
    )


class PreferenceSettings(Settings):
    """The preference loss, and the two adapters."""

    beta: float = Field(default=0.1, gt=0, description="How strongly the policy is held to the reference.")
    draws: int = Field(default=2, ge=1, description="Diffusion: noise draws for each answer's likelihood bound.")
    length_normalize: bool = Field(default=False, description="Divide each log-likelihood by its answer's length.")
    sft_weight: float = Field(default=0.0, ge=0, description="Weight of the chosen answer's loss per token, added.")
    reference: Location | None = Field(default=None, description="Reference adapter. Default: the policy as it starts.")
    policy_name: str = Field(default="policy", description="Name of the trained adapter on the live model.")
    reference_name: str = Field(default="reference", description="Name of the frozen adapter on the live model.")


class SelfPlaySettings(Settings):
    """The rounds of self-play, and how the reference answers."""

    rounds: int = Field(default=2, ge=1, description="Rounds. --steps and --epochs count within each.")
    temperature: float = Field(default=1.0, ge=0, description="Of the reference's answers.")
    max_new_tokens: int | None = Field(default=None, ge=1, description="Longest answer. Default: from the record.")
    generation_batch_size: int = Field(default=16, ge=1, description="Prompts decoded together.")


class TrainSettings(Settings):
    """The optimiser, the schedule and the run's folder."""

    steps: int | None = Field(default=None, ge=1, description="Optimiser steps.")
    epochs: float | None = Field(default=None, gt=0, description="Passes over the data. Default: 1.")
    batch_size: int = Field(default=16, ge=1, description="Examples per optimiser step, over all processes.")
    lr: float = Field(default=2e-4, gt=0, description="Peak learning rate.")
    warmup: float = Field(default=0.05, ge=0, description="Warm-up: a share of the run if below 1, else steps.")
    schedule: Literal["cosine", "linear", "constant"] = Field(default="cosine", description="Decay after the warm-up.")
    weight_decay: float = Field(default=0.0, ge=0, description="AdamW's weight decay.")
    # With PyTorch's 1e-8, a gradient that is mere rounding takes a full step, so the process count would show.
    adam_eps: float = Field(default=1e-6, gt=0, description="AdamW's epsilon.")
    clip: float = Field(default=1.0, ge=0, description="Largest gradient norm. 0 turns clipping off.")
    seed: int = Field(
        default=0, ge=0, lt=2**63, description="Seed of the adapter, the order of the data and the noise."
    )
    token_budget: int = Field(default=2048, ge=1, description="Most tokens in one pass. Lower it to save memory.")
    checkpointing: bool = Field(
        default=False, description="Recompute activations in the backward pass, to save memory."
    )
    eval_every: int | None = Field(
        default=None, ge=1, description="Steps between held-out losses. Default: a fifth of the run."
    )
    save_every: int = Field(default=100, ge=1, description="Steps between checkpoints.")
    keep_checkpoints: int = Field(default=3, ge=1, description="How many checkpoints to keep.")
    save_dtype: Dtype | None = Field(default=None, description="Precision of the saved adapter. Default: as trained.")
    dry_run: bool = Field(
        default=False, description="Check the data and the plan, print what the run would take, and stop."
    )
    resume: bool = Field(default=False, description="Continue or extend the run in the output folder.")
    overwrite: bool = Field(default=False, description="Replace the run in the output folder.")
    skip_memory_check: bool = Field(default=False, description="Start even if the run seems not to fit.")
    profile: bool = Field(
        default=False, description="Split each step's time into data, forward, backward and optimiser."
    )
    report_to: Annotated[tuple[Literal["tensorboard", "wandb"], ...], BeforeValidator(_words)] = Field(
        default=(), description="Also log to tensorboard, wandb or both."
    )

    @pydantic.model_validator(mode="after")
    def _check_choices(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("Give --steps or --epochs, not both")
        if self.resume and self.overwrite:
            raise ValueError("Give --resume or --overwrite, not both")
        return self


class DecodeSettings(Settings):
    """How answers are generated. An adapter's record, then the backbone, supply what is left out."""

    max_new_tokens: int = Field(default=256, ge=1, description="Longest answer: the length of the canvas.")
    steps: int | None = Field(
        default=None, ge=1, description="Diffusion: passes over the canvas. Default: one a token."
    )
    block_length: int | None = Field(
        default=None, ge=1, description="Diffusion: fill the canvas in blocks of this length."
    )
    confidence: Literal["probability", "margin", "entropy"] = Field(
        default="probability", description="Diffusion: which masks to fill first."
    )
    threshold: float | None = Field(
        default=None, gt=0, le=1, description="Diffusion: also fill every mask whose token is more probable than this."
    )
    temperature: float = Field(default=0.0, ge=0, description="0 takes the most probable token.")
    top_k: int | None = Field(default=None, ge=1, description="Sample among this many tokens.")
    top_p: float | None = Field(
        default=None, gt=0, le=1, description="Sample among the tokens that make up this probability."
    )
    end_penalty: float = Field(default=0.0, description="Subtracted from the end tokens' logits, for longer answers.")
    seed: int = Field(default=0, ge=0, lt=2**63, description="Seed of the sampling.")
    batch_size: int = Field(default=16, ge=1, description="Prompts decoded together.")


class MergeSettings(Settings):
    """How a merged checkpoint is written."""

    verify: bool = Field(
        default=False, description="Also load both models in float32, one at a time, and compare their logits."
    )
    overwrite: bool = Field(default=False, description="Replace the model in the output folder.")


class InitSettings(Settings):
    """What random model to write."""

    config_file: Location | None = Field(
        default=None, alias="model_config", description="The model's config.json. Default: the backbone's toy size."
    )
    tokenizer: Location | None = Field(
        default=None, description="Folder, Hub id or tokenizer.json. Default: one with a token for each byte."
    )
    dtype: Dtype = Field(default="bfloat16", description="Precision of the stored weights.")
    seed: int = Field(default=0, ge=0, lt=2**63, description="Seed of the weights.")
    shard_megabytes: float = Field(default=4000, gt=0, description="Size at which a new shard begins.")


class EvalSettings(Settings):
    """What an evaluation measures."""

    extract: str | None = Field(
        default=None,
        description="Compare only what this regular expression last matches; 'number' for the final number.",
    )
    draws: int = Field(default=4, ge=1, description="Diffusion: noise draws per example for the loss bound.")
    loss_only: bool = Field(default=False, description="Skip generation and exact match.")
    limit: int | None = Field(default=None, ge=1, description="Use only the first N examples.")
    predictions: Location | None = Field(default=None, description="Write each prediction to this JSON Lines file.")
