"""`init`: writes a seeded random model, one tensor at a time."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Unpack

import psutil
import torch
import xxhash
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor

from lora_kit.builtin.checkpoint_files import CONFIG, WEIGHTS, write_checkpoint
from lora_kit.builtin.plugin_kit.settings import InitSettings
from lora_kit.commands import (
    LoraKitError,
    SourceSettings,
    new_folder,
    read_json,
    size_text,
    split_options,
    takes,
    write_json,
)
from lora_kit.keywords import InitOptions
from lora_kit.model import LazyModel
from lora_kit.plugin import Backbone, find_backbone
from lora_kit.sources import find_tokenizer, is_tokenizer_file

_PAD, _END, _MASK = "<|pad|>", "<|endoftext|>", "<|mask|>"
_CHUNK = 1 << 22  # values drawn in float32 at a time


@takes(InitSettings)
def init(backbone: str, output: str | os.PathLike[str], **options: Unpack[InitOptions]) -> Path:
    """Write a random model with a working tokenizer into a new folder. `options` are those of `lora-kit init`."""
    (settings,) = split_options(options, InitSettings)
    declared = find_backbone(backbone).backbone
    path = Path(settings.config_file).expanduser() if settings.config_file else None
    given = read_json(path / CONFIG if path.is_dir() else path) if path else {}
    config = given if "model_type" in given else {**(declared.toy_config or {}), **given}
    if not config:
        raise LoraKitError(f"The {backbone} backbone declares no toy_config. Give one, or use --model-config.")
    with new_folder(output, "random model") as folder:
        if settings.tokenizer is None:
            config |= _write_byte_tokenizer(folder, declared, settings.mask_token)
        write_json(folder / CONFIG, config)
        try:
            chosen = SourceSettings(backbone=backbone, tokenizer=settings.tokenizer, mask_token=settings.mask_token)
            model = LazyModel(folder, chosen).meta
        except LoraKitError as error:
            raise LoraKitError(str(error).replace(str(folder.resolve()), settings.config_file or "the toy")) from error
        if (tokens := len(model.tokenizer)) > min(model.vocabulary_size, config.get("vocab_size") or tokens):
            raise LoraKitError(f"The config's vocabulary is smaller than the tokenizer's {tokens:,}. Enlarge it.")
        for file in filter(is_tokenizer_file, find_tokenizer(model.source).iterdir()) if settings.tokenizer else ():
            shutil.copyfile(file, folder / file.name)
        write_json(folder / "lora_kit.json", model.record())
        every = model.module.state_dict(keep_vars=True)
        firsts = {id(tensor): name for name, tensor in reversed(every.items())}  # a tied weight is stored once
        empty = {name: tensor for name, tensor in every.items() if firsts[id(tensor)] == name}
        dtype = getattr(torch, settings.dtype)
        sizes = [tensor.numel() * dtype.itemsize for tensor in empty.values()]
        if sum(sizes) > shutil.disk_usage(folder).free or max(sizes) > psutil.virtual_memory().available:
            raise LoraKitError(
                f"This model takes {size_text(sum(sizes))}, its largest tensor {size_text(max(sizes))}, which is "
                "more than the free disk or memory. Choose smaller sizes, or another --output."
            )
        shards = _shards(empty, settings.shard_megabytes * 1e6 / dtype.itemsize)
        write_checkpoint(
            folder, shards, lambda name: _random(name, empty[name], dtype, settings.seed), "Writing tensor"
        )
    return Path(output).expanduser().resolve()


def _write_byte_tokenizer(folder: Path, backbone: Backbone, mask_token: str | None) -> dict[str, Any]:
    """Returns the config's token ids."""
    mask = mask_token or backbone.mask_token or _MASK
    special = list(dict.fromkeys([_PAD, _END, mask, *backbone.end_tokens]))
    vocabulary = {token: id for id, token in enumerate([*special, *sorted(pre_tokenizers.ByteLevel.alphabet())])}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    (folder / "tokenizer.json").write_text(tokenizer.to_str(pretty=True), encoding="utf-8")
    roles = {"pad_token": _PAD, "eos_token": _END, "bos_token": _END, "mask_token": mask}
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast", **roles})
    return {f"{role}_id": vocabulary[token] for role, token in roles.items()}


def _shards(tensors: Mapping[str, Tensor], values_in_each: float) -> dict[str, list[str]]:
    shards: list[list[str]] = []
    room = 0.0
    for name, tensor in tensors.items():
        if tensor.numel() > room:
            shards.append([])
            room = values_in_each
        shards[-1].append(name)
        room -= tensor.numel()
    if len(shards) == 1:
        return {WEIGHTS: shards[0]}
    return {f"model-{n:05d}-of-{len(shards):05d}.safetensors": names for n, names in enumerate(shards, 1)}


def _random(name: str, like: Tensor, dtype: torch.dtype, seed: int) -> Tensor:
    """Matrices keep their input's scale, norms start at one and biases at zero. Each depends only on seed and name."""
    if not like.is_floating_point():
        return torch.zeros(like.shape, dtype=like.dtype)
    if like.dim() < 2 or name.endswith("bias"):
        return torch.full(like.shape, float(not name.endswith("bias")), dtype=dtype)
    generator = torch.Generator().manual_seed(xxhash.xxh3_64_intdigest(f"{seed} {name}".encode()))
    values = torch.empty(like.shape, dtype=dtype)
    for part in values.view(-1).split(_CHUNK):
        part.copy_(torch.empty(len(part)).normal_(std=like.shape[-1] ** -0.5, generator=generator))
    return values
