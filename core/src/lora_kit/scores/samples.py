"""What several samples of one prompt say together."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


def best_of(scores: NDArray[np.float64], k: int) -> float:
    """The mean, over all ways to take k of the scores, of their highest. For scores of 0 and 1 that is pass@k."""
    n, k = len(scores), min(k, len(scores))
    ranks = np.arange(n - 1)
    # [n]: the chance that none of the i highest is taken.
    passed_over = np.cumprod([1.0, *np.maximum(n - ranks - k, 0) / (n - ranks)])
    return float(np.sort(scores)[::-1] @ -np.diff(passed_over, append=0.0))


def majority_score(parts: Sequence[Any], scores: NDArray[np.float64], agree: Callable[[Any, Any], bool]) -> float:
    """The mean score of the most common answer, and of any that tie with it. One with no result has no vote."""
    groups: list[list[int]] = []
    for index in (index for index, part in enumerate(parts) if part is not None):
        if group := next((group for group in groups if agree(parts[group[0]], parts[index])), None):
            group.append(index)
        else:
            groups.append([index])
    most = max(map(len, groups), default=0)
    return float(scores[[index for group in groups if len(group) == most for index in group] or ...].mean())
