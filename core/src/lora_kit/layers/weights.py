"""Fills a model from a checkpoint, one tensor at a time, after checking every name and shape."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn

from lora_kit.backbone import Loaded, LoadRequest
from lora_kit.errors import LoraKitError, name_some
from lora_kit.layers.attention import PackedAttention
from lora_kit.layers.attention_kernels import choose_kernel
from lora_kit.layers.experts import GroupedLinear, expert_name
from lora_kit.layers.linear import Linear, NF4Linear
from lora_kit.layers.nf4 import NF4Weight
from lora_kit.layers.packed_model import PackedModel
from lora_kit.sources import Source, load_tokenizer


def load_packed(
    build: Callable[[], PackedModel],
    request: LoadRequest,
    *,
    max_length: int | None = None,
    tokenizer_stand_ins: dict[str, str] | None = None,
) -> Loaded:
    """Answer the `load` hook with the model that `build` makes.

    Parameters take the requested dtype and buffers keep their own. Quantising covers the blocks' `Linear` layers
    and experts.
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
    expected = model.state_dict(keep_vars=True)
    if request.quantize:
        _quantize(blocks)
    kernel = "sdpa"
    if request.device.type != "meta":
        kernel = choose_kernel(request.attention, request.device, request.dtype, model.shape.head_size)
        _check_tensors(expected, request.source)
        _fill(model, request.source, _placement(model, request))
    for module in model.modules():
        if isinstance(module, PackedAttention):
            module.kernel = kernel
    values = dataclasses.asdict(model.shape)
    return Loaded(module=model, tokenizer=tokenizer, attention=kernel, config_values=values, max_length=max_length)


def _check_tensors(expected: Mapping[str, Tensor], source: Source) -> None:
    stored = source.tensors()
    present = {id(tensor) for name, tensor in expected.items() if name in stored}  # a tied weight needs one name only
    check_tensor_problems(
        source,
        missing=[name for name, tensor in expected.items() if id(tensor) not in present],
        surplus=[name for name in stored if name not in expected and not name.endswith("rotary_emb.inv_freq")],
        misshapen=[
            (n, info.shape, expected[n].shape)
            for n, info in stored.items()
            if n in expected and info.shape != expected[n].shape
        ],
    )


def check_tensor_problems(
    source: Source,
    missing: Sequence[str],
    surplus: Sequence[str],
    misshapen: Sequence[tuple[str, Sequence[int], Sequence[int]]],
) -> None:
    """Raise if there are any. A misshapen tensor comes with its stored and its expected shape."""
    shapes = [f"{name} is {list(stored)}, not {list(expected)}" for name, stored, expected in misshapen]
    problems = {"missing": missing, "surplus": surplus, "misshapen": shapes}
    if found := [f"{kind} tensors: {name_some(names)}" for kind, names in problems.items() if names]:
        raise LoraKitError(
            f"The weights of {source.name} do not fit its config. It has {'; '.join(found)}. "
            "Download the model again, or check --backbone."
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


def _placement(model: PackedModel, request: LoadRequest) -> Callable[[str], torch.device]:
    """Each module's device, by its name. The embedding, each block, the final norm and the head stay in one piece."""
    embedding, blocks, norm, head = model.parts()
    names = {module: name for name, module in model.named_modules()}
    pieces = [embedding, *blocks.children(), norm, head]
    wanted = request.device_map or (request.device,)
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
        for index, piece in enumerate(pieces):
            middle = (sum(sizes[:index]) + sizes[index] / 2) / sum(sizes)
            devices[names[piece]] = wanted[int(middle * len(wanted))]
    if model.shape.tied_head:
        devices[names[head]] = devices[names[embedding]]
    return lambda name: next((d for piece, d in devices.items() if f"{name}.".startswith(f"{piece}.")), request.device)


def _fill(model: PackedModel, source: Source, device_of: Callable[[str], torch.device]) -> None:
    aliases: dict[int, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        aliases.setdefault(id(parameter), []).append(name)
    originals = list(model.parameters())  # keeps their ids from being reused
    filled: dict[int, Tensor] = {}
    for prefix, module in model.named_modules():
        device = device_of(prefix)
        if isinstance(module, GroupedLinear):
            _fill_experts(module, prefix, source, device)
        elif not isinstance(module, NF4Weight):
            if isinstance(module, NF4Linear):
                module.quantized.to_empty(device=device).store(source.read(f"{prefix}.weight"))
            for leaf, empty in list(module.named_parameters(recurse=False)):
                if id(empty) not in filled:
                    value = _read_once(source, aliases[id(empty)]).to(device, empty.dtype)
                    filled[id(empty)] = nn.Parameter(value, requires_grad=False)
                setattr(module, leaf, filled[id(empty)])
            for leaf, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, leaf, source.read(f"{prefix}.{leaf}").to(device, buffer.dtype))
    del originals


def _read_once(source: Source, names: list[str]) -> Tensor:
    first, *others = (name for name in names if name in source.tensors())
    value = source.read(first)
    for other in others:
        if not torch.equal(value, source.read(other)):
            raise LoraKitError(
                f"The config of {source.name} ties {other} to {first}, but their values differ. "
                "Untie them in config.json."
            )
    return value


def _fill_experts(module: GroupedLinear, name: str, source: Source, device: torch.device) -> None:
    weight = module.to_empty(device=device).weight
    for expert in range(weight.shape[0]):
        matrix = source.read(f"{expert_name(name, expert)}.weight")
        if isinstance(weight, NF4Weight):
            weight.store(matrix, expert)
        else:
            weight[expert] = matrix
