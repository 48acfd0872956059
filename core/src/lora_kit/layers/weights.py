"""Fills a module on the meta device from a checkpoint, one tensor at a time."""

import re
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn

from lora_kit.common import LoraKitError, name_some
from lora_kit.layers.experts import GroupedLinear, expert_name
from lora_kit.layers.linear import NF4Linear
from lora_kit.layers.nf4 import NF4Weight
from lora_kit.sources import Source


def stored_name(model: nn.Module, source: Source, name: str) -> str | None:
    """A tensor's name in the checkpoint, which may lack the model's prefix."""
    spellings = name, name.removeprefix(f"{getattr(model, 'base_model_prefix', '')}.")
    return next((spelt for spelt in spellings if spelt in source.tensors()), None)


def check_tensors(model: nn.Module, source: Source, unused: Sequence[str]) -> None:
    """Raise unless the checkpoint has what the model lacks, and nothing else but what the patterns `unused` find."""
    expected, stored = model.state_dict(keep_vars=True), source.tensors()
    found = {spelt: tensor for name, tensor in expected.items() if (spelt := stored_name(model, source, name))}
    present = {id(tensor) for tensor in found.values()}  # a tied weight needs one name only
    check_tensor_problems(
        source,
        missing=[name for name, tensor in expected.items() if tensor.is_meta and id(tensor) not in present],
        surplus=[name for name in stored if name not in found and not any(re.search(p, name) for p in unused)],
        misshapen=[(name, stored[name].shape, t.shape) for name, t in found.items() if stored[name].shape != t.shape],
        module=model,
    )


def check_tensor_problems(
    source: Source,
    missing: Sequence[str],
    surplus: Sequence[str],
    misshapen: Sequence[tuple[str, Sequence[int], Sequence[int]]],
    *,
    module: nn.Module | None = None,
) -> None:
    """Raise if there are any. A misshapen tensor comes with its stored and its expected shape.

    Given the `module`, which may be on the meta device, also raise if the checkpoint has integers for its floats.
    """
    if module is not None:
        expected = {stored_name(module, source, name): tensor for name, tensor in module.state_dict().items()}
        check_floats(source, {name: tensor.is_floating_point() for name, tensor in expected.items() if name})
    shapes = [f"{name} is {list(stored)}, not {list(expected)}" for name, stored, expected in misshapen]
    problems = {"missing": missing, "surplus": surplus, "misshapen": shapes}
    if found := [f"{kind} tensors: {name_some(names)}" for kind, names in problems.items() if names]:
        raise LoraKitError(
            f"The weights of {source.name} do not fit its config. It has {'; '.join(found)}. "
            "Download the model again, or check --backbone."
        )


def check_floats(source: Source, needs_floats: Mapping[str, bool]) -> None:
    """Of the tensors that are not listed, those called weight need floats too: a loader may rename or fuse them."""
    wanted = (name for name in source.tensors() if needs_floats.get(name, name.endswith(".weight")))
    if integers := [name for name in wanted if not source.is_floating_point(name)]:
        raise LoraKitError(
            f"{source.name} stores {name_some(integers)} as integers, where the model needs floats. It is quantised "
            "or damaged. Use the full-precision checkpoint, with --quantize nf4 to make it small."
        )


def fill(model: nn.Module, source: Source, device_of: Callable[[str], torch.device], within: str = "") -> None:
    """Read what is still empty in the module named `within`. Call `check_tensors` first."""
    aliases: dict[int, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        aliases.setdefault(id(parameter), []).append(name)
    for prefix, module in model.get_submodule(within).named_modules(prefix=within):
        device = device_of(prefix)
        if isinstance(module, GroupedLinear):
            _fill_experts(module, prefix, source, device)
        elif not isinstance(module, NF4Weight):
            if isinstance(module, NF4Linear):
                module.quantized.to_empty(device=device).store(source.read(f"{prefix}.weight"))
            for empty in [parameter for parameter in module.parameters(recurse=False) if parameter.is_meta]:
                names = aliases[id(empty)]
                value = nn.Parameter(read_tied(model, source, names).to(device, empty.dtype), requires_grad=False)
                for owner, _, leaf in (name.rpartition(".") for name in names):
                    setattr(model.get_submodule(owner), leaf, value)
            for leaf, buffer in list(module.named_buffers(recurse=False)):
                spelt = stored_name(model, source, f"{prefix}.{leaf}".lstrip("."))
                is_stored = spelt and leaf in module.state_dict()
                setattr(module, leaf, (source.read(str(spelt)) if is_stored else buffer).to(device, buffer.dtype))


def read_tied(model: nn.Module, source: Source, names: Sequence[str]) -> Tensor:
    """A tensor with these names, under any of which the checkpoint may hold it."""
    first, *others = filter(None, (stored_name(model, source, name) for name in names))
    value = source.read(first)
    for other in others:
        if not torch.equal(value, source.read(other)):
            raise LoraKitError(
                f"The config of {source.name} ties {other} to {first}, but their values differ. "
                "Untie them in config.json."
            )
    return value


def _fill_experts(module: GroupedLinear, name: str, source: Source, device: torch.device) -> None:
    if module.weight.device.type != "meta":
        return
    weight = module.to_empty(device=device).weight
    stack = source.read(name) if module.is_fused else None
    for expert in range(weight.shape[0]):
        matrix = source.read(f"{expert_name(name, expert)}.weight") if stack is None else stack[expert]
        if isinstance(weight, NF4Weight):
            weight.store(matrix, expert)
        else:
            weight[expert] = matrix
