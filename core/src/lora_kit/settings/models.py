"""Options for loading, adapting, merging and making models."""

import json
import re
from typing import Annotated, Literal

from pydantic import BeforeValidator, ConfigDict, Field, JsonValue

from lora_kit.settings.base import Settings
from lora_kit.settings.values import Dtype, DtypeOrAuto, Layers, Location, Targets, Words


def _named_values(given: object) -> object:
    """From a mapping, a JSON object, or NAME=VALUE pairs between commas. A value that is not JSON is text."""
    if isinstance(given, str) and given.lstrip().startswith("{"):
        given = json.loads(given)
    elif isinstance(given, str):
        pairs = [pair.partition("=") for pair in re.split(r",(?=\s*\w+=)", given) if pair.strip()]
        if not all(equals for _, equals, _ in pairs):
            raise ValueError("write NAME=VALUE, such as enable_thinking=false")
        given = {name.strip(): _json_or_text(value.strip()) for name, _, value in pairs}
    if isinstance(given, dict) and None in given.values():
        raise ValueError("a config file cannot hold null, so leave that variable out")
    return given


def _json_or_text(value: str) -> object:
    try:
        return json.loads(value.lower() if value.lower() in ("true", "false") else value)
    except ValueError:
        return value


class SourceSettings(Settings):
    """Which model to take, for every command that takes one."""

    model_config = ConfigDict(title="Model")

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
    quantize: Literal["nf4"] | None = Field(default=None, description="Hold the base's projections in 4 bits.")
    mask_token: str | None = Field(
        default=None, description="Token to use as the mask, for a checkpoint that has none."
    )
    add_tokens: Words = Field(
        default=(), description="Tokens to add to the vocabulary. A new adapter trains their rows, and keeps them."
    )
    block_size: int | None = Field(
        default=None, ge=1, le=2**20, description="Block size of a backbone that has blocks."
    )
    full_attention: bool = Field(default=False, description="Let a backbone that has blocks see every token.")
    template: Literal["auto", "plain", "raw"] = Field(
        default="auto",
        description="auto: the tokenizer's chat template. plain: 'User:' and 'Assistant:'. raw: the text alone.",
    )
    template_options: Annotated[dict[str, JsonValue], BeforeValidator(_named_values)] | None = Field(
        default=None, description="Variables for the chat template, such as enable_thinking=false, or a JSON object."
    )
    processor_options: Annotated[dict[str, JsonValue], BeforeValidator(_named_values)] | None = Field(
        default=None, description="Settings for the image processor, such as do_image_splitting=false."
    )
    parse_control_tokens: bool = Field(
        default=False, description="Take control tokens that are typed in text as those tokens, not as text."
    )
    legacy_reading: bool = Field(
        default=False, description="Read data as lora-kit 0.1.0 did, to resume a run that it began."
    )
    trust_remote_code: bool = Field(
        default=False, description="Let transformers run code that comes with the checkpoint."
    )

    def supplied(self) -> dict[str, str]:
        """Any --model-config and --tokenizer, which stand in for parts of the checkpoint."""
        return {name: value for name, value in self.plain().items() if name in ("model_config", "tokenizer")}


class ModelSettings(SourceSettings):
    """Which model to load, and how to run it."""

    model_config = ConfigDict(title="Devices and kernels")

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
    attention: Literal["auto", "flash3", "flash4", "flash2", "varlen", "sdpa"] = Field(
        default="auto", description="Attention kernel. auto takes the first of these that passes a trial call."
    )
    kernels: Literal["auto", "plain"] = Field(
        default="auto",
        description="auto: fused kernels, CUDA graphs and packed weights, if they pass a trial. plain: none.",
    )
    compile: bool = Field(default=False, description="Use torch.compile.")


class Selection(Settings):
    """Layers and roles that get one rank, alpha, dropout and dtype. What it leaves out comes from its plan."""

    model_config = ConfigDict(title="Adapter")

    targets: Targets = Field(
        default=("all",),
        description="Presets (all, attention, qv), roles (query, up, head, experts, ...) or module names.",
    )
    layers: Layers | None = Field(default=None, description="Zero-based layers, such as 0-3,7. Default: every layer.")
    stack: Literal["encoder", "decoder"] | None = Field(default=None, description="One half of an encoder-decoder.")
    rank: int = Field(default=16, ge=0, description="LoRA rank. Rank 0 adds no adapter to these modules.")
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

    full: bool = Field(default=False, description="Train every weight, with no LoRA. --lr is then 2e-05 by default.")
    select: tuple[Selection, ...] = Field(default=(), description="Per-layer selections (config file and Python only).")
    rslora: bool = Field(default=False, description="Scale by alpha / sqrt(rank).")
    dora: bool = Field(default=False, description="Learn each output's magnitude apart from its direction.")
    modules_to_save: Words = Field(default=(), description="Modules to train whole, by name or as embedding or head.")
