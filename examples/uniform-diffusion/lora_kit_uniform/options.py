"""Each field becomes a flag, a config key and a Python keyword. `--help` imports this, so it imports no torch."""

from pydantic import Field

from lora_kit.commands import DecodeSettings, Settings


class NoiseOptions(Settings):
    least_noise: float = Field(default=0.1, ge=0, le=1, description="uniform: lowest share of tokens replaced.")


class RefineOptions(DecodeSettings):
    keep_above: float = Field(default=0.9, ge=0, le=1, description="refine: redraw tokens less probable than this.")
