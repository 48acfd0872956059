"""Cuts many sequences into passes."""

import heapq
from collections.abc import Sequence


def group_by_budget(lengths: Sequence[int], budget: int, is_packed: bool) -> list[list[int]]:
    """Indices of sequences, in passes of at most `budget` tokens with any padding. A longer one goes alone."""
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    return (_first_fit if is_packed else _alike)(order, lengths, budget)


def _first_fit(order: list[int], lengths: Sequence[int], budget: int) -> list[list[int]]:
    """Each goes into the first pass that has room. Lengths only fall, so a pass that has room keeps it until used."""
    passes: list[list[int]] = []
    waiting: list[tuple[int, int]] = []  # heaps: of (load, pass), and of (pass, load) for those with room
    with_room: list[tuple[int, int]] = []
    for index in order:
        while waiting and waiting[0][0] + lengths[index] <= budget:
            heapq.heappush(with_room, heapq.heappop(waiting)[::-1])
        number, load = heapq.heappop(with_room) if with_room else (len(passes), 0)
        if number == len(passes):
            passes.append([])
        passes[number].append(index)
        heapq.heappush(waiting, (load + lengths[index], number))
    return passes


def _alike(order: list[int], lengths: Sequence[int], budget: int) -> list[list[int]]:
    """Neighbours in length, for as long as padding wastes little."""
    passes: list[list[int]] = []
    load = 0
    for index in order:
        padded = lengths[passes[-1][0]] * (len(passes[-1]) + 1) if passes else budget + 1
        if padded > budget or padded - load - lengths[index] > max(256, padded // 4):
            passes.append([])
            load = 0
        passes[-1].append(index)
        load += lengths[index]
    return passes
