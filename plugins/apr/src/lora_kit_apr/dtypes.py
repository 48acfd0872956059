"""Decodes a tensor's bytes. A few codes have had two meanings, which the length tells apart."""

import functools
import math
from collections.abc import Callable

import gguf
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lora_kit_apr.container import Entry

Decode = Callable[[NDArray[np.uint8]], Tensor]
"""A tensor's bytes -> its values, flat. They share no memory with the file."""

_PLAIN = {0: torch.float32, 1: torch.float16, 2: torch.bfloat16, 30: torch.bfloat16}
_GGML = {2: "Q4_0", 8: "Q8_0", 12: "Q4_K", 14: "Q6_K"}
_OWN_4_BIT, _OWN_8_BIT = (8, 128), (9, 129)
KNOWN_CODES = {*_PLAIN, *_GGML, *_OWN_4_BIT, *_OWN_8_BIT}


def decoder(entry: Entry) -> Decode | None:
    """None if no meaning of the entry's code fits its length."""
    count, code = entry.values, entry.code
    if not count:
        return None
    if code in _PLAIN and entry.length == count * _PLAIN[code].itemsize:
        return lambda data: torch.from_numpy(data.copy()).view(_PLAIN[code])
    if code in _OWN_4_BIT and entry.length == -(-count // 32) * 18:
        return lambda data: _own_4_bit(data)[:count]
    if code in _OWN_8_BIT and entry.length == 4 + count:
        return lambda data: torch.from_numpy(data[4:].view(np.int8) * data[:4].view("<f4"))
    if code in _GGML:
        kind = gguf.GGMLQuantizationType[_GGML[code]]
        block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        # aprender pads each row to whole blocks, where GGML runs them over the flattened tensor.
        for rows in (math.prod(entry.shape[:-1]), 1):
            if entry.length == rows * -(-count // rows // block) * block_bytes:
                return functools.partial(_ggml, kind=kind, rows=rows, columns=count // rows)
    return None


def _ggml(data: NDArray[np.uint8], kind: gguf.GGMLQuantizationType, rows: int, columns: int) -> Tensor:
    return torch.from_numpy(gguf.dequantize(data.reshape(rows, -1), kind))[:, :columns].flatten()


def _own_4_bit(data: NDArray[np.uint8]) -> Tensor:
    blocks = data.reshape(-1, 18)
    scales = blocks[:, :2].copy().view("<f2").astype(np.float32)  # [blocks, 1]
    scales[~np.isfinite(scales) | (np.abs(scales) < np.finfo(np.float16).smallest_normal)] = 0  # as aprender does
    nibbles = np.stack([blocks[:, 2:] & 15, blocks[:, 2:] >> 4], axis=-1).reshape(-1, 32)
    return torch.from_numpy((nibbles.view(np.int8) - 8) * scales).flatten()
