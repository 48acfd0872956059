"""The options of `merge`, `combine` and `push`."""

from pydantic import Field

from lora_kit.commands import Location, Numbers, Settings


class MergeSettings(Settings):
    """How a merged checkpoint is written."""

    verify: bool = Field(
        default=False, description="Also load both models in float32, one at a time, and compare their logits."
    )
    overwrite: bool = Field(default=False, description="Replace the model in the output folder.")


class CombineSettings(Settings):
    """How adapters are combined."""

    weights: Numbers | None = Field(
        default=None, description="A weight for each adapter, such as 1,-0.5. Default: their mean."
    )
    rank: int | None = Field(
        default=None, ge=1, description="Keep the closest update of this rank. Default: the ranks add up, exactly."
    )
    base: Location | None = Field(default=None, description="The base model. Default: that of the first adapter.")
    backbone: str | None = Field(default=None, description="Backbone to use in place of the detected one.")
    mask_token: str | None = Field(
        default=None, description="Token to use as the mask, for a checkpoint that has none."
    )
    allow_different_base: bool = Field(default=False, description="Accept adapters of different bases of one shape.")
    overwrite: bool = Field(default=False, description="Replace the combined adapter in the output folder.")


class PushSettings(Settings):
    """How a folder is uploaded."""

    public: bool = Field(default=False, description="Let anyone see the repository.")
    base: str | None = Field(
        default=None, description="The Hub id of an adapter's base, if it was trained on a local copy."
    )
    overwrite: bool = Field(default=False, description="Replace the model that the repository holds.")
    dry_run: bool = Field(default=False, description="List the files, and upload nothing.")
