"""A program that reads pairs of LaTeX expressions, one to a line, and prints whether each pair is equivalent."""

import dataclasses
import functools
import json
import re
import sys
from typing import Any

from math_verify import LatexExtractionConfig, parse, verify

# math-verify's own list of units would take 5t for 5.
_NORMALIZATION = dataclasses.replace(LatexExtractionConfig().normalization_config, units=False)
_LATEX = LatexExtractionConfig(boxed_match_priority=0, normalization_config=_NORMALIZATION)
_UNIT = re.compile(
    r"(?<=[\d}])(?:(?:\s|\\[ ,;])*\\(?:text|mbox|mathrm)\{(?!\s*[ie]\})[^{}]*\}| [mgshL]|[ckm]m|kg|ft)(?:\^\{?\d\}?)?$"
)
_BASE_OR_DIMENSION = re.compile(r"(?:\d_|[a-z]{2}\}\^)\{?(\d+)\}?$")


@functools.lru_cache(maxsize=4096)
def _parsed(latex: str) -> Any:
    """All of it, or only its text. With other settings math-verify would settle for a number within it."""
    return parse(rf"$\boxed{{{_UNIT.sub('', latex)}}}$", [_LATEX], extraction_mode="first_match")


def _agree(*pair: str) -> bool:
    """math-verify ignores a base and the power of a unit, and by itself any decimals after the sixth."""
    if len({found[1] for latex in pair if (found := _BASE_OR_DIMENSION.search(latex))}) > 1:
        return False
    decimals = max([6, *(len(digits) for latex in pair for digits in re.findall(r"\.(\d+)", latex))])
    return bool(verify(*map(_parsed, pair), float_rounding=decimals))


if __name__ == "__main__":
    for line in sys.stdin:
        print(json.dumps(_agree(*json.loads(line))), flush=True)
