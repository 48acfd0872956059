"""Quick hashes. They guard against mistakes, not forgery."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import xxhash


def digest(value: object) -> str:
    """A short hash of anything that JSON can hold."""
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True, default=str).encode())


def content_digest(value: Any) -> str:
    """A hash of arrays, tensors, dataclasses and plain values, nested in any way."""
    if hasattr(value, "detach"):
        value = value.detach().cpu().double().numpy()
    if hasattr(value, "tobytes"):
        return xxhash.xxh3_128_hexdigest(value.tobytes())
    if isinstance(value, Mapping) or (hasattr(value, "__dict__") and not isinstance(value, Sequence)):
        fields = value if isinstance(value, Mapping) else vars(value)
        return digest({str(key): content_digest(item) for key, item in fields.items()})
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return digest([content_digest(item) for item in value])
    return digest(value)


def file_digest(path: Path) -> str:
    hasher = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            hasher.update(block)
    return hasher.hexdigest()


def named_seed(seed: int, name: str) -> int:
    """A seed for one tensor, so that its values do not depend on the order in which tensors are made."""
    return xxhash.xxh3_64_intdigest(f"{seed} {name}".encode())
