"""Options for reading data."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from lora_kit.settings.base import Settings
from lora_kit.settings.values import Words


class ReadSettings(Settings):
    """How to read data files."""

    model_config = ConfigDict(title="Data")

    columns: Words = Field(
        default=(), description="Your column names, such as prompt=title,completion=answers.text[0]."
    )
    ignore_columns: Words = Field(default=(), description="Columns, and keys of messages, to read as if absent.")
    encoding: str | None = Field(default=None, description="Text encoding of the files. Default: detected.")
    delimiter: str | None = Field(default=None, description="Delimiter of CSV files. Default: detected.")
    skip_bad_rows: bool = Field(default=False, description="Count and skip rows that are wrong, in place of stopping.")


class SplitSettings(Settings):
    """Which rows of the data are held out."""

    model_config = ConfigDict(title="Held-out data and progress")

    eval_split: float | None = Field(
        default=None, gt=0, description="The held-out rows of each --data: a share if below 1, else a count."
    )
    split_seed: int = Field(default=0, ge=0, lt=2**63, description="Seed of --eval-split, apart from --seed.")
    split_by: Literal["prompt", "row"] = Field(
        default="prompt", description="prompt keeps rows that ask the same on one side of --eval-split."
    )

    def as_recorded(self, run: Mapping[str, Any]) -> Self:
        """With the kind of split that a run's settings had, unless one is set. Those that do not say were by row."""
        return self.with_defaults(
            {"split_by": run.get("split_by", "row")} if run.get("eval_split") and self.eval_split else {}
        )

    @field_validator("eval_split")
    @classmethod
    def _check_count(cls, size: float | None) -> float | None:
        if size and size > 1 and size % 1:
            raise ValueError("give a share below 1, or a whole number of rows")
        return size

    @model_validator(mode="after")
    def _check_seed(self) -> Self:
        if self.split_seed and not self.eval_split:
            raise ValueError("--split-seed holds out nothing by itself. Give --eval-split too, or leave it out")
        return self


class DataSettings(ReadSettings):
    """How data files become examples."""

    max_length: int = Field(
        default=2048, ge=2, description="Most tokens in an example; never above the model's own limit."
    )
    overlong: Literal["drop", "truncate", "split", "error"] = Field(
        default="drop", description="What to do with longer examples. split cuts plain text into pieces."
    )
    end_tail: int = Field(
        default=8, ge=0, description="Diffusion: most end tokens that are supervised after an answer."
    )
