"""The options of `dpo` and `spin`."""

from pydantic import Field

from lora_kit.commands import GenerationSettings, Location, Settings


class PreferenceSettings(Settings):
    """The preference loss, and the names of its two adapters."""

    beta: float = Field(default=0.1, gt=0, description="How strongly the policy is held to the reference.")
    draws: int = Field(
        default=2, ge=1, le=2**16, description="Diffusion: noise draws for each answer's likelihood bound."
    )
    length_normalize: bool = Field(default=False, description="Divide each log-likelihood by its answer's length.")
    sft_weight: float = Field(default=0.0, ge=0, description="Weight of the chosen answer's loss per token, added.")
    policy_name: str = Field(default="policy", description="Name of the trained adapter in Python.")
    reference_name: str = Field(default="reference", description="Name of the frozen adapter in Python.")


class DPOSettings(PreferenceSettings):
    """Options of `dpo`: the preference loss and its reference adapter."""

    reference: Location | None = Field(default=None, description="Reference adapter. Default: the policy as it starts.")


class SpinSettings(PreferenceSettings):
    """Options of `spin`: the preference loss and the number of rounds."""

    rounds: int = Field(default=2, ge=1, description="Rounds. --steps and --epochs count within each.")


class SpinGenerationSettings(GenerationSettings):
    """How `spin` generates the answers that it rejects."""

    temperature: float = Field(default=1.0, ge=0, description="Sampling temperature of the rejected answers.")
