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
    r"""(?: (?<=[\d}]) (?: (?:\s|\\[ ,;])* \\(?:text|mbox|mathrm) \{ (?!\s*[ie]\}) [^{}\d]* \} | [ckm]m | kg | ft )
          | ^(?P<number>[^a-zA-Z]*\d) (?: \ [mgshL] | (?:\ [a-z]{3,})+ )
        ) (?:\^\{?\d\}?)? $""",
    re.VERBOSE,
)
_BASE_OR_DIMENSION = re.compile(r"(?:\d_|[a-z]{2}\}\^)\{?(\d+)\}?$")
_WORD_OR_TIME = re.compile(r"[a-z]{3,}|\d\d?:[0-5]\d(?:[ap]m)?")
_TINY = 1e-5


@functools.lru_cache(maxsize=4096)
def _parsed(latex: str) -> Any:
    """All of it, or only its text. With other settings math-verify would settle for a number within it."""
    return parse(rf"$\boxed{{{latex}}}$", [_LATEX], extraction_mode="first_match")


def _agree(*pair: str) -> bool:
    # math-verify would multiply a word's letters, and divide a time.
    texts = [re.sub(r"\\text\w*|\\[ ,;]|[\s{}.]", "", latex).lower() for latex in pair]
    if all(map(_WORD_OR_TIME.fullmatch, texts)):
        return texts[0] == texts[1]
    # It ignores a base, and the power of a unit.
    if len({found[1] for latex in pair if (found := _BASE_OR_DIMENSION.search(latex))}) > 1:
        return False
    without_units = tuple(_UNIT.sub(r"\g<number>", latex) for latex in pair)
    return any(_verified(*each) for each in dict.fromkeys([without_units, pair]))


def _verified(*pair: str) -> bool:
    """By itself math-verify ignores decimals after the sixth, and so any difference between tiny numbers."""
    decimals = max([6, *(len(digits) for latex in pair for digits in re.findall(r"\.(\d+)", latex))])
    parsed = list(map(_parsed, pair))
    if not verify(*parsed, float_rounding=decimals):
        return False
    values = [own[0].evalf() for own in parsed if own and getattr(own[0], "is_number", False)]
    if len(values) == 2 and all(value.is_Number and abs(value) < _TINY for value in values):
        return bool(abs(values[0] - values[1]) <= _TINY * abs(values[0]))
    return True


if __name__ == "__main__":
    for line in sys.stdin:
        print(json.dumps(_agree(*json.loads(line))), flush=True)
