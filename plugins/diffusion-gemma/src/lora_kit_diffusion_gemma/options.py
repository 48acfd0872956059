"""The options of the objective and the decoder. `--help` imports this, so it imports no torch."""

from pydantic import Field

from lora_kit.commands import DecodeSettings, Settings


class CanvasOptions(Settings):
    self_conditioning: float = Field(
        default=0.5, ge=0, le=1, description="diffusion-gemma: share of examples that see their own first prediction."
    )
    next_token_weight: float = Field(
        default=1.0, ge=0, description="diffusion-gemma: weight of the clean text's next-token loss."
    )


class EntropyBoundOptions(DecodeSettings):
    first_temperature: float = Field(
        default=0.8, gt=0, description="entropy-bound: divides the logits in a canvas's first pass."
    )
    last_temperature: float = Field(default=0.4, gt=0, description="entropy-bound: what that falls towards.")
    entropy_bound: float = Field(
        default=0.1, ge=0, description="entropy-bound: keep the surest tokens, up to this many nats in all."
    )
    settled_entropy: float = Field(
        default=0.005, ge=0, description="entropy-bound: end a canvas that repeats, with a mean entropy below this."
    )
