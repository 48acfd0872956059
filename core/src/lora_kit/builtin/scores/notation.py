"""How a text writes its result: the marks that point it out, and its mathematics, respelt as LaTeX without markup."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import NamedTuple

_TAGGED = re.compile(r"(?is)<answer>((?:(?!</?answer>).)*)")
_HASHED = re.compile(r"(?m)####(?!#)([^#\n]*\Z|[^#a-zA-Z\n]*\d$)")  # on the last line, or else no heading
_BOX = re.compile(r"\\(?:boxed|fbox)(?!\s*\{\s*\})\s*(\{)?")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_BETWEEN_BOXES = re.compile(r"(?:[\s$,;*]|\\[()\[\]]|\\q?quad|\\text|[{}]|\b(?:and|or)\b|\b[a-z](?:_\w)?\s*=)*")
Respelling = tuple[str, str | Callable[[re.Match[str]], str]]  # a pattern, and what replaces it
_SCALES = {"hundred": 2, "thousand": 3, "lakh": 5, "million": 6, "crore": 7, "billion": 9, "trillion": 12}
_MONEY_SCALES = {"k": 3, "m": 6, "b": 9, "bn": 9}
_OPERATORS = {"plus": "+", "minus": "-", "times": r"\times", "over": "/", "divided by": "/", "out of": "/"}
_SIGNS = str.maketrans(
    dict.fromkeys("\u2010\u2011\u2012\u2013\u2212", "-")
    | dict.fromkeys("\u2044\u2215", "/")
    | {"\u00d7": r"\times ", "·": r"\cdot ", "π": r"\pi ", "∞": r"\infty ", "≈": r"\approx ", "°": r"^\circ "}
    | {"。": ". ", "负": "-", "万": r"\cdot 10^{4}", "亿": r"\cdot 10^{8}"}
)


def _power_of_ten(scales: dict[str, int]) -> Callable[[re.Match[str]], str]:
    return lambda found: rf"{found['number']}\cdot 10^{{{scales[found['scale'].lower()]}}}"


# Unicode's own normal form would make 5² into 52, and 1½ into 11/2.
_SMALL_DIGITS: list[Respelling] = [(r"[⁻⁰¹²³⁴-⁹]+", r"^{\g<0>}"), (r"[₀-₉]+", r"_{\g<0>}"), (r"[¼-¾⅐-⅞]", r" \g<0>")]
_MARKUP: list[Respelling] = [
    (r"<<[^<>]*>>", ""),  # GSM8K's notes of a calculation
    (r"</\w+>|<(\w+)>(?=[^<]*</\1>)", " "),
    (r"(?<=[\d)])\*\*(\d+|-\d+)", r"^{\1}"),  # a power, as in Python
    (r"(?<![\w)}*])([*_])(?=\S)([^*_\n]+)(?<=\S)\1(?![\w({*])", r"\2"),  # italics
    (r"\*\*|__|`", ""),
    (r"\\(?:underline|textbf|mathbf|textcolor\{\w+\})\{([^{}]*)\}", r"\1"),
    (r"(?m)(?<=\n)[-*>] |^[*>] |^- (?=.*[a-z]{3})", ""),  # an item or a quotation
    (r"(?i)\b(answer|result) [-—] ", r"\1: "),
    (r"(?<![\w.,])—(?=\d)", "-"),
]
_WORDS: list[Respelling] = [
    # Not $2k$, which is a formula.
    (r"(?i)(?P<number>[$€£][\d.,]+)(?P<scale>bn|[kmb])\b(?![^$\n]*\$(?!\d))", _power_of_ten(_MONEY_SCALES)),
    (rf"(?i)\\(?:text|mbox)\{{( ?(?:{'|'.join(_SCALES)})\b)[^{{}}]*\}}", r"\1"),
    *[(rf"(?i)(?P<number>[\d}}]) *(?P<scale>{'|'.join(_SCALES)})s?\b", _power_of_ten(_SCALES))] * 2,  # they can chain
    (r"(?<=\d) dozen\b", r"\\cdot 12"),
    (r"(?<=\d) and (?:a|one)[ -]half\b", " 1/2"),
    (r"(?<=\d) and (?=\d/\d)", " "),
    (r"(?<=\d) squared\b", "^2"),
    (r"(?<=\d) cubed\b", "^3"),
    (r"(?:√|(?<![\\a-z])sqrt)\(([^()]*)\)", r"\\sqrt{\1}"),
    (r"(?:√ ?|(?<![\\a-z])(?:sqrt|(?:the )?square root of|(?<=\d )root) )(\d+|\w\b)", r"\\sqrt{\1}"),
    (r"(?<![\\a-z])pi\b", r"\\pi"),
    (rf"(?<=[\d%]) ({'|'.join(_OPERATORS)}) (?=[\d\\$])", lambda found: f" {_OPERATORS[found[1]]} "),
    (r"(?i)\b(?:negative|minus) (?=\$?\.?\d)", "-"),
    (r"\bnot (?=\$?-?\d)", r"\\neq "),
    (r"\b(?:less|fewer) than (?=\$?-?\d)", "< "),
    (r"\b(?:more|greater) than (?=\$?-?\d)", "> "),
    (r"\bfrom \S*\d\S* to ", "to "),  # a change, whose result is its end
]


def plain_notation(text: str) -> str:
    text = unicodedata.normalize("NFKC", respell(text, _SMALL_DIGITS)).translate(_SIGNS)
    return respell(text, _MARKUP + _WORDS)


def respell(text: str, respellings: Sequence[Respelling]) -> str:
    for pattern, replacement in respellings:
        text = re.sub(pattern, replacement, text)
    return text


class Marked(NamedTuple):
    text: str
    is_box: bool


def marked_part(text: str) -> Marked | None:
    """What the innermost mark holds. Boxes that end a text in a row make a list."""
    found = _TAGGED.findall(text) or _HASHED.findall(text.rstrip())
    text = found[-1] if found else text
    boxes, end = list[str](), 0
    while box := _BOX.search(text, end):
        if not _BETWEEN_BOXES.fullmatch(text, end, box.start()):
            boxes.clear()
        content, end = _box_content(text, box)
        boxes += [content] * (content not in boxes)
    return Marked(", ".join(boxes), True) if boxes else Marked(text, False) if found else None


def _box_content(text: str, box: re.Match[str]) -> tuple[str, int]:
    """And where the box ends. One that was cut off holds nothing."""
    if not box[1]:  # as in $\boxed 5$
        content = re.split(r"[$\n]", text[box.end() : box.end() + 200])[0]
        return content.strip(), box.end() + len(content)
    depth = 1
    for brace in _BRACE.finditer(text, box.end()):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return text[box.end() : brace.start()].strip(), brace.end()
    return "", len(text)
