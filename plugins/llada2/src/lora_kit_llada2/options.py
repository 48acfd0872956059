"""Options for decoding with edits, and for teaching it."""

from pydantic import Field

from lora_kit.commands import DecodeSettings, NoiseSettings


class EditingSettings(DecodeSettings):
    """The defaults are those that LLaDA2.1's makers advise for quality."""

    threshold: float | None = Field(default=0.7, gt=0, le=1)
    editing_threshold: float = Field(
        default=0.5,
        ge=0,
        le=1,
        description="LLaDA2's decoders that edit: replace a token if another is more probable than this. "
        "Default: 0.5, or 0 for levenshtein.",
    )
    max_post_steps: int = Field(
        default=16, ge=0, description="LLaDA2's decoders that edit: most passes over a block once it has no masks."
    )


class LevenshteinSettings(EditingSettings):
    """The defaults are those of LLaDA2.2's makers."""

    threshold: float | None = Field(default=0.5, gt=0, le=1)
    editing_threshold: float = Field(default=0.0, ge=0, le=1)
    max_post_steps: int = Field(default=16, ge=1)


class CorruptionSettings(NoiseSettings):
    corruption: float | None = Field(
        default=None,
        gt=0,
        lt=1,
        description="LLaDA2: make this share of the unmasked answer tokens wrong, to teach editing. Default: none.",
    )
