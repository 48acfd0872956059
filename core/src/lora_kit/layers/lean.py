"""The lean path: projections for passes without gradients, with all that does not change worked out once.

Adapters' factors are copied into places in buffers that never move. So another adapter can take a place under a
captured pass, and several share a pass: each token keeps only the ranks of its own adapter's place. A stacked
adapter has buffers of its own, so that a pass without it pays nothing for it.
"""

import collections
import contextlib
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from lora_kit.common.devices import cast, product_dtype, to_device
from lora_kit.layers.kernels import Kernels
from lora_kit.layers.linear import Linear, frozen_projection
from lora_kit.layers.norm import RMSNorm
from lora_kit.layers.projection import Projection, has_hooks, lean
from lora_kit.layers.stacking import current_stack

BASE = -1  # the place of a token that takes no adapter


class Share(NamedTuple):
    """An adapter's run of a pass's tokens."""

    adapter: str | None
    tokens: int
    rows: int  # a last block may work on these alone


class CannotMixError(Exception):
    """A layer cannot give each token its own adapter."""


def _describe(module: nn.Module, adapter: str | None) -> Projection | None:
    """None if the module does more than a projection says, or if its weight is computed anew in each pass."""
    if parametrize.is_parametrized(getattr(module, "base_layer", module)):
        return None
    if with_adapter := getattr(module, "projection_with", None):
        return with_adapter(adapter)
    is_plain = getattr(type(module), "projection", Linear.projection) is Linear.projection
    return frozen_projection(module) if is_plain else None


def _copy_factors(projection: Projection | None, a: Tensor, b: Tensor, is_shared: bool) -> None:
    """Into a [rank, inputs] and b [rank, outputs], with zeros for the ranks that it lacks."""
    used = len(projection.factors[0]) if projection and projection.factors else 0
    if used < len(a):
        a.zero_()
        b.zero_()
    if projection and used:
        a[:used], b[:used] = projection.factors[0], projection.factors[1].T * projection.scale
        if is_shared:  # every token meets every B, so a NaN moves to A, where it spoils only its own adapter's tokens
            a.add_((b * 0).sum())
            b.nan_to_num_(0, 0, 0)


class _Factors:
    """Some adapters' factors for the projections of one input. Their A factors are one product."""

    def __init__(self, modules: Sequence[nn.Module], shapes: list[torch.Size], like: Tensor) -> None:
        self._modules, self._shapes, self._like = modules, shapes, like
        self._places, self.ranks = 0, (0,) * len(modules)

    def hold(self, adapters: Sequence[str | None], changed: Sequence[int]) -> bool:
        """Copy in the factors of the places that changed. Returns whether that took new buffers."""
        found = {place: [_describe(module, adapters[place]) for module in self._modules] for place in changed}
        needed = ([len(p.factors[0]) if p and p.factors else 0 for p in each] for each in found.values())
        ranks = tuple(map(max, zip(self.ranks, *needed, strict=True)))
        if has_moved := (len(adapters), ranks) != (self._places, self.ranks):
            if len(changed) < len(adapters):
                return self.hold(adapters, range(len(adapters)))
            self._allocate(len(adapters), ranks)
        for place, projections in found.items():
            for p, rank, a, b in zip(projections, ranks, self._a.T.split(self._widths), self._bs, strict=True):
                if rank:
                    own = slice(place * rank, (place + 1) * rank)
                    _copy_factors(p, a[own], b[own], is_shared=len(adapters) > 1)
        return has_moved

    def _allocate(self, places: int, ranks: tuple[int, ...]) -> None:
        empty = self._like.new_empty
        self._places, self.ranks, self._widths = places, ranks, [places * rank for rank in ranks]
        self._a = empty(sum(self._widths), self._shapes[0][1]).T  # [inputs, projections * places * rank]
        self._bs = [empty(width, shape[0]) for width, shape in zip(self._widths, self._shapes, strict=True)]

    def add(self, x: Tensor, outputs: Sequence[Tensor], left_out: Tensor | None) -> None:
        """Add the updates to the outputs, but for the tokens' ranks that are `left_out`."""
        low = torch.mm(x, self._a)
        if left_out is not None:
            low.masked_fill_(left_out, 0)
        lows = low.split_with_sizes(self._widths, 1) if len(outputs) > 1 else (low,)
        for y, own, b, rank in zip(outputs, lows, self._bs, self.ranks, strict=True):
            if rank:
                y.addmm_(own, b)


class _Joined:
    """The projections of one input."""

    def __init__(self, modules: Sequence[nn.Module], bases: list[Projection], x: Tensor, kernels: Kernels) -> None:
        self._dtype, self._splits = product_dtype(x), [p.split for p in bases]
        self._multiply = kernels.products([p.weight for p in bases], [p.bias for p in bases], self._dtype)
        self._is_plain = self._dtype == x.dtype and not any(self._splits)
        shapes, like = [p.weight.shape for p in bases], x.new_empty(0, dtype=self._dtype)
        self.factors = _Factors(modules, shapes, like)
        self.stacked = collections.defaultdict[str, _Factors](lambda: _Factors(modules, shapes, like))

    def __call__(self, x: Tensor, path: "Lean") -> Sequence[Tensor]:
        """x [tokens, inputs] -> [tokens, outputs] for each"""
        inputs = x if self._is_plain else cast(x, self._dtype)
        outputs = self._multiply(inputs)
        if path.is_adapted and any(ranks := self.factors.ranks):
            self.factors.add(inputs, outputs, None if path.token_places is None else path.foreign_ranks(ranks, x))
        if stack := current_stack.get():
            for name in stack.names:
                if any(self.stacked[name].ranks):
                    self.stacked[name].add(inputs, outputs, stack.without(name, x))
        if self._is_plain:
            return outputs
        stored = (cast(y, x.dtype) for y in outputs)
        return [split.leave(y) if split else y for y, split in zip(stored, self._splits, strict=True)]


class Lean:
    """Holds for as long as the model keeps its modules and its base's weights."""

    def __init__(self, kernels: Kernels, is_observed: bool = False) -> None:
        self.is_observed = is_observed  # whether some module has hooks, so that all must really be called
        self.adapters: list[str | None] = []  # by place
        self.moves = 0  # how often a buffer was replaced, which ends every captured pass
        self.is_bypassed = False  # whether some layer applies the active adapter by itself
        self.is_adapted = self.is_mixed = False
        self.token_places: Tensor | None = None  # [tokens], unless all take the only place there is
        self._kernels, self._joined = kernels, dict[object, _Joined | None]()
        self._shares: Sequence[Share] = ()
        self._stacked: set[str] = set()  # those whose factors are copied
        self._masks: dict[object, Tensor] = {}

    @contextlib.contextmanager
    def serving(self, shares: Sequence[Share], device: torch.device, stacked: Sequence[str] = ()) -> Iterator[None]:
        """Within this block, the projections give each run of tokens its adapter, and are ready for `stacked`."""
        names = [share.adapter for share in shares if share.adapter]
        self._make_room(names, len(shares))
        for name in set(stacked) - self._stacked:
            self.moves += sum(each.stacked[name].hold([name], [0]) for each in self._joined.values() if each)
            self._stacked.add(name)
        self._shares, self.is_adapted, self.is_mixed = shares, bool(names), len(shares) > 1
        is_gated = self.is_adapted and len(self.adapters) > 1
        self.set_places(to_device(self.places_by_token(), device) if is_gated else None)
        token = lean.set(self)
        try:
            with torch.autocast("cuda" if device.type == "cuda" else "cpu", enabled=False):
                yield
        finally:
            lean.reset(token)

    def places_by_token(self) -> np.ndarray:
        return np.repeat(self._places(), [share.tokens for share in self._shares])

    def pass_kind(self) -> Hashable:
        """Equal for passes that run the same operations on the same buffers."""
        applied_by_layers = [share.adapter for share in self._shares] if self.is_bypassed else []
        return self.is_adapted, self.is_mixed, self.token_places is None, *applied_by_layers

    def set_places(self, places: Tensor | None) -> None:
        self.token_places, self._masks = places, {}

    def forget_factors(self) -> None:
        """They may have been trained since they were copied. Each is copied again when a pass needs it."""
        self.adapters, self._stacked = [None] * len(self.adapters), set()

    def project(self, x: Tensor, modules: tuple[nn.Module, ...], norm: RMSNorm | None) -> Sequence[Tensor] | None:
        if (key := (modules, x.dtype)) not in self._joined:
            self._joined[key] = None if any(map(has_hooks, modules)) else self._join(modules, x)
        joined = self._joined[key]
        return self._run(joined, x if norm is None else norm(x)) if joined else None

    def forward(self, module: nn.Module, x: Tensor) -> Tensor | None:
        """For a module that was called, and so has run its hooks."""
        if (key := (module, x.dtype)) not in self._joined:
            self._joined[key] = self._join([module], x)
        joined = self._joined[key]
        return self._run(joined, x)[0] if joined else None

    def note_bypass(self) -> None:
        """A layer is about to apply the active adapter by itself."""
        if self.is_mixed:
            raise CannotMixError
        self.is_bypassed = True

    def foreign_ranks(self, ranks: tuple[int, ...], x: Tensor) -> Tensor:
        """For x [tokens or rows, inputs]: [as many, projections * places * rank], true in other adapters' places."""
        if (key := (ranks, len(x), x.device)) not in self._masks:
            places = to_device(self._places_for(len(x)), x.device)[:, None]
            columns = (torch.arange(len(self.adapters) * rank, device=x.device) // rank for rank in ranks if rank)
            self._masks[key] = places != torch.cat(list(columns))
        return self._masks[key]

    def _places(self) -> list[int]:
        return [self.adapters.index(share.adapter) if share.adapter else BASE for share in self._shares]

    def _places_for(self, count: int) -> Tensor:
        """For a layer's input of this many rows: one for each token or, in a last block, for each scored row."""
        assert self.token_places is not None
        if not self.is_mixed:
            return self.token_places[:1]
        by_row = np.repeat(self._places(), [share.rows for share in self._shares])
        is_tokens, is_rows = count == len(self.token_places), count == len(by_row)
        if is_tokens and (not is_rows or np.array_equal(by_row, self.places_by_token())):
            return self.token_places
        if is_rows and not is_tokens:
            return torch.from_numpy(by_row)
        raise CannotMixError  # it is neither, or could be both

    def _run(self, joined: _Joined, x: Tensor) -> Sequence[Tensor]:
        if x.dim() == 2:
            return joined(x, self)
        return [y.unflatten(0, x.shape[:-1]) for y in joined(x.reshape(-1, x.shape[-1]), self)]

    def _join(self, modules: Sequence[nn.Module], x: Tensor) -> _Joined | None:
        bases = [base for module in modules if (base := _describe(module, None))]
        held = itertools.product(modules, filter(None, self.adapters))
        if len(bases) < len(modules) or not all(itertools.starmap(_describe, held)):
            return None
        joined = _Joined(modules, bases, x, self._kernels)
        if self.adapters:
            joined.factors.hold(self.adapters, range(len(self.adapters)))
        for name in self._stacked:
            joined.stacked[name].hold([name], [0])
        return joined

    def _make_room(self, names: Sequence[str], shares: int) -> None:
        new = [name for name in names if name not in self.adapters]
        lacking = (1 << (shares - 1).bit_length()) - len(self.adapters) if names else 0
        if not new and lacking <= 0:
            return
        self.adapters += [None] * lacking
        spare = sorted((name is not None, place) for place, name in enumerate(self.adapters) if name not in names)
        changed = [place for _, place in spare[: len(new)]]
        for place, name in zip(changed, new, strict=True):
            self.adapters[place] = name
        for joined in filter(None, self._joined.values()):
            self.moves += joined.factors.hold(self.adapters, changed)
