"""The arithmetic of one adapter whose update is a weighted sum of several adapters' updates."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lora_kit.adapters.layout import AdaptedModule, AdapterLayout
from lora_kit.adapters.overlays import by_expert
from lora_kit.common import LoraKitError, name_some
from lora_kit.network.targets import TargetMap


class Term(NamedTuple):
    name: str
    weight: float
    layout: AdapterLayout
    tensors: Mapping[str, Tensor]


class Combined(NamedTuple):
    layout: AdapterLayout
    tensors: dict[str, Tensor]
    error: float
    """The Frobenius norm of what cutting to a rank left out, as a share of the whole update's."""


def combined(
    terms: Sequence[Term], targets: TargetMap, rank: int | None, read_base: Callable[[str], Tensor]
) -> Combined:
    """Ranks add up, which is exact. Where that passes `rank`, the closest update of that rank is kept."""
    _check_alike(terms)
    modules, factors, whole, lost = {}, {}, 0.0, 0.0
    for name in dict.fromkeys(name for term in terms for name in term.layout.modules):
        own = [_scaled_factors(term, name, targets) for term in terms if name in term.layout.modules]
        a, b = torch.cat([a for a, _ in own], 1), torch.cat([b for _, b in own], 2)
        if rank:
            a, b, squares = _cut(a, b, rank)
            whole, lost = whole + float(squares.sum()), lost + float(squares[:, rank:].sum())
        modules[name] = AdaptedModule(
            shape=(b.shape[1], a.shape[2]), rank=a.shape[1], alpha=a.shape[1], scaling=1, dropout=0
        )
        factors[name] = a.flatten(0, 1), b.permute(1, 2, 0).flatten(1)
    first = terms[0].layout
    shared = tuple(group for group in first.shared if ".lora_" not in group[0])
    layout = first.model_copy(update={"modules": modules, "rslora": False, "shared": shared})
    layout.check(targets)
    tensors = _replacements(terms, layout, targets, read_base)
    for name, pair in factors.items():
        tensors |= zip(layout.keys_of(name, targets), pair, strict=True)
    return Combined(layout, {key: each.contiguous() for key, each in tensors.items()}, math.sqrt(lost / (whole or 1)))


def _scaled_factors(term: Term, name: str, targets: TargetMap) -> tuple[Tensor, Tensor]:
    """A [experts, rank, inputs], and B [experts, outputs, rank] with the weight and the scaling in it."""
    a, b = (term.tensors[key].float() for key in term.layout.keys_of(name, targets))
    return by_expert(a, b * term.weight * term.layout.modules[name].scaling, targets[name].count)


def _cut(a: Tensor, b: Tensor, rank: int) -> tuple[Tensor, Tensor, Tensor]:
    """The truncated SVD of B A, never formed whole, and all its squared singular values, [experts, ranks]."""
    (left, left_rest), (right, right_rest) = torch.linalg.qr(b), torch.linalg.qr(a.mT)
    u, values, vh = torch.linalg.svd(left_rest @ right_rest.mT, full_matrices=False)
    roots = values[:, :rank].sqrt()  # [experts, rank], shared evenly so that the result trains well
    return roots[:, :, None] * (vh[:, :rank] @ right.mT), (left @ u[:, :, :rank]) * roots[:, None], values.square()


def _replacements(
    terms: Sequence[Term], layout: AdapterLayout, targets: TargetMap, read_base: Callable[[str], Tensor]
) -> dict[str, Tensor]:
    """Values that stand in place of the base's: base + the sum of weight * (value - base)."""
    rest = 1 - sum(term.weight for term in terms)

    def summed(keys: Sequence[str], parameter: str, rows: Sequence[int] | None = None) -> Tensor:
        total = torch.stack(
            [term.weight * term.tensors[key].float() for term, key in zip(terms, keys, strict=True)]
        ).sum(0)
        return (
            total
            if abs(rest) < 1e-12
            else total + rest * read_base(parameter)[... if rows is None else list(rows)].float()
        )

    found = {name: summed([name] * len(terms), name) for name in layout.whole_parameters(targets)}
    for module, rows in layout.token_rows.items():
        found[layout.rows_key(module)] = summed([layout.rows_key(module)] * len(terms), f"{module}.weight", rows)
    for name in layout.base_copies:
        found[layout.copy_key(name, targets)] = summed([term.layout.copy_key(name, targets) for term in terms], name)
    return found


def _check_alike(terms: Sequence[Term]) -> None:
    first = terms[0]
    for term in terms:
        if term.layout.full:
            raise LoraKitError(f"{term.name} was trained with --full, and has no factors to combine. Merge it.")
        if term.layout.dora:
            raise LoraKitError(
                f"{term.name} uses DoRA, whose updates do not add up. Merge it, and train on the result."
            )
        ours, theirs = (
            {*each.whole_modules, *each.base_copies, *each.token_rows.items()} for each in (first.layout, term.layout)
        )
        if odd := sorted(each if isinstance(each, str) else f"rows of {each[0]}" for each in ours ^ theirs):
            raise LoraKitError(
                f"{first.name} and {term.name} do not replace the same weights of the base ({name_some(odd, 3)}). "
                "Combine adapters with the same --modules-to-save and --add-tokens."
            )
