"""Options for generating and evaluating."""

from typing import Any, Literal

from pydantic import Field

from lora_kit.settings.base import Settings
from lora_kit.settings.values import Location


class DecodeSettings(Settings):
    """How answers are generated. An adapter's record, then the backbone, supply what is left out."""

    decoder: str | None = Field(default=None, description="A decoder that a plugin offers. Default: the backbone's.")
    max_new_tokens: int = Field(
        default=256, ge=1, description="Most tokens to generate. Default: the adapter's or the backbone's, else 256."
    )
    steps: int | None = Field(
        default=None,
        ge=1,
        description="Diffusion: denoising passes. Default: as few as --threshold allows, and at most one per token.",
    )
    block_length: int | None = Field(
        default=None,
        ge=1,
        description="Diffusion: fill the canvas in blocks of this length. Default: the backbone's (bundled: 32).",
    )
    confidence: Literal["probability", "margin", "entropy"] = Field(
        default="probability", description="Diffusion: which masks to fill first."
    )
    threshold: float | None = Field(
        default=None,
        gt=0,
        le=1,
        description="Diffusion: also fill every mask whose token is more probable than this. "
        "Default, unless --steps is given: the backbone's (bundled: 0.9 or 0.95).",
    )
    temperature: float = Field(default=0.0, ge=0, description="0 takes the most probable token.")
    top_k: int | None = Field(default=None, ge=1, description="Sample among this many tokens.")
    top_p: float | None = Field(
        default=None, gt=0, le=1, description="Sample among the tokens that make up this probability."
    )
    end_penalty: float = Field(default=0.0, description="Subtracted from the end tokens' logits, for longer answers.")
    seed: int = Field(default=0, ge=0, lt=2**63, description="Seed of the sampling.")
    batch_size: int = Field(default=16, ge=1, description="Prompts decoded together.")


class GenerationSettings(DecodeSettings):
    """Decoding options beside training's, which keep the plain names `steps`, `batch_size` and `seed`."""

    steps: int | None = Field(
        default=None, ge=1, alias="generation_steps", description="Diffusion: denoising passes per answer."
    )
    batch_size: int = Field(default=16, ge=1, alias="generation_batch_size", description="Prompts decoded together.")
    seed: int | None = Field(  # type: ignore[assignment]
        default=None, ge=0, lt=2**63, alias="generation_seed", description="Seed of the sampling. Default: --seed."
    )

    def for_decoding(self) -> dict[str, Any]:
        """The options that were set, under the names that `generate` takes."""
        return {name: getattr(self, name) for name in self.model_fields_set}


class EvalSettings(Settings):
    """What an evaluation measures."""

    extract: str | None = Field(
        default=None,
        description="Compare only the last non-empty match of this regular expression; 'number' for the final number.",
    )
    draws: int = Field(default=4, ge=1, le=2**16, description="Diffusion: noise draws per example for the loss bound.")
    token_budget: int = Field(default=2048, ge=1, description="Most tokens in one pass for the loss.")
    loss_only: bool = Field(default=False, description="Skip generation and exact match.")
    limit: int | None = Field(default=None, ge=1, description="Use only the first N examples.")
    predictions: Location | None = Field(default=None, description="Write each prediction to this JSON Lines file.")
