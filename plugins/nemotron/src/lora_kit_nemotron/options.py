"""The objective's options. `--help` imports this, so it imports no torch."""

from pydantic import Field

from lora_kit.commands import NoiseSettings


class JointOptions(NoiseSettings):
    diffusion_weight: float = Field(
        default=0.3, gt=0, description="nemotron: weight of the diffusion loss, beside the next-token loss."
    )
