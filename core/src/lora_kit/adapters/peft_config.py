"""Translates between a layout and PEFT's `adapter_config.json`."""

import collections
import dataclasses
import re
import types
from collections.abc import Container, Mapping
from typing import Any

import pydantic
from peft import LoraConfig
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.other import get_pattern_key

from lora_kit.adapters.layout import AdaptedModule, AdapterLayout, scaling
from lora_kit.common import LoraKitError
from lora_kit.common.errors import one_line
from lora_kit.network.targets import TargetMap

FULL = "ALL_WEIGHTS"
_MATCHING = (
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save"),
    "target_parameters",
)
_HONOURED = {
    *_MATCHING,
    *("peft_type", "r", "lora_alpha", "lora_dropout", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora"),
    *("init_lora_weights", "ensure_weight_tying", "trainable_token_indices", "bias"),
}
_WITHOUT_EFFECT = {
    *("task_type", "auto_mapping", "base_model_name_or_path", "revision", "inference_mode", "peft_version"),
    *("fan_in_fan_out", "megatron_core", "megatron_config", "qalora_group_size", "runtime_config", "merge_weights"),
    *("eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config"),  # `init_lora_weights` decides
}
_PEFT_OPTIONS = {field.name for field in dataclasses.fields(LoraConfig)}
_INITS_THAT_KEEP_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal", "nora", "mica")


def to_peft_config(layout: AdapterLayout, targets: TargetMap, base: str, revision: str | None) -> dict[str, Any]:
    """Where it can, only keys that every recent PEFT knows, so that servers pinned to an older one can load it."""
    if layout.full:  # a type that PEFT refuses
        return {"peft_type": FULL, "base_model_name_or_path": base, "revision": revision}
    named = targets.with_twins(layout.modules)
    modules = layout.modules.values()
    rank, alpha, dropout = collections.Counter((m.rank, m.alpha, m.dropout) for m in modules).most_common(1)[0][0]
    task = targets.config.task_type
    parameters = list(targets.with_twins({name: None for name in layout.modules if targets[name].is_parameter}))
    newer = {"target_parameters": parameters, "trainable_token_indices": _token_indices(layout, targets)}
    return {key: value for key, value in newer.items() if value} | {
        "peft_type": "LORA",
        "task_type": getattr(task, "value", task),
        "base_model_name_or_path": base,
        "revision": revision,
        "inference_mode": True,
        "r": rank,
        "lora_alpha": _tidy(alpha),
        "lora_dropout": 0.0 if parameters else dropout,  # which PEFT would refuse
        "bias": "none",
        "fan_in_fan_out": any(targets[n].transposed and targets[n].kind == "linear" for n in layout.modules),
        "target_modules": _targets(layout, targets),
        "rank_pattern": _patterns({name: m.rank for name, m in named.items()}, rank),
        "alpha_pattern": _patterns({name: _tidy(m.alpha) for name, m in named.items()}, alpha),
        "use_rslora": layout.rslora,
        "use_dora": layout.dora,
        "modules_to_save": list(targets.with_twins(layout.whole_modules)) or None,
    }


def _tidy(number: float) -> float:
    return int(number) if number == int(number) else number


def _token_indices(layout: AdapterLayout, targets: TargetMap) -> Any:
    """PEFT finds the modules that are tied to one by itself, but a twin only by an ending that both names have."""
    ties = {targets.tied_to(f"{name}.weight"): (name, list(ids)) for name, ids in reversed(layout.token_rows.items())}
    indices = dict(ties.values())
    if targets.twins:
        return {name.rpartition(".")[2]: ids for name, ids in indices.items()}
    return indices[targets.embedding] if list(indices) == [targets.embedding] else indices


def _targets(layout: AdapterLayout, targets: TargetMap) -> list[str] | str:
    """The shortest spelling that matches exactly the adapted modules."""
    names, modules = (
        {*targets.module_names, *targets.modules},
        [name for name in layout.modules if not targets[name].is_parameter],
    )
    if (
        targets.twins and modules
    ):  # then transformers' model has modules that this one lacks, which an ending could match
        return "|".join(map(re.escape, targets.with_twins(dict.fromkeys(modules))))
    for kept in (1, 2, 3, 99):
        endings = {".".join(name.split(".")[-kept:]) for name in modules}
        matched = {
            name
            for name in (*names, *targets.parameters)  # PEFT takes `down_proj` for fused experts too
            if any(name.split(".", n)[-1] in endings for n in range(name.count(".") + 1))
        }
        if matched == set(modules):
            return sorted(endings)
    return "|".join(map(re.escape, modules))


def _patterns(values: Mapping[str, float], usual: float) -> dict[str, float]:
    # PEFT tries every pattern on every module, so experts that agree share one.
    groups: dict[str, dict[str, float]] = {}
    for name, value in values.items():
        groups.setdefault(re.sub(r"(?<=\.)\d+(?=\.\w+$)", r"\\d+", name), {})[name] = value
    patterns: dict[str, float] = {}
    for pattern, members in groups.items():
        agreed = set(members.values())
        patterns |= {pattern: agreed.pop()} if len(agreed) == 1 and len(members) > 1 else members
    return {pattern: value for pattern, value in patterns.items() if value != usual}


def from_peft_config(
    config: Mapping[str, Any], targets: TargetMap, keys: Container[str], where: str, prefix: str = ""
) -> AdapterLayout:
    """The modules that PEFT would adapt, given this config and the part of this model whose names have the prefix."""
    if config.get("peft_type") == FULL:
        layout = AdapterLayout(modules={}, full="float32", shared=tuple(targets.ties))
        layout.check(targets)
        return layout
    _refuse_unknown_maths(config, where)
    try:
        layout = _layout(config, targets, keys, prefix)
    except (TypeError, KeyError, AttributeError, ZeroDivisionError, re.error, pydantic.ValidationError) as error:
        reason = one_line(error)[:200]
        raise LoraKitError(
            f"The adapter_config.json of {where} is damaged ({reason}). Restore it from a copy."
        ) from error
    return layout


def unknown_keys(config: Mapping[str, Any]) -> list[str]:
    """Other programs' notes, which PEFT ignores too."""
    return [key for key, value in config.items() if value and key not in _PEFT_OPTIONS | _HONOURED | _WITHOUT_EFFECT]


def _layout(config: Mapping[str, Any], targets: TargetMap, keys: Container[str], prefix: str) -> AdapterLayout:
    matching = types.SimpleNamespace(**{key: config.get(key) for key in _MATCHING})
    if matching.target_modules == "all-linear":
        linear = (
            name for name, target in targets.modules.items() if target.kind != "embedding" and name != targets.head
        )
        matching.target_modules = [name.removeprefix(prefix) for name in linear]
    parameters = tuple(f".{ending}" for ending in matching.target_parameters or ())
    ranks, alphas = config.get("rank_pattern") or {}, config.get("alpha_pattern") or {}
    rslora = bool(config.get("use_rslora"))
    modules = {}
    for name, target in (targets.modules | targets.parameters).items():
        is_parameter = target.kind != "embedding" and f".{target.weight}".endswith(parameters)
        theirs = (target.weight if is_parameter else name).removeprefix(prefix)
        is_module = not target.is_parameter and matching.target_modules and check_target_module_exists(matching, theirs)
        if name.startswith(prefix) and (is_parameter or is_module):
            rank = ranks.get(get_pattern_key(ranks, theirs), config.get("r", LoraConfig.r))
            alpha = alphas.get(get_pattern_key(alphas, theirs), config.get("lora_alpha", LoraConfig.lora_alpha))
            modules[name] = AdaptedModule(
                shape=target.shape,
                rank=rank,
                alpha=alpha,
                scaling=scaling(rank, alpha, rslora),
                dropout=config.get("lora_dropout") or 0.0,
            )
    endings = tuple(config.get("modules_to_save") or ())
    whole = [
        name
        for name in targets.module_names
        if name.startswith(prefix)
        and name.endswith(endings)
        and (inside := targets.parameters_in(name))
        # Older versions of PEFT let "norm" match "input_layernorm". Their files show it.
        and (f".{name}".endswith(tuple(f".{ending}" for ending in endings)) or inside[0] in keys)
    ]
    if config.get("ensure_weight_tying") and targets.is_head_tied and not prefix:
        if targets.embedding in whole:
            whole.append(targets.head)
        if targets.embedding in modules:
            modules[targets.head] = modules[targets.embedding].model_copy(
                update={"shape": targets.modules[targets.head].shape}
            )
    return AdapterLayout(
        modules=modules,
        whole_modules=dict.fromkeys(whole, "float32"),
        rslora=rslora,
        dora=bool(config.get("use_dora")),
        token_rows=_token_rows(config.get("trainable_token_indices") or {}, targets, whole),
    )


def _token_rows(indices: Any, targets: TargetMap, whole: Container[str]) -> dict[str, tuple[int, ...]]:
    """A list is for the embedding, and a mapping goes by the ends of names. Tied modules follow."""
    found: dict[str, tuple[int, ...]] = {}
    for ending, ids in (indices if isinstance(indices, dict) else {targets.embedding: indices}).items():
        for target in (
            target for name, target in targets.modules.items() if name.endswith(ending) and target.expert is None
        ):
            tied = (name.removesuffix(".weight") for name in targets.tied_to(target.weight))
            found |= {name: ids for name in tied if name not in whole and (name == target.name or name not in found)}
    return found


def _refuse_unknown_maths(config: Mapping[str, Any], where: str) -> None:
    if config.get("peft_type") != "LORA":
        raise LoraKitError(f"{where} has peft_type {config.get('peft_type')}. Only LoRA adapters can be loaded.")
    if (init := config.get("init_lora_weights")) not in _INITS_THAT_KEEP_THE_BASE:
        raise LoraKitError(
            f"{where} was initialised with {init}, which changes the base's weights, so on the plain base it is wrong. "
            "Save it from PEFT again with path_initial_model_for_weight_conversion."
        )
    for key, value in config.items():
        if value and key in _PEFT_OPTIONS - _HONOURED - _WITHOUT_EFFECT:
            raise LoraKitError(
                f"{where} uses {key}={value!r}, which lora-kit does not implement. "
                "Merge it into its base with PEFT, and load the result."
            )
