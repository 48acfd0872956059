"""Turns a plan into the exact modules that it adapts, or says why it cannot."""

import fnmatch
import re
from collections.abc import Container
from typing import Any

from lora_kit.adapters.layout import AdaptedModule, AdapterLayout, scaling
from lora_kit.common import LoraKitError, log, name_some, suggest
from lora_kit.network.targets import Target, TargetMap
from lora_kit.plugin.records import ATTENTION_ROLES, ROLES
from lora_kit.settings import Plan, Selection, flag

_PRESETS = ("all", "attention", "qv")


def resolve_plan(plan: Plan, targets: TargetMap) -> AdapterLayout:
    if plan.full:
        return _full_layout(plan, targets)
    for name in sorted(plan.given()):
        if plan.select and all(name in selection.given() for selection in plan.select):
            log.warning(f"{flag(name)} has no effect: every selection sets its own.")
    plan = plan.with_defaults(targets.plan_defaults)
    selections = [selection.with_defaults(plan.given()) for selection in plan.select or (Selection(),)]
    owners = _assign(selections, targets)
    _mention_experts(selections, owners, targets)
    whole: dict[str, Any] = dict.fromkeys(_whole_modules(plan, targets), plan.adapter_dtype)
    modules = {
        target.name: _adapted(target, selections[owners[target.name]], plan, targets)
        for target in _every_target(targets)
        if target.name in owners and selections[owners[target.name]].rank
    }
    if not modules:
        raise LoraKitError("The plan adapts nothing: every selection is empty or has rank 0. Give one a rank above 0.")
    layout = AdapterLayout(modules=modules, whole_modules=whole, rslora=plan.rslora, dora=plan.dora)
    trained = layout.whole_parameters(targets)
    shared = [tuple(name for name in names if name in trained) for names in targets.ties]
    rows = _new_rows(targets, {*(f"{name}.weight" for name in modules), *trained}, trained)
    shared += [tuple(layout.rows_key(name) for name in rows if f"{name}.weight" in names) for names in targets.ties]
    for index, selection in enumerate(selections):
        shared += _tied_factors(selection, [name for name in modules if owners[name] == index], layout, targets)
    layout = layout.model_copy(update={"shared": tuple(g for g in shared if len(g) > 1), "token_rows": rows})
    layout.check(targets)
    return layout


def _full_layout(plan: Plan, targets: TargetMap) -> AdapterLayout:
    lora = {name: value for name, value in plan.given().items() if name not in ("full", "adapter_dtype")}
    Plan(**lora).refuse("--full trains every weight, with no LoRA. Leave out one of the two")
    layout = AdapterLayout.model_validate({"modules": {}, "full": plan.adapter_dtype, "shared": targets.ties})
    layout.check(targets)
    return layout


def _new_rows(targets: TargetMap, changed: Container[str], whole: Container[str]) -> dict[str, tuple[int, ...]]:
    """The new tokens' rows in each table that the plan does not change already. As in PEFT, tied tables follow."""
    predicted = [id for token, id in targets.new_tokens.items() if token != targets.input_only]
    rows: dict[str, tuple[int, ...]] = {}
    for table, ids in ((targets.embedding, list(targets.new_tokens.values())), (targets.head, predicted)):
        tied = targets.tied_to(f"{table}.weight")
        if not ids or table in rows or f"{table}.weight" in changed:
            continue
        if any(name in whole for name in tied) or (table == targets.head and len(tied) > 1):
            raise LoraKitError(
                f"The embedding and the head are tied, and the plan trains only one, which leaves the rows of "
                f"{name_some(list(targets.new_tokens))} in {table} untrained. Name both embedding and head, or neither."
            )
        rows |= {name.removesuffix(".weight"): tuple(ids) for name in tied}
    return rows


def _every_target(targets: TargetMap) -> list[Target]:
    """Of the parameters that belong to no linear layer, a plan can pick only fused experts."""
    return [*targets.modules.values(), *(target for target in targets.parameters.values() if target.roles)]


def _mention_experts(selections: list[Selection], owners: dict[str, int], targets: TargetMap) -> None:
    experts = [target.name for target in _every_target(targets) if "experts" in target.roles]
    if experts and any("all" in each.targets for each in selections) and not owners.keys() & experts:
        targets.warn_once(
            "The default targets leave this model's routed experts alone. To adapt them too, use --targets all,experts."
        )


def _adapted(target: Target, selection: Selection, plan: Plan, targets: TargetMap) -> AdaptedModule:
    alpha = selection.alpha or selection.rank * targets.config.lora_alpha / targets.config.r
    return AdaptedModule.model_validate(
        {
            "shape": target.shape,
            "rank": selection.rank,
            "alpha": alpha,
            "scaling": scaling(selection.rank, alpha, plan.rslora),
            "dropout": selection.dropout,
            "dtype": selection.adapter_dtype,
        }
    )


def _assign(selections: list[Selection], targets: TargetMap) -> dict[str, int]:
    """Each picked module's selection. One that names its layers wins over one that does not."""
    owners: dict[str, int] = {}
    for names_layers in (False, True):
        claimed: dict[str, int] = {}
        for index, selection in enumerate(selections):
            for target in _pick(selection, targets) if (selection.layers is not None) == names_layers else ():
                if claimed.setdefault(target.name, index) != index:
                    place = target.name if target.layer is None else f"Layer {target.layer} ({target.name})"
                    both = f"{claimed[target.name] + 1} and {index + 1}"
                    raise LoraKitError(f"{place} is named twice, by selections {both}. Name it once.")
        owners |= claimed
    return owners


def _pick(selection: Selection, targets: TargetMap) -> list[Target]:
    places = set(targets.blocks.values())
    if selection.stack and len({stack for _, stack in places}) < 2:
        raise LoraKitError(f"This model has no separate {selection.stack}. Leave out --stack.")
    count = len({layer for layer, stack in places if selection.stack in (None, stack)})
    if beyond := [layer for layer in selection.layers or () if layer >= count]:
        raise LoraKitError(f"Layer {beyond[0]} is out of range: the model has {count}. Use 0 to {count - 1}.")
    inside = [
        target
        for target in _every_target(targets)
        if selection.stack in (None, target.stack) and (selection.layers is None or target.layer in selection.layers)
    ]
    roles = [role for wanted in selection.targets for role in (("query", "value") if wanted == "qv" else (wanted,))]
    picked: dict[str, Target] = {}
    for wanted in roles:
        found = _match(wanted, roles, inside, targets)
        lacking = set(selection.layers or ()) - {target.layer for target in found}
        if not found or (lacking and wanted not in ("head", "embedding")):
            raise _no_match(wanted, min(lacking, default=None), targets)
        picked |= {target.name: target for target in found}
    return list(picked.values())


def _match(wanted: str, asked: list[str], inside: list[Target], targets: TargetMap) -> list[Target]:
    if wanted == "all":
        default = set(targets.default)
        return [target for target in inside if target.name in default]
    if wanted == "attention":
        return [target for target in inside if set(target.roles) & set(ATTENTION_ROLES)]
    if wanted in ("head", "embedding"):
        return [target for target in targets.modules.values() if wanted in target.roles]
    if wanted in ROLES:
        found = [target for target in inside if wanted in target.roles]
        if fused := next((target for target in found if not set(target.roles) <= set(asked)), None):
            raise LoraKitError(
                f"Here {', '.join(fused.roles)} are one fused matrix ({fused.name}), so LoRA cannot adapt {wanted} "
                f"without the rest. Ask for all of them: --targets {','.join(fused.roles)}."
            )
        return found
    # Only its role or its whole name picks the head, whose name can end as a block's projection does.
    pattern = re.compile(rf"(.*\.)?{fnmatch.translate(wanted)}")
    found = [
        target
        for target in inside
        if pattern.match(target.name) and (target.name != targets.head or wanted == target.name)
    ]
    # Fused experts end as a dense MLP's projections do, and are far larger, so their name must say "expert".
    return [target for target in found if not target.is_parameter or "expert" in wanted]


def _no_match(wanted: str, layer: int | None, targets: TargetMap) -> LoraKitError:
    there = [target for target in _every_target(targets) if layer in (None, target.layer)]
    roles = [role for role in ROLES if any(role in target.roles for target in there)]
    names = sorted({target.name.rpartition(".")[2] for target in there})
    where = "this selection" if layer is None else f"layer {layer}"
    return LoraKitError(
        f"The target '{wanted}' matches nothing in {where}.{suggest(wanted, {*roles, *names, *_PRESETS} - {wanted})} "
        f"Use a preset ({', '.join(_PRESETS)}), a role ({', '.join(roles)}) or a module name ({name_some(names, 12)})."
    )


def _whole_modules(plan: Plan, targets: TargetMap) -> list[str]:
    chosen: list[str] = []
    for wanted in plan.modules_to_save:
        found = [
            target.name
            for target in targets.modules.values()
            if wanted in ("head", "embedding") and wanted in target.roles
        ]
        found = found or [name for name in targets.module_names if f".{name}".endswith(f".{wanted}")]
        if not found:
            leaves = {name.rpartition(".")[2] for name in targets.module_names}
            raise LoraKitError(
                f"modules_to_save names '{wanted}', which matches nothing.{suggest(wanted, leaves)} "
                "Use head, embedding or the end of a module's name."
            )
        chosen += found
    return [name for name in chosen if not any(name.startswith(f"{outer}.") for outer in chosen)]


def _tied_factors(
    selection: Selection, names: list[str], layout: AdapterLayout, targets: TargetMap
) -> list[tuple[str, ...]]:
    if selection.tie is None or not names:
        return []
    if any(targets[name].kind in ("expert", "parameter") for name in names):
        raise LoraKitError("The factors of routed experts cannot be tied. Select the experts apart, without tie.")
    alike: dict[str, list[str]] = {}
    for name in names:
        alike.setdefault(re.sub(r"\.\d+\.", ".", name, count=1), []).append(name)
    if all(len(group) == 1 for group in alike.values()):
        raise LoraKitError("There is nothing to tie: the selection has no module in two layers. Select more layers.")
    factors = {"A": [0], "B": [1], "both": [0, 1]}[selection.tie]
    return [
        tuple(layout.keys_of(name, targets)[factor] for name in group) for group in alike.values() for factor in factors
    ]
