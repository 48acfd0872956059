"""Options for generating and evaluating."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import ConfigDict, Field, PlainSerializer

from lora_kit.settings.base import Settings
from lora_kit.settings.data import SplitSettings
from lora_kit.settings.values import Location, Numbers, Texts

_BY_NAME = PlainSerializer(lambda given: getattr(given, "__name__", given), when_used="json")


class DecodeSettings(Settings):
    """How answers are generated. An adapter's record, then the backbone, supply what is left out."""

    model_config = ConfigDict(title="Decoding")
    thresholds: ClassVar[tuple[str, ...]] = ("threshold", "factor", "entropy_threshold")  # rules that fill many masks

    decoder: Annotated[str | type, _BY_NAME] | None = Field(
        default=None, description="A decoder that a plugin offers or, in Python, its class. Default: the backbone's."
    )
    max_new_tokens: int = Field(
        default=256, ge=1, description="Most tokens to generate. Default: the adapter's or the backbone's, else 256."
    )
    grow_by: int | None = Field(
        default=None,
        ge=1,
        description="Full attention: start with a canvas this long, and add as much again until the answer ends.",
    )
    steps: int | None = Field(
        default=None,
        ge=1,
        description="Diffusion: denoising passes, with at least one for each block. Default: as few as --threshold "
        "allows. A backbone with blocks may take passes for all of its last one, even beyond --max-new-tokens.",
    )
    block_length: int | None = Field(
        default=None,
        ge=1,
        description="Full attention: fill the canvas in blocks of this length. Default: the backbone's.",
    )
    confidence: Literal["probability", "margin", "entropy"] = Field(
        default="probability", description="Diffusion: how sure a mask's token is, for --order confidence."
    )
    threshold: float | None = Field(
        default=None,
        gt=0,
        le=1,
        description="Diffusion: also fill every mask whose token is more probable than this. "
        "Default, unless another rule is given: the backbone's.",
    )
    factor: float | None = Field(
        default=None,
        gt=0,
        description="Diffusion: also fill the n most probable masks, for the largest n with (n + 1)(1 - p) "
        "below this. Usually 1.",
    )
    entropy_threshold: float | None = Field(
        default=None, ge=0, description="Diffusion: also fill every mask whose entropy is at most this many nats."
    )
    order: Literal["confidence", "random", "left-to-right"] = Field(
        default="confidence", description="Diffusion: the order in which a block's masks are filled."
    )
    guidance: float = Field(
        default=0.0, ge=0, description="Diffusion: weight of classifier-free guidance, which doubles the work."
    )
    cache: Literal["none", "prefix", "dual"] = Field(
        default="none",
        description="Full attention: within a block, reuse the keys before it, or on both sides. Approximate.",
    )
    cache_refresh: int | None = Field(
        default=None, ge=1, description="With --cache: also compute all keys again after this many passes."
    )
    temperature: float = Field(default=0.0, ge=0, description="0 takes the most probable token.")
    top_k: int | None = Field(default=None, ge=1, description="Sample among this many tokens.")
    top_p: float | None = Field(
        default=None, gt=0, le=1, description="Sample among the tokens that make up this probability."
    )
    end_penalty: float = Field(default=0.0, description="Subtracted from the end tokens' logits, for longer answers.")
    stop: Texts = Field(default=(), description="End the answer before this text. Can be repeated.")
    samples: int = Field(default=1, ge=1, le=2**16, description="Answers for each prompt.")
    seed: int = Field(default=0, ge=0, lt=2**63, description="Seed of the sampling.")
    batch_size: int = Field(default=16, ge=1, description="Most answers in progress at once.")
    token_budget: int = Field(
        default=4096, ge=1, description="Most tokens in one pass. The cache holds 8 times as many."
    )

    @classmethod
    def rules_replaced_by(cls, options: Mapping[str, Any]) -> set[str]:
        """The rules that would defeat those among these options. An order and a number of steps work together."""
        if not options.keys().isdisjoint(rules := {"steps", *cls.thresholds}):
            return rules
        return set(cls.thresholds) if options.get("order", "confidence") != "confidence" else set()

    def accepts(self, answer: str) -> bool | None:
        """Whether what an answer says after its reasoning has the form that a constraint asks for. None without one."""
        return None


class GenerationSettings(DecodeSettings):
    """Decoding options beside training's, which keep the names `steps`, `batch_size`, `seed` and `token_budget`."""

    steps: int | None = Field(
        default=None, ge=1, alias="generation_steps", description="Diffusion: denoising passes per answer."
    )
    batch_size: int = Field(default=16, ge=1, alias="generation_batch_size", description="Most answers at once.")
    token_budget: int = Field(
        default=4096, ge=1, alias="generation_token_budget", description="Most tokens in one pass while generating."
    )
    seed: int | None = Field(  # type: ignore[assignment]
        default=None, ge=0, lt=2**63, alias="generation_seed", description="Seed of the sampling. Default: --seed."
    )

    def for_decoding(self) -> dict[str, Any]:
        """The options that were set, under the names that `generate` takes."""
        names = {field.alias: name for name, field in GenerationSettings.model_fields.items()}
        return {names.get(option, option): value for option, value in self.given().items()}


class EvalSettings(SplitSettings):
    """What an evaluation measures."""

    model_config = ConfigDict(title="Measures")

    extract: str | None = Field(
        default=None,
        description="Compare only the last non-empty match of this regular expression; 'number' for the final number.",
    )
    reward_weights: Numbers | None = Field(
        default=None, description="A weight for each --reward, such as 1,0.2. Default: 1 each."
    )
    system: str | None = Field(default=None, description="System prompt, for conversations that have none.")
    compare_base: bool = Field(default=False, description="Also measure the model as it was before tuning.")
    plot: Location | None = Field(default=None, description="PNG file for --sweep. The command's default: sweep.png.")
    draws: int = Field(default=4, ge=1, le=2**16, description="Diffusion: noise draws per example for the loss bound.")
    token_budget: int = Field(
        default=2048, ge=1, description="Most tokens in one pass. Default: 2048 for the loss, 4096 to generate."
    )
    loss_only: bool = Field(default=False, description="Skip generation and exact match.")
    limit: int | None = Field(default=None, ge=1, description="Use only the first N examples.")
    predictions: Location | None = Field(default=None, description="Write each prediction to this JSON Lines file.")
