"""Cuts many sequences into passes."""

from collections.abc import Sequence


def group_by_budget(lengths: Sequence[int], budget: int, is_packed: bool) -> list[list[int]]:
    """Indices of sequences, in passes of at most `budget` tokens with any padding. A longer one goes alone."""
    passes: list[list[int]] = []
    loads: list[int] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        length = lengths[index]
        if is_packed:
            fits = next((number for number, load in enumerate(loads) if load + length <= budget), None)
        else:
            padded = lengths[passes[-1][0]] * (len(passes[-1]) + 1) if passes else budget + 1
            wasteful = passes and padded - loads[-1] - length > max(256, padded // 4)
            fits = None if padded > budget or wasteful else len(passes) - 1
        if fits is None:
            passes.append([index])
            loads.append(length)
        else:
            passes[fits].append(index)
            loads[fits] += length
    return passes
