"""Options for reading data."""

from typing import Literal

from pydantic import Field

from lora_kit.settings.base import Settings
from lora_kit.settings.values import Words


class ReadSettings(Settings):
    """How to read data files."""

    columns: Words = Field(
        default=(), description="Your column names, such as prompt=title,completion=answers.text[0]."
    )
    ignore_columns: Words = Field(default=(), description="Columns, and keys of messages, to read as if absent.")
    encoding: str | None = Field(default=None, description="Text encoding of the files. Default: detected.")
    delimiter: str | None = Field(default=None, description="Delimiter of CSV files. Default: detected.")
    skip_bad_rows: bool = Field(default=False, description="Count and skip rows that are wrong, in place of stopping.")


class DataSettings(ReadSettings):
    """How data files become examples."""

    max_length: int = Field(
        default=2048, ge=2, description="Most tokens in an example; never above the model's own limit."
    )
    overlong: Literal["drop", "truncate", "error"] = Field(
        default="drop", description="What to do with longer examples."
    )
    end_tail: int = Field(
        default=8, ge=0, description="Diffusion: most end tokens that are supervised after an answer."
    )
