"""Loads a `PackedModel`: its dtype, quantisation, attention kernel and devices."""

import bisect
import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import nn

from lora_kit.common import LoraKitError, name_some
from lora_kit.common.devices import free_memory, least_capable
from lora_kit.layers.attention import PackedAttention
from lora_kit.layers.experts import GroupedLinear
from lora_kit.layers.kernels import kernels_type
from lora_kit.layers.linear import Linear, NF4Linear
from lora_kit.layers.nf4 import NF4Weight
from lora_kit.layers.packed_model import PackedModel
from lora_kit.layers.weights import check_tensors, fill
from lora_kit.plugin import Fillable, Loaded, LoadRequest
from lora_kit.sources import load_tokenizer

_UNUSED = (r"rotary_emb\.inv_freq$",)  # old versions of transformers saved it


def load_packed(
    build: Callable[[], PackedModel],
    request: LoadRequest,
    *,
    max_length: int | None = None,
    tokenizer_stand_ins: dict[str, str] | None = None,
    unused: Sequence[str] = (),
) -> Loaded:
    """Answer the `load` hook with the model that `build` makes.

    Parameters take the requested dtype and buffers keep their own. Quantising covers the blocks' `Linear` layers
    and experts. `unused` is as in `Fillable`.
    """
    tokenizer = load_tokenizer(request.source, tokenizer_stand_ins)
    with torch.device("meta"):
        model = build()
    model.requires_grad_(False)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(request.dtype)
    embedding, blocks, _, head = model.parts()
    if model.shape.tied_head:
        head.weight = embedding.weight
    model.config.name_or_path = model.name_or_path = request.source.name
    model.config.checkpoint_config = request.source.config
    device, reads_weights = request.runs_on or request.device, request.device.type != "meta"
    attention = [module for module in model.modules() if isinstance(module, PackedAttention)]
    kernel, has_window, unused = "sdpa", any(module.window for module in attention), (*_UNUSED, *unused)
    if has_window and request.attention not in ("auto", "sdpa"):
        raise LoraKitError(f"{request.source.name} has a window, which only sdpa takes. Leave out --attention.")
    if device.type != "meta" and not has_window:
        spread = request.device_map.values() if isinstance(request.device_map, Mapping) else request.device_map
        kernel = kernels_type().choose_attention(
            request.attention, least_capable(spread or [device]), request.dtype, model.shape.head_size
        )
    if reads_weights:
        check_tensors(model, request.source, unused)
    if request.quantize:
        _quantize(blocks)
    if reads_weights:
        fill(model, request.source, placement(model, request.device_map or (request.device,), request.device))
    for module in attention:
        module.kernel = kernel
    return Loaded(
        module=model,
        tokenizer=tokenizer,
        attention=kernel,
        config_values=dataclasses.asdict(model.shape),
        max_length=max_length,
        fillable=Fillable(unused=unused),
    )


def _quantize(blocks: nn.Module) -> None:
    for name, module in list(blocks.named_modules()):
        if isinstance(module, Linear | GroupedLinear):
            quantized = NF4Weight(tuple(module.weight.shape), module.weight.dtype, torch.device("meta"))
            if isinstance(module, Linear):
                blocks.set_submodule(name, NF4Linear(quantized, module.bias))
            else:
                del module.weight
                module.weight = quantized


def placement(
    model: PackedModel, wanted: Sequence[torch.device] | Mapping[str, torch.device], default: torch.device
) -> Callable[[str], torch.device]:
    """Each module's device, by its name. The embedding, each block, the final norm and the head stay in one piece.

    Devices in a list take the pieces in order, each in proportion to its free memory.
    """
    embedding, blocks, norm, head = model.parts()
    names = {module: name for name, module in model.named_modules()}
    pieces = [embedding, *blocks.children(), norm, head]
    devices: dict[str, torch.device] = {}
    if isinstance(wanted, Mapping):
        for name in (names[piece] for piece in pieces):
            prefixes = [prefix for prefix in wanted if not prefix or f"{name}.".startswith(f"{prefix}.")]
            if not prefixes:
                raise LoraKitError(f"The device map has no place for {name}. Add it, or a default under the key ''.")
            devices[name] = wanted[max(prefixes, key=len)]
        if unused := [key for key in wanted if key and not any(f"{name}.".startswith(f"{key}.") for name in devices)]:
            raise LoraKitError(
                f"The device map names {name_some(unused)}. Name whole blocks, such as {names[pieces[1]]}."
            )
    else:
        sizes = [sum(tensor.nbytes for tensor in (*piece.parameters(), *piece.buffers())) for piece in pieces]
        free = {device: free_memory(device) if len(set(wanted)) > 1 else 1 for device in wanted}
        limits = list(itertools.accumulate(free[device] / wanted.count(device) for device in wanted))
        for index, piece in enumerate(pieces):
            middle = (sum(sizes[:index]) + sizes[index] / 2) / sum(sizes)
            devices[names[piece]] = wanted[bisect.bisect_left(limits, middle * limits[-1])]
    if model.shape.tied_head:
        devices[names[head]] = devices[names[embedding]]
    return lambda name: next((d for piece, d in devices.items() if f"{name}.".startswith(f"{piece}.")), default)
