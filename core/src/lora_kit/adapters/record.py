"""`lora_kit.json`: what an adapter is and what it was trained on, or how a merged model is to be used."""

import base64
import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import pydantic
from numpy.typing import NDArray

from lora_kit.adapters.layout import AdapterLayout, Frozen
from lora_kit.common import LoraKitError, read_json, write_json

_BYTES = 6  # of a key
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


class Beneath(Frozen):
    """What a stacked adapter was trained on top of, besides the base."""

    source: str | None = None  # the adapter's folder, if it had one
    digest: str | None = None  # of its values, or None for the bare base

    def __str__(self) -> str:
        return "no adapter" if self.digest is None else self.source or "an unsaved adapter"


class AdapterRecord(Frozen):
    """A merged model's record has no base, adapter or checksum."""

    version: Literal[1] = 1
    backbone: str
    usage: dict[str, Any]  # the model options that it was trained with, such as the mask token
    decoding: dict[str, Any]
    training: dict[str, Any]
    base: BaseRecord | None = None
    checksum: str | None = None
    adapter: AdapterLayout | None = None
    vocabulary_size: int | None = pydantic.Field(default=None, gt=0)  # if the adapter's is not its base's
    eos_token: str | None = None  # the end of a text, if a merged model's tokenizer names the end of a turn instead
    # In base64, a hash of 6 bytes for each prompt in the training data, earlier runs' too.
    trained_prompts: str | None = pydantic.Field(default=None, pattern=r"^(?:[A-Za-z0-9+/]{8})+$")
    has_unlisted_prompts: bool = False
    stacked_on: Beneath | None = None
    _later_fields = ("vocabulary_size", "eos_token", "trained_prompts", "has_unlisted_prompts", "stacked_on")

    @pydantic.model_validator(mode="after")
    def _is_whole(self) -> "AdapterRecord":
        if len({self.base is None, self.checksum is None, self.adapter is None}) > 1:
            raise ValueError("base, checksum and adapter must come together")
        return self

    def write(self, folder: Path) -> None:
        write_json(folder / RECORD, self.model_dump(mode="json"))


def read_record(folder: Path) -> AdapterRecord | None:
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
        return AdapterRecord.model_validate(stored)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        field = ".".join(map(str, problem["loc"]))
        raise LoraKitError(f"{path} is damaged ({field}: {problem['msg']}). Restore it from a copy.") from None


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"


@dataclass(frozen=True, eq=False)
class TrainedPrompts:
    keys: NDArray[np.uint64] = field(default_factory=lambda: np.empty(0, dtype=np.uint64))  # sorted, each once
    is_complete: bool = True  # False after a run whose rows are unknown

    @classmethod
    def of(cls, record: AdapterRecord | None) -> Self:
        """None is an adapter without a record."""
        if record is None or record.trained_prompts is None:
            return cls(is_complete=record is not None and not record.training)
        stored = np.frombuffer(base64.b64decode(record.trained_prompts), np.uint8).reshape(-1, _BYTES)
        return cls(np.pad(stored, ((0, 0), (0, 8 - _BYTES))).view("<u8").ravel(), not record.has_unlisted_prompts)

    def fields(self) -> dict[str, object]:
        """For a record."""
        stored = self.keys.astype("<u8").view(np.uint8).reshape(-1, 8)[:, :_BYTES]
        text = base64.b64encode(stored.tobytes()).decode()
        return {"trained_prompts": text or None, "has_unlisted_prompts": bool(text) and not self.is_complete}

    def __or__(self, other: Self) -> Self:
        return type(self)(np.union1d(self.keys, other.keys), self.is_complete and other.is_complete)
