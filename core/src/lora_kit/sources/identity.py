"""A fingerprint of a base model that does not depend on where it lies, how it is sharded or how it is loaded."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import xxhash

from lora_kit.common import cached_folder, digest, progress
from lora_kit.sources.source import Source

_BOOKKEEPING = {
    *("architectures", "auto_map", "dtype", "torch_dtype", "transformers_version", "transformers.js_config"),
    *("use_cache", "return_dict", "id2label", "label2id", "problem_type", "task_specific_params"),
    *("quantization_config", "gradient_checkpointing", "chunk_size_feed_forward", "name_or_path"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "mask_token_id"),
}


def config_values(config: Mapping[str, Any]) -> dict[str, Any]:
    """The values that change the maths, as JSON would hold them."""
    kept = {
        key: value
        for key, value in config.items()
        if key not in _BOOKKEEPING
        and not key.startswith(("_", "output_a", "output_h", "init"))
        and not key.endswith(("dropout", "pdrop", "layerdrop", "dropout_prob", "dropout_rate"))
    }
    return json.loads(json.dumps(kept, default=str))


def config_changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    # A key on one side only comes from another version of the code that reads configs, not from another model.
    return [f"{key} is {now[key]!r}, was {value!r}" for key, value in before.items() if now.get(key, value) != value]


def weights_digest(source: Source) -> str:
    """A hash of every tensor's name, shape and values. Cached until a weights file changes."""
    stats = [(path.resolve(), path.stat()) for path in sorted({info.file for info in source.tensors().values()})]
    files = [(path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino) for path, stat in stats]

    def hash_tensors(folder: Path) -> None:
        tensors = {}
        with progress("Hashing the weights, once", len(source.tensors())) as advance:
            for name, info in source.tensors().items():
                tensors[name] = info.shape, _tensor_digest(source, name)
                advance()
        (folder / "weights").write_text(f"xxh3-128:{digest(tensors)}")

    return (cached_folder("identities", [files, source.interpretation], hash_tensors) / "weights").read_text()


def earlier_reading(source: Source, weights: str) -> tuple[str, Source] | None:
    """The earlier reading of a source that has this `weights_digest`, and how it was wrong, unless today's has it."""
    readings = source.earlier_readings()
    if not readings or weights_digest(source) == weights:
        return None
    return next(((how, earlier) for how, earlier in readings.items() if weights_digest(earlier) == weights), None)


def _tensor_digest(source: Source, name: str) -> str:
    import torch

    values = source.read(name).flatten()
    # A copy saved in a wider dtype is the same model, so hash the narrowest dtype that loses nothing.
    parts = values.split(1 << 22)
    dtype = values.dtype
    for narrow in (torch.bfloat16, torch.float16) if values.is_floating_point() else ():
        if narrow == values.dtype or all(torch.equal(part.to(narrow).to(part.dtype), part) for part in parts):
            dtype = narrow
            break
    hasher = xxhash.xxh3_128(str(dtype).encode())
    for part in parts:
        hasher.update(part.to(dtype).view(torch.uint8).numpy().data)
    return hasher.hexdigest()
