"""Which tokens of a pass take a stacked adapter, on top of the adapter that they all take."""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lora_kit.batch import Segment
from lora_kit.common import LoraKitError
from lora_kit.common.devices import to_device

Places = NDArray[np.int64] | Tensor  # of each token's adapter among the names, or -1


def stacked_names(segments: Sequence[Segment]) -> tuple[str, ...]:
    return tuple(sorted({segment.adapter for segment in segments if segment.adapter}))


def stacked_places(segments: Sequence[Segment]) -> list[int]:
    """Of each segment's adapter among those names, or -1."""
    names = stacked_names(segments)
    return [names.index(segment.adapter) if segment.adapter else -1 for segment in segments]


class Stack:
    """A layer's input has a row for each token or, in a last block, for each scored row."""

    def __init__(self, names: tuple[str, ...], *places: Places, is_whole: bool = False) -> None:
        self.names, self._places = names, {len(each): each for each in places}
        self.is_whole = is_whole  # whether every token takes the only one
        self._masks: dict[object, Tensor] = {}

    @classmethod
    def of(cls, segments: Sequence[Segment]) -> "Stack | None":
        if not (names := stacked_names(segments)):
            return None
        places = stacked_places(segments)
        by_token = np.repeat(places, [len(segment.ids) for segment in segments])
        by_row = np.repeat(places, [len(segment.rows) for segment in segments])
        if len(by_row) == len(by_token) and not np.array_equal(by_row, by_token):
            raise LoraKitError("Beside a stacked adapter, a segment cannot ask for a row twice. Ask for each once.")
        return cls(names, by_token, by_row, is_whole=not any(places))

    def without(self, name: str, x: Tensor) -> Tensor | None:
        """For x [rows, width]: [rows, 1], true where a row does not take that adapter. None if all take it."""
        if self.is_whole:
            return None
        if (key := (name, x.shape[0], x.device)) not in self._masks:
            if len(x) not in self._places:
                raise LoraKitError("A stacked adapter is on a layer that sees only some tokens. Keep it to attention.")
            self._masks[key] = to_device(self._places[len(x)], x.device)[:, None] != self.names.index(name)
        return self._masks[key]


current_stack: ContextVar[Stack | None] = ContextVar("stack", default=None)


@contextlib.contextmanager
def stacking(stack: Stack | None) -> Iterator[None]:
    token = current_stack.set(stack)
    try:
        yield
    finally:
        current_stack.reset(token)
