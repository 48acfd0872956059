"""Turns a plan into the exact modules that it adapts, or says why it cannot."""

import fnmatch
import re
from collections.abc import Container
from typing import Any

from lora_kit.adapters.layout import AdaptedModule, Layout, scaling
from lora_kit.adapters.sites import Site, SiteMap
from lora_kit.common import LoraKitError, log, name_some, suggest
from lora_kit.plugin.records import ATTENTION_ROLES, ROLES
from lora_kit.settings import Plan, Selection, flag

_PRESETS = ("all", "attention", "qv")


def resolve_plan(plan: Plan, sites: SiteMap) -> Layout:
    for name in sorted(plan.given()):
        if plan.select and all(name in selection.given() for selection in plan.select):
            log.warning(f"{flag(name)} has no effect: every selection sets its own.")
    plan = plan.with_defaults(sites.plan_defaults)
    selections = [selection.with_defaults(plan.given()) for selection in plan.select or (Selection(),)]
    owners = _assign(selections, sites)
    _mention_experts(selections, owners, sites)
    whole: dict[str, Any] = dict.fromkeys(_whole_modules(plan, sites), plan.adapter_dtype)
    modules = {
        site.name: _adapted(site, selections[owners[site.name]], plan, sites)
        for site in _every_site(sites)
        if site.name in owners and selections[owners[site.name]].rank
    }
    if not modules:
        raise LoraKitError("The plan adapts nothing: every selection is empty or has rank 0. Give one a rank above 0.")
    layout = Layout(modules=modules, whole_modules=whole, rslora=plan.rslora, dora=plan.dora)
    trained = layout.whole_parameters(sites)
    shared = [tuple(name for name in names if name in trained) for names in sites.ties]
    rows = _new_rows(sites, {*(f"{name}.weight" for name in modules), *trained}, trained)
    shared += [tuple(layout.rows_key(name) for name in rows if f"{name}.weight" in names) for names in sites.ties]
    for index, selection in enumerate(selections):
        shared += _tied_factors(selection, [name for name in modules if owners[name] == index], layout, sites)
    layout = layout.model_copy(update={"shared": tuple(g for g in shared if len(g) > 1), "token_rows": rows})
    layout.check(sites)
    return layout


def _new_rows(sites: SiteMap, changed: Container[str], whole: Container[str]) -> dict[str, tuple[int, ...]]:
    """The new tokens' rows in each table that the plan does not change already. As in PEFT, tied tables follow."""
    predicted = [id for token, id in sites.new_tokens.items() if token != sites.input_only]
    rows: dict[str, tuple[int, ...]] = {}
    for table, ids in ((sites.embedding, list(sites.new_tokens.values())), (sites.head, predicted)):
        tied = sites.tied_to(f"{table}.weight")
        if not ids or table in rows or f"{table}.weight" in changed:
            continue
        if any(name in whole for name in tied) or (table == sites.head and len(tied) > 1):
            raise LoraKitError(
                f"The embedding and the head are tied, and the plan trains only one, which leaves the rows of "
                f"{name_some(list(sites.new_tokens))} in {table} untrained. Name both embedding and head, or neither."
            )
        rows |= {name.removesuffix(".weight"): tuple(ids) for name in tied}
    return rows


def _every_site(sites: SiteMap) -> list[Site]:
    """Of the parameters that belong to no linear layer, a plan can pick only fused experts."""
    return [*sites.sites.values(), *(site for site in sites.parameter_sites.values() if site.roles)]


def _mention_experts(selections: list[Selection], owners: dict[str, int], sites: SiteMap) -> None:
    experts = [site.name for site in _every_site(sites) if "experts" in site.roles]
    if experts and any("all" in each.targets for each in selections) and not owners.keys() & experts:
        sites.say(
            "The default targets leave this model's routed experts alone. To adapt them too, use --targets all,experts."
        )


def _adapted(site: Site, selection: Selection, plan: Plan, sites: SiteMap) -> AdaptedModule:
    alpha = selection.alpha or selection.rank * sites.config.lora_alpha / sites.config.r
    return AdaptedModule.model_validate(
        {
            "shape": site.shape,
            "rank": selection.rank,
            "alpha": alpha,
            "scaling": scaling(selection.rank, alpha, plan.rslora),
            "dropout": selection.dropout,
            "dtype": selection.adapter_dtype,
        }
    )


def _assign(selections: list[Selection], sites: SiteMap) -> dict[str, int]:
    """Each picked module's selection. One that names its layers wins over one that does not."""
    owners: dict[str, int] = {}
    for names_layers in (False, True):
        claimed: dict[str, int] = {}
        for index, selection in enumerate(selections):
            for site in _pick(selection, sites) if (selection.layers is not None) == names_layers else ():
                if claimed.setdefault(site.name, index) != index:
                    place = site.name if site.layer is None else f"Layer {site.layer} ({site.name})"
                    raise LoraKitError(
                        f"{place} is named twice, by selections {claimed[site.name] + 1} and {index + 1}. Name it once."
                    )
        owners |= claimed
    return owners


def _pick(selection: Selection, sites: SiteMap) -> list[Site]:
    places = set(sites.blocks.values())
    if selection.stack and len({stack for _, stack in places}) < 2:
        raise LoraKitError(f"This model has no separate {selection.stack}. Leave out --stack.")
    count = len({layer for layer, stack in places if selection.stack in (None, stack)})
    if beyond := [layer for layer in selection.layers or () if layer >= count]:
        raise LoraKitError(f"Layer {beyond[0]} is out of range: the model has {count}. Use 0 to {count - 1}.")
    inside = [
        site
        for site in _every_site(sites)
        if selection.stack in (None, site.stack) and (selection.layers is None or site.layer in selection.layers)
    ]
    roles = [role for target in selection.targets for role in (("query", "value") if target == "qv" else (target,))]
    picked: dict[str, Site] = {}
    for target in roles:
        found = _match(target, roles, inside, sites)
        lacking = set(selection.layers or ()) - {site.layer for site in found}
        if not found or (lacking and target not in ("head", "embedding")):
            raise _no_match(target, min(lacking, default=None), sites)
        picked |= {site.name: site for site in found}
    return list(picked.values())


def _match(target: str, asked: list[str], inside: list[Site], sites: SiteMap) -> list[Site]:
    if target == "all":
        default = set(sites.default)
        return [site for site in inside if site.name in default]
    if target == "attention":
        return [site for site in inside if set(site.roles) & set(ATTENTION_ROLES)]
    if target in ("head", "embedding"):
        return [site for site in sites.sites.values() if target in site.roles]
    if target in ROLES:
        found = [site for site in inside if target in site.roles]
        if fused := next((site for site in found if not set(site.roles) <= set(asked)), None):
            raise LoraKitError(
                f"Here {', '.join(fused.roles)} are one fused matrix ({fused.name}), so LoRA cannot adapt {target} "
                f"without the rest. Ask for all of them: --targets {','.join(fused.roles)}."
            )
        return found
    # Only its role or its whole name picks the head, whose name can end as a block's projection does.
    pattern = re.compile(rf"(.*\.)?{fnmatch.translate(target)}")
    found = [site for site in inside if pattern.match(site.name) and (site.name != sites.head or target == site.name)]
    # Fused experts end as a dense MLP's projections do, and are far larger, so their name must say "expert".
    return [site for site in found if not site.is_parameter or "expert" in target]


def _no_match(target: str, layer: int | None, sites: SiteMap) -> LoraKitError:
    there = [site for site in _every_site(sites) if layer in (None, site.layer)]
    roles = [role for role in ROLES if any(role in site.roles for site in there)]
    names = sorted({site.name.rpartition(".")[2] for site in there})
    where = "this selection" if layer is None else f"layer {layer}"
    return LoraKitError(
        f"The target '{target}' matches nothing in {where}.{suggest(target, {*roles, *names, *_PRESETS} - {target})} "
        f"Use a preset ({', '.join(_PRESETS)}), a role ({', '.join(roles)}) or a module name ({name_some(names, 12)})."
    )


def _whole_modules(plan: Plan, sites: SiteMap) -> list[str]:
    chosen: list[str] = []
    for wanted in plan.modules_to_save:
        found = [site.name for site in sites.sites.values() if wanted in ("head", "embedding") and wanted in site.roles]
        found = found or [name for name in sites.module_names if f".{name}".endswith(f".{wanted}")]
        if not found:
            leaves = {name.rpartition(".")[2] for name in sites.module_names}
            raise LoraKitError(
                f"modules_to_save names '{wanted}', which matches nothing.{suggest(wanted, leaves)} "
                "Use head, embedding or the end of a module's name."
            )
        chosen += found
    return [name for name in chosen if not any(name.startswith(f"{outer}.") for outer in chosen)]


def _tied_factors(selection: Selection, names: list[str], layout: Layout, sites: SiteMap) -> list[tuple[str, ...]]:
    if selection.tie is None or not names:
        return []
    if any(sites[name].kind in ("expert", "parameter") for name in names):
        raise LoraKitError("The factors of routed experts cannot be tied. Select the experts apart, without tie.")
    alike: dict[str, list[str]] = {}
    for name in names:
        alike.setdefault(re.sub(r"\.\d+\.", ".", name, count=1), []).append(name)
    if all(len(group) == 1 for group in alike.values()):
        raise LoraKitError("There is nothing to tie: the selection has no module in two layers. Select more layers.")
    factors = {"A": [0], "B": [1], "both": [0, 1]}[selection.tie]
    return [
        tuple(layout.keys_of(name, sites)[factor] for name in group) for group in alike.values() for factor in factors
    ]
