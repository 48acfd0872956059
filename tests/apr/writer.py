"""Writes .apr files from the format's description. It shares no code with the reader."""

import json
import struct
import zlib

import numpy as np
import torch
from safetensors.torch import load_file

GGUF = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.layers": "blk",
    "post_attention_layernorm": "ffn_norm",
    "input_layernorm": "attn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{x}_proj": f"attn_{x}" for x in "qkv"},
    **{f"mlp.{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")},
}


def plain(tensor):
    code = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 30}[tensor.dtype]
    return code, tuple(tensor.shape), tensor.contiguous().flatten().view(torch.uint8).numpy().tobytes()


def own_4_bit(tensor):
    values, data = tensor.flatten().tolist(), b""
    for start in range(0, len(values), 32):
        block = (values[start : start + 32] + [0.0] * 32)[:32]
        scale = float(np.float16(max(map(abs, block)) / 7))
        nibbles = [round(value / scale) + 8 for value in block]
        data += struct.pack("<e", scale) + bytes(nibbles[i] | nibbles[i + 1] << 4 for i in range(0, 32, 2))
    return 128, tuple(tensor.shape), data


def own_8_bit(tensor):
    scale = float(tensor.abs().max()) / 127
    return 129, tuple(tensor.shape), struct.pack("<f", scale) + (tensor / scale).round().char().numpy().tobytes()


def padded(data):
    return data + bytes(-len(data) % 64)


def file_bytes(metadata, tensors, flags=0x400, footer=True, magic=b"APR\0", checksum=True):
    """`tensors` maps names to (dtype code, shape, bytes)."""
    text, index, offset = json.dumps(metadata).encode(), b"", 0
    for name, (code, shape, raw) in sorted(tensors.items()):
        index += struct.pack("<H", len(name)) + name.encode() + bytes([code, len(shape)])
        index += struct.pack(f"<{len(shape) + 2}Q", *shape, offset, len(raw))
        offset += len(raw) + -len(raw) % 64
    index_at = 64 + len(padded(text))
    start = struct.pack(
        "<4sBBHIQIQQ", magic, 2, 0, flags, len(tensors), 64, len(text), index_at, index_at + len(padded(index))
    )
    header = start + struct.pack("<I20x", zlib.crc32(start + bytes(20)) * checksum)
    whole = b"".join([header, padded(text), padded(index), *(padded(tensors[name][2]) for name in sorted(tensors))])
    return whole + struct.pack("<I", zlib.crc32(whole)) * footer


def imported(folder, tokenizer):
    """A checkpoint's metadata and tensors, as aprender's safetensors importer gives them."""
    config, tensors = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    model = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    metadata = {
        "architecture": config["model_type"],
        "name": None,
        "num_layers": config["num_hidden_layers"],
        "num_heads": config["num_attention_heads"],
        "num_kv_heads": config["num_key_value_heads"],
        "rope_theta": config.get("rope_parameters", config)["rope_theta"],
        **{key: config[key] for key in ("hidden_size", "vocab_size", "rms_norm_eps", "max_position_embeddings")},
        "tied_embeddings": "lm_head.weight" not in tensors,
        "rope_type": 2 if config["model_type"].startswith("qwen") else 0,  # whatever the order of the rows
        "tokenizer.model_type": "BPE",
        "tokenizer.vocabulary": tokenizer.convert_ids_to_tokens(list(range(len(tokenizer)))),
        "tokenizer.merges": [" ".join(pair) for pair in model["merges"]],
        "tokenizer.eos_token_id": tokenizer.eos_token_id,
    }
    entries = {name: plain(tensor) for name, tensor in tensors.items()}
    code, shape, raw = entries["model.embed_tokens.weight"]
    entries.setdefault("lm_head.weight", (code, shape, b"" if code == 30 else raw))
    return metadata, entries


def adjacent_pairs(tensors, head_size):
    """With the query and key rows in GGUF's order for Llama, where each rotary pair lies side by side."""
    reordered = dict(tensors)
    for name, (code, shape, raw) in tensors.items():
        if "q_proj" in name or "k_proj" in name:
            half, heads = head_size // 2, range(0, shape[0], head_size)
            order = [head + i + second for head in heads for i in range(half) for second in (0, half)]
            reordered[name] = code, shape, np.frombuffer(raw, np.uint8).reshape(shape[0], -1)[order].tobytes()
    return reordered


def gguf_name(name):
    for hub, short in GGUF.items():
        name = name.replace(hub, short)
    return name
