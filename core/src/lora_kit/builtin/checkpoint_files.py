"""Writes a checkpoint one tensor at a time. safetensors' own writer needs a whole shard in memory."""

import json
import struct
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from lora_kit.commands import progress, write_json

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
_CODES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
_HEADER_BYTES_PER_TENSOR = 160  # besides its name


def write_checkpoint(
    folder: Path, shards: Mapping[str, Sequence[str]], tensor: Callable[[str], Tensor], title: str
) -> None:
    """`shards` lists each file's tensors. `tensor` is asked for each once."""
    with progress(title, sum(map(len, shards.values()))) as advance:
        size = sum(_write_shard(folder / file, names, tensor, advance) for file, names in shards.items())
    if list(shards) != [WEIGHTS]:
        weight_map = {name: file for file, names in shards.items() for name in names}
        write_json(folder / INDEX, {"metadata": {"total_size": size}, "weight_map": weight_map})


def _write_shard(path: Path, names: Sequence[str], tensor: Callable[[str], Tensor], advance: Callable[[], None]) -> int:
    # The header comes first but is known last. The format lets it end in spaces.
    room = sum(len(json.dumps(name)) + _HEADER_BYTES_PER_TENSOR for name in names) // 64 * 64 + 120
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    size = 0
    with path.open("wb") as file:
        file.seek(8 + room)
        for name in names:
            value = tensor(name).contiguous()
            header[name] = {
                "dtype": _CODES[value.dtype],
                "shape": list(value.shape),
                "data_offsets": [size, size + value.nbytes],
            }
            size += file.write(value.flatten().view(torch.uint8).numpy().data)
            del value
            advance()
        text = json.dumps(header, separators=(",", ":")).encode()
        assert len(text) <= room
        file.seek(0)
        file.write(struct.pack("<Q", room) + text.ljust(room))
    return size
