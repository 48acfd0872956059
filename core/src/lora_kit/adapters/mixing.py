"""Several adapters in one pass, each on its own run of tokens, so that they share the base's products."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from lora_kit.adapters.layout import AdapterLayout
from lora_kit.layers.factors import mixture, stacked
from lora_kit.network.targets import TargetMap


class Share(NamedTuple):
    adapter: str | None
    tokens: int
    rows: int  # a last block may work on these alone


class CannotMixError(Exception):
    """A layer's input is not a row for each token of the pass, so nothing says which adapter a row takes."""


def is_mixable(layout: AdapterLayout, targets: TargetMap) -> bool:
    """Plain LoRA on whole linear layers is. Any other adapter gets passes of its own."""
    is_plain = all(targets[name].kind == "linear" and targets[name].expert is None for name in layout.modules)
    return is_plain and not (
        layout.dora or layout.whole_modules or layout.base_copies or layout.token_rows or targets.split
    )


@contextlib.contextmanager
def mixing(shares: Sequence[Share]) -> Iterator[None]:
    token = mixture.set(shares)
    try:
        yield
    finally:
        mixture.reset(token)


def add_updates(layer: Any, shares: Sequence[Share], x: Tensor, y: Tensor) -> None:
    """Add each adapter's update to its rows of y [tokens or rows, outputs], given x [the same, inputs]."""
    fits = {counts for counts in zip(*(share[1:] for share in shares), strict=True) if sum(counts) == len(x)}
    if len(fits) != 1:
        raise CannotMixError
    counts = list(fits.pop())
    for share, inputs, outputs in zip(shares, x.split(counts), y.split(counts), strict=True):
        if share.adapter in layer.r:
            a, b = (stacked([factor], x.dtype) for factor in layer.get(share.adapter))
            outputs.addmm_(inputs @ a.T, b.T, alpha=layer.scaling[share.adapter])
