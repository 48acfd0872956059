"""`lora_kit.json`: what an adapter is and what it was trained on, or how a merged model is to be used."""

import hashlib
from pathlib import Path
from typing import Any, Literal

import pydantic

from lora_kit.adapters.layout import Frozen, Layout
from lora_kit.common import LoraKitError, read_json, write_json

RECORD = "lora_kit.json"
VERSION = 1


class BaseRecord(Frozen):
    source: str
    revision: str | None
    layers: int
    weights: str
    config: dict[str, Any]
    vocabulary: str | None = None
    supplied: dict[str, str] = pydantic.Field(default={})  # where any --model-config and --tokenizer were


class Record(Frozen):
    """A merged model's record has no base, adapter or checksum."""

    version: Literal[1] = 1
    backbone: str
    usage: dict[str, Any]  # the model options that it was trained with, such as the mask token
    decoding: dict[str, Any]
    training: dict[str, Any]
    base: BaseRecord | None = None
    checksum: str | None = None
    adapter: Layout | None = None
    vocabulary_size: int | None = pydantic.Field(default=None, gt=0)  # if the adapter's is not its base's
    eos_token: str | None = None  # the end of a text, if a merged model's tokenizer names the end of a turn instead
    # In base64, a hash of 6 bytes for each prompt in the training data, earlier runs' too.
    trained_prompts: str | None = pydantic.Field(default=None, pattern=r"^(?:[A-Za-z0-9+/]{8})+$")
    has_unlisted_prompts: bool = False
    _later_fields = ("vocabulary_size", "eos_token", "trained_prompts", "has_unlisted_prompts")

    @pydantic.model_validator(mode="after")
    def _is_whole(self) -> "Record":
        if len({self.base is None, self.checksum is None, self.adapter is None}) > 1:
            raise ValueError("base, checksum and adapter must come together")
        return self

    def write(self, folder: Path) -> None:
        write_json(folder / RECORD, self.model_dump(mode="json"))


def read_record(folder: Path) -> Record | None:
    path = folder / RECORD
    if not path.exists():
        return None
    stored = read_json(path)
    if stored.get("version") != VERSION:
        raise LoraKitError(
            f"{path} has format version {stored.get('version')!r}, and this lora-kit reads version {VERSION}. "
            "Upgrade lora-kit."
        )
    try:
        return Record.model_validate(stored)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        field = ".".join(map(str, problem["loc"]))
        raise LoraKitError(f"{path} is damaged ({field}: {problem['msg']}). Restore it from a copy.") from None


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"
