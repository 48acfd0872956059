"""The options of `init`."""

from pydantic import Field

from lora_kit.commands import Dtype, Location, Settings


class InitSettings(Settings):
    """What random model to write."""

    config_file: Location | None = Field(
        default=None, alias="model_config", description="A whole config.json, or changes to the backbone's toy one."
    )
    tokenizer: Location | None = Field(
        default=None, description="Folder, Hub id or tokenizer.json. Default: one with a token for each byte."
    )
    mask_token: str | None = Field(default=None, description="Token to use as the mask. Default: the backbone's.")
    dtype: Dtype = Field(default="bfloat16", description="Precision of the stored weights.")
    seed: int = Field(default=0, ge=0, lt=2**63, description="Seed of the weights.")
    shard_megabytes: float = Field(default=4000, gt=0, description="Size at which a new shard begins.")
