"""Puts the tensors of an adapter's file under the model's own names, whichever program saved them."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from peft import LoraConfig
from torch import Tensor, nn

from lora_kit.adapters.layout import AdapterLayout
from lora_kit.adapters.overlays import by_expert
from lora_kit.adapters.peft_config import unknown_keys
from lora_kit.common import LoraKitError
from lora_kit.network.targets import TargetMap, renamed

PREFIX = "base_model.model."

_WRAPPERS = re.compile(r"^(?:(?:module|backbone)\.)*(?:base_model\.model\.)?(?:(?:module|backbone)\.)*")
_HOLDERS = r"lora_(?:A|B|embedding_A|embedding_B|magnitude_vector)|modules_to_save|trainable_tokens_delta"
_INFIXES = (
    (re.compile(r"(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\."), ""),
    (re.compile(rf"({_HOLDERS})\.default\b"), r"\1"),
    (re.compile(r"lora_magnitude_vector\.weight$"), "lora_magnitude_vector"),
    (re.compile(r"\.modules_to_save\."), "."),
)


class Naming(NamedTuple):
    """One way to take an adapter's names. `tensors` have the model's, and `config` leaves off their `prefix`."""

    config: Mapping[str, Any]
    tensors: dict[str, Tensor]
    prefix: str = ""


def without_wrappers(tensors: Mapping[str, Tensor], is_ours: bool, where: str) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    for stored_key, tensor in tensors.items():
        key = stored_key
        for pattern, replacement in _INFIXES:
            key = pattern.sub(replacement, key)
        key = key.removeprefix(PREFIX) if is_ours else _WRAPPERS.sub("", key)
        # With `save_embedding_layers`, PEFT writes a module of `modules_to_save` twice.
        if found.setdefault(key, tensor) is not tensor and not torch.equal(found[key], tensor):
            raise LoraKitError(f"{where} has two different tensors for {key}. Save the adapter again, alone.")
    return found


def base_name(key: str, targets: TargetMap) -> str | None:
    """The parameter of the base that a key names, from inside whatever PEFT wrapped it in."""
    name = re.sub(r"\.(base_layer|original_module|token_adapter)(?=\.)", "", key)
    return name if name in targets.parameter_shapes else None


def namings(config: Mapping[str, Any], tensors: dict[str, Tensor], module: nn.Module) -> Iterator[Naming]:
    """The names as they are; as those of `AutoModel`, which has no head; and as PEFT would update them."""
    yield Naming(config, tensors)
    for child, _ in module.named_children():
        yield Naming(config, {f"{child}.{key}": tensor for key, tensor in tensors.items()}, f"{child}.")
    if converted := _converted(config, tensors, module):
        yield converted


def _converted(config: Mapping[str, Any], tensors: dict[str, Tensor], module: nn.Module) -> Naming | None:
    """For an adapter trained before transformers 5 renamed the model's modules, or fused its experts."""
    from peft.utils import transformers_weight_conversion as conversion

    try:
        theirs = LoraConfig.from_peft_type(**{k: v for k, v in config.items() if v and k not in unknown_keys(config)})
        conversion.convert_peft_config_for_transformers(theirs, module, None)
        prefixed = {PREFIX + key: tensor for key, tensor in tensors.items()}
        converted = conversion.convert_peft_adapter_state_dict_for_transformers(module, theirs, prefixed)
    except Exception:  # of any kind, for an adapter that PEFT cannot load either. It is refused under its own names
        return None
    changed = ("target_modules", "target_parameters", "rank_pattern", "alpha_pattern")
    return Naming({**config, **{key: getattr(theirs, key) for key in changed}}, without_wrappers(converted, False, ""))


def with_todays_axes(
    config: Mapping[str, Any], tensors: dict[str, Tensor], layout: AdapterLayout, targets: TargetMap, where: str
) -> dict[str, Tensor]:
    """Before 0.19.1, PEFT took most fused experts' inputs for their outputs.

    Only shapes tell, since a later PEFT keeps the `peft_version` of a config that it has read.
    """
    stacks = {name: layout.keys_of(name, targets)[:2] for name in layout.modules if targets[name].count > 1}
    if not stacks or not config.get("target_parameters"):
        return tensors
    for name, keys in stacks.items():
        (outputs, inputs), ranks = targets[name].shape, layout.modules[name].rank * targets[name].count
        if [tensors[key].shape for key in keys if key in tensors] != [(ranks, outputs), (inputs, ranks)]:
            return tensors
    if all(len(set(targets[name].shape)) == 1 for name in stacks):
        if re.match(r"None|0\.18\.|0\.19\.(0|1\.dev)", str(config.get("peft_version"))):
            targets.warn_once(
                f"{where} may be from a PEFT before 0.19.1, which laid fused experts out the other way round. Its "
                "matrices are square, so it is read as today's are. If that PEFT trained it, merge it there."
            )
        return tensors
    for name, (first, second) in stacks.items():
        a, b = by_expert(tensors[first], tensors[second], targets[name].count)
        tensors = tensors | {first: b.mT.flatten(0, 1), second: a.permute(2, 1, 0).flatten(1)}
    return tensors


def without_twins(tensors: Mapping[str, Tensor], targets: TargetMap, where: str) -> dict[str, Tensor]:
    """An adapter's tensors under this model's names alone. Raises unless both roles have the same."""
    own_names = {twin: own for own, twin in targets.twins.items()}
    tables = tuple(name.removesuffix("weight") for name in targets.token_tables)
    found = {renamed(key, own_names): tensor for key, tensor in tensors.items()}
    for key in found:
        twin = renamed(key, targets.twins)
        given = [name for name in dict.fromkeys([key, twin]) if name in tensors]
        if len(given) == 2 and not torch.equal(tensors[key], tensors[twin]):
            problem = f"{key} differs from {twin}"
        elif len(given) == 1 and twin != key and (".lora_" in key or not key.startswith(tables)):
            problem = f"{given[0]} has no counterpart in the model's other role"  # of tied tables, PEFT saves one
        else:
            continue
        raise LoraKitError(
            f"In {where}, {problem}. Here one adapter serves both roles, as one set of weights does. "
            "Run this one in PEFT, or train a new one."
        )
    return found
