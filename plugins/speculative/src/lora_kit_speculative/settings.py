"""The options of `--drafter` and of `train-drafter`."""

from typing import Annotated

from pydantic import ConfigDict, Field, PlainSerializer

from lora_kit.commands import DecodeSettings, GenerationSettings, Location, Plan, Settings, TrainSettings, absolute

LOOKUP = "lookup"
USUAL_BLOCK, LONGEST_BLOCK = 4, 16
_Drafter = Annotated[Location, PlainSerializer(lambda name: name if name == LOOKUP else absolute(name), str)]


class DraftSettings(DecodeSettings):
    drafter: _Drafter | None = Field(
        default=None,
        description="Causal models: decode faster, to the same answers, with drafts from a folder that train-drafter "
        "wrote, or with lookup from the text itself.",
    )
    draft_lookup: bool = Field(default=True, description="With a trained --drafter: also draft from the text itself.")
    draft_noise: bool = Field(
        default=True, description="With a trained --drafter: draft with its weights too, and not only with its phrases."
    )
    draft_cost: float | None = Field(
        default=None,
        gt=0,
        le=1,
        description="With --drafter: the time that one more token adds to a pass, as a share of a pass. The lower, the "
        "more is drafted. Default: by the device.",
    )


class DrafterSettings(Settings):
    """What a drafter learns from."""

    model_config = ConfigDict(title="Drafter")

    own_answers: bool = Field(default=False, description="Learn on the rows' answers, and not on the model's.")
    system: str | None = Field(default=None, description="System prompt, for conversations that have none.")
    draft_block: int = Field(
        default=USUAL_BLOCK, ge=1, le=LONGEST_BLOCK, description="How many tokens it learns to draft at once."
    )
    noise_draws: int = Field(default=2, ge=1, le=64, description="Noisy copies of each answer, beside one clean copy.")


class AnswerSettings(GenerationSettings):
    """How the model writes the answers that its drafter learns on."""

    batch_size: int = Field(default=64, ge=1, alias="generation_batch_size", description="Most answers at once.")


class DrafterPlan(Plan):
    rank: int = Field(default=32, ge=0, description="LoRA rank.")


class DrafterTraining(TrainSettings):
    """A drafter has a new task to learn, and no skill to lose, so its steps are many and large."""

    batch_size: int = Field(default=4, ge=1, le=2**20, description="Answers per optimiser step, over all processes.")
    lr: float = Field(default=1e-3, gt=0, description="Peak learning rate.")
