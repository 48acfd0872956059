"""Translates between a layout and PEFT's `adapter_config.json`."""

import collections
import re
import types
from collections.abc import Container, Mapping
from typing import Any

import pydantic
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.other import get_pattern_key

from lora_kit.adapters.layout import AdaptedModule, Layout, scaling
from lora_kit.adapters.sites import SiteMap
from lora_kit.common import LoraKitError

_MATCHING = (
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save"),
    "target_parameters",
)
_HONOURED = {
    *_MATCHING[:-1],
    "peft_type",
    "r",
    "lora_alpha",
    "lora_dropout",
    "rank_pattern",
    "alpha_pattern",
    "use_rslora",
    "use_dora",
    "init_lora_weights",
    "ensure_weight_tying",
}
_WITHOUT_EFFECT = {
    *("task_type", "auto_mapping", "base_model_name_or_path", "revision", "inference_mode", "peft_version"),
    *("fan_in_fan_out", "megatron_core", "qalora_group_size", "eva_config", "runtime_config", "merge_weights"),
}
_INITS_THAT_KEEP_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal")


def to_peft_config(layout: Layout, sites: SiteMap, base: str, revision: str | None) -> dict[str, Any]:
    """Only keys that every recent PEFT knows, so that servers pinned to an older one can load it."""
    modules = layout.modules.values()
    rank, alpha, dropout = collections.Counter((m.rank, m.alpha, m.dropout) for m in modules).most_common(1)[0][0]
    task = sites.config.task_type
    return {
        "peft_type": "LORA",
        "task_type": getattr(task, "value", task),
        "base_model_name_or_path": base,
        "revision": revision,
        "inference_mode": True,
        "r": rank,
        "lora_alpha": _tidy(alpha),
        "lora_dropout": dropout,
        "bias": "none",
        "fan_in_fan_out": any(sites.sites[n].transposed and sites.sites[n].kind == "linear" for n in layout.modules),
        "target_modules": _targets(layout, sites),
        "rank_pattern": _patterns({name: m.rank for name, m in layout.modules.items()}, rank),
        "alpha_pattern": _patterns({name: _tidy(m.alpha) for name, m in layout.modules.items()}, alpha),
        "use_rslora": layout.rslora,
        "use_dora": layout.dora,
        "modules_to_save": list(layout.whole_modules) or None,
    }


def _tidy(number: float) -> float:
    return int(number) if number == int(number) else number


def _targets(layout: Layout, sites: SiteMap) -> list[str] | str:
    """The shortest spelling that matches exactly the adapted modules."""
    names = {*sites.module_names, *sites.sites}
    for kept in (1, 2, 3, 99):
        endings = {".".join(name.split(".")[-kept:]) for name in layout.modules}
        matched = {name for name in names if any(name.split(".", n)[-1] in endings for n in range(name.count(".") + 1))}
        if matched == layout.modules.keys():
            return sorted(endings)
    return "|".join(map(re.escape, layout.modules))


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


def from_peft_config(config: Mapping[str, Any], sites: SiteMap, keys: Container[str], where: str) -> Layout:
    """The modules that PEFT would adapt, given this config and this model."""
    _refuse_unknown_maths(config, where)
    try:
        layout = _layout(config, sites, keys)
    except (TypeError, KeyError, AttributeError, ZeroDivisionError, re.error, pydantic.ValidationError) as error:
        reason = " ".join(str(error).split())[:200]
        raise LoraKitError(
            f"The adapter_config.json of {where} is damaged ({reason}). Restore it from a copy."
        ) from error
    return layout


def _layout(config: Mapping[str, Any], sites: SiteMap, keys: Container[str]) -> Layout:
    matching = types.SimpleNamespace(**{key: config.get(key) for key in _MATCHING})
    if matching.target_modules == "all-linear":
        matching.target_modules = [n for n, site in sites.sites.items() if site.kind != "embedding" and n != sites.head]
    ranks, alphas = config.get("rank_pattern") or {}, config.get("alpha_pattern") or {}
    rslora = bool(config.get("use_rslora"))
    modules = {}
    for name, site in sites.sites.items():
        if check_target_module_exists(matching, name):
            rank = ranks.get(get_pattern_key(ranks, name), config["r"])
            alpha = alphas.get(get_pattern_key(alphas, name), config["lora_alpha"])
            modules[name] = AdaptedModule(
                shape=site.shape,
                rank=rank,
                alpha=alpha,
                scaling=scaling(rank, alpha, rslora),
                dropout=config.get("lora_dropout") or 0.0,
            )
    endings = tuple(config.get("modules_to_save") or ())
    whole = [
        name
        for name in sites.module_names
        if name.endswith(endings)
        and (parameters := sites.parameters_in(name))
        # Older versions of PEFT let "norm" match "input_layernorm". Their files show it.
        and (f".{name}".endswith(tuple(f".{ending}" for ending in endings)) or parameters[0] in keys)
    ]
    if config.get("ensure_weight_tying") and f"{sites.head}.weight" in sites.tied_to(f"{sites.embedding}.weight"):
        if sites.embedding in whole:
            whole.append(sites.head)
        if sites.embedding in modules:
            modules[sites.head] = modules[sites.embedding].model_copy(update={"shape": sites.sites[sites.head].shape})
    return Layout(
        modules=modules, whole_modules=dict.fromkeys(whole, "float32"), rslora=rslora, dora=bool(config.get("use_dora"))
    )


def _refuse_unknown_maths(config: Mapping[str, Any], where: str) -> None:
    if config.get("peft_type") != "LORA":
        raise LoraKitError(f"{where} has peft_type {config.get('peft_type')}. Only LoRA adapters can be loaded.")
    if (init := config.get("init_lora_weights")) not in _INITS_THAT_KEEP_THE_BASE:
        raise LoraKitError(
            f"{where} was initialised with {init}, which changes the base's weights, so on the plain base it is wrong. "
            "Save it from PEFT again with path_initial_model_for_weight_conversion."
        )
    for key, value in config.items():
        if value and value != "none" and key not in _HONOURED | _WITHOUT_EFFECT:
            raise LoraKitError(
                f"{where} uses {key}={value!r}, which lora-kit does not implement. "
                "Merge it into its base with PEFT, and load the result."
            )
