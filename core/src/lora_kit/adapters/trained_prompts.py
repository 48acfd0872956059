"""Which prompts were in the training data of an adapter and of those that it came from."""

import base64
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray

from lora_kit.adapters.record import Record

_BYTES = 6  # of a key


@dataclass(frozen=True, eq=False)
class TrainedPrompts:
    keys: NDArray[np.uint64] = field(default_factory=lambda: np.empty(0, dtype=np.uint64))  # sorted, each once
    is_complete: bool = True  # False after a run whose rows are unknown

    @classmethod
    def of(cls, record: Record | None) -> Self:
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
