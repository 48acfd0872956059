"""Reads the number that a text ends in: whole, or not at all."""

import decimal
import re
import unicodedata
from decimal import Decimal
from fractions import Fraction

from lora_kit.scores.marks import marked_part

_WINDOW = 2000  # characters on either side of the last digit
_EXACT = decimal.Context(prec=3 * _WINDOW, traps=[decimal.Inexact, decimal.InvalidOperation, decimal.DivisionByZero])
_SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_UNIT = r"(?:[kcm]?m|ft|in|yd|mi|s|units?|met(?:er|re)s?|feet|inches)"
_RESPELLINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"<<[^<>]*>>", ""),  # GSM8K's notes of a calculation
        (r"[\u2010-\u2013\u2212]", "-"),
        (r"[\u2044\u2215]", "/"),
        (r"(?<![\d)])\*\*|\*\*(?![\d(-])|__|`", ""),  # bold and code, but not a power
        (r"\\(?:text[a-z]*|math[a-z]+|mbox)\s*\{([^{}]*)\}", r"\1"),
        (r"\{([,.])\}", r"\1"),
        (r"\\!|\\left|\\right(?![a-z])|\\displaystyle|\\[()\[\]]|\\?[$€£¥₹₩]|\b(?:US|USD|EUR|GBP|Rs\.?)(?=[$\d])", ""),
        (r"\\[,;: ]|~|\t|\\q?quad", " "),
        (r"\^\s*\{?\s*\\circ\s*\}?", "°"),
        (rf"(?:(?<=[\d/])|(?<=\d )|(?<=\d  ))({_UNIT})\^\{{?[23]\}}?", r"\1"),  # an area's exponent is no number
        (r"(?<![-+])(?=\\[dtc]?frac)", " "),
        (
            r"\\[dtc]?frac\s*(?:\{\s*([-\d.,'\u2019 ]+?)\s*\}|(\d))\s*(?:\{\s*([-\d.,'\u2019 ]+?)\s*\}|(\d))",
            r"\1\2/\3\4",
        ),
        (r" {2,}", " "),
        (r"(?i)\bnegative (?=\.?\d)", "-"),
        (r"(^ ?|[=(:≈] ?| is )- (?=\.?\d[\d.,]*/)|([=(] ?)- (?=\.?\d)", r"\1\2-"),
    )
]
_PLAIN = r"""(?:
    [1-9]\d{0,2} (?:(?:\.\d{3})+ | (?:\ \d{3})+) ,\d+ | [1-9]\d{0,2} (?:\.\d{3}){2,} (?!\d)  # 1.250,5 or 1.250.000
  | [1-9]\d{0,2} (?:(?:,\d{3})+ | (?:\ \d{3})+ | (?:['\u2019]\d{3})+) (?!\d) (?:\.\d+)?  # 1,250.5 or 1 250.5
  | \d+ (?:\.\d+)? | (?<![\w.]) \.\d+
)"""
_NUMBER = re.compile(
    rf"""(?P<sign>[-+])? (?:
        (?P<whole>\d+)\ (?!0|\d{{3}}\ ?/\ ?\d\d?\b)  # a mixed number, which 1 250/10 is not
        (?P<part>\d+)\ ?/\ ?(?P<parts>\d+) (?!\d|[.,]\d)
      | (?P<value>{_PLAIN}) (?:
            \ ?/\ ?(?P<divisor>-?{_PLAIN})
          | (?:[eE] | \ ?(?:[x*\u00d7·]|\\times|\\cdot)\ ?10(?:\^|\*\*)) [{{(]? (?P<exponent>[-+]?\d{{1,6}}) (?!\d)
            (?:(?<=\d)[}})])?
        )?
    ) (?:\ (?P<scale>(?i:{"|".join(_SCALES)}))\b)?""",
    re.VERBOSE,
)
_OPERATOR = r"(?:[-+*/^\u00d7÷·±<≤≥≠√]|(?<![-=])>|\\(?!approx|Rightarrow|implies|to\b|therefore)[a-zA-Z]+)"
_VARIABLE = r"(?![mghsL]\b|[aAI]\ \w)[a-zA-Z]\b"  # not a unit or a word
# What makes a number a part of something else.
_PART_BEFORE = re.compile(
    rf"""(?: [a-zA-Z_\\] | _\{{ | \d[.,:'\u2019\ ]?                                # a word, an index, a longer number
      | {_OPERATOR} (?<!^\*) [ ({{\[]* | \}}\ ?\{{ | \b(?:sqrt|log|ln|sin|cos|tan|exp)[ (]+
      | [\d%]\ ?(?:x|\ (?:plus|minus|times|over|out\ of|divided\ by))\ ?           # an expression
      | \d[xyz]\b[^=]*=\ ?                                                         # an equation that is not solved
      | (?: [\d%],?\ (?:or|and|to) | [(\[][^()\[\]]*[,;]                           # a list, a pair or a range
          | ^(?:\\[a-zA-Z]+|[a-zA-Z]\b|[^a-zA-Z,;])++(?:[,;][^a-zA-Z,;]*+)*[,;] ) \ ?(?:[a-z]\ ?=\ ?)?
    )$""",
    re.VERBOSE,
)
_SIGN_IS_OPERATOR = re.compile(r"(?:[a-zA-Z-]|(?:[\d)}π%]|(?<![a-zA-Z'])[b-zB-HJ-Z]) ?)$")
_PART_AFTER = re.compile(
    rf"""[)}}]? (?: [_^] | \}}\{{ | \.\.\. | \.\\                                   # a base, a power, further digits
      | {_VARIABLE} | \ [ixyzKMB]\b(?!\ \w) | \(\w\b | \ ?(?:[π√]|pi\b|sqrt|\\(?!end)[a-zA-Z])  # a factor
      | \ ?{_OPERATOR}\ ?(?:[\\(π]|{_VARIABLE}) | ,\ ?-?[\\∞]                      # an expression or a pair
    )""",
    re.VERBOSE,
)


def final_number(text: str) -> Decimal | Fraction | None:
    """The value of the last number in the text, or in its marked part. None if there is none, or if it is ambiguous
    (2,5) or a part of something else, such as a pair, a date or an expression.
    """
    part = marked_part(text)
    line = _last_line_with_digits(text if part is None else part)
    if not (numbers := list(_NUMBER.finditer(line))) or len((last := numbers[-1])[0]) > _WINDOW / 2:
        return None
    before, after = line[: last.start()][-200:], line[last.end() :]
    if _PART_BEFORE.search(before) or _PART_AFTER.match(after) or (last["sign"] and _SIGN_IS_OPERATOR.search(before)):
        return None
    top, bottom = _decimal(last["value"] or last["part"]), _decimal(last["divisor"] or last["parts"] or "1")
    if not bottom or (last["whole"] and top >= bottom):
        return None
    top = _EXACT.fma(Decimal(last["whole"]), bottom, top) if last["whole"] else top
    top = top.copy_negate() if last["sign"] == "-" else top
    try:
        top = _EXACT.scaleb(top, int(last["exponent"] or 0) + _SCALES.get((last["scale"] or "").lower(), 0))
    except decimal.DecimalException:  # beyond 10 to the millionth power
        return None
    try:
        return _EXACT.divide(top, bottom)
    except decimal.Inexact:
        return Fraction(top) / Fraction(bottom)


def _last_line_with_digits(text: str) -> str:
    """In plain signs, with no markup."""
    end = next((at for at in reversed(range(len(text))) if unicodedata.category(text[at]) in ("Nd", "No")), None)
    if end is None:
        return ""
    line = text[max(0, end - _WINDOW) : end].rpartition("\n")[2] + text[end : end + _WINDOW].partition("\n")[0]
    # Normalising alone would make 5² into 52, and 1½ into 11/2.
    line = re.sub(r"[⁻⁰¹²³⁴-⁹]+", r"^\g<0>", re.sub(r"[¼-¾⅐-⅞]", r" \g<0>", re.sub(r"[₀-₉]+", r"_\g<0>", line)))
    line = unicodedata.normalize("NFKC", line)
    for pattern, replacement in _RESPELLINGS:
        line = pattern.sub(replacement, line)
    return line.strip()


def _decimal(spelt: str) -> Decimal:
    has_decimal_comma = spelt.count(".") > 1 or re.search(r"[. ]\d{3},", spelt)
    digits = spelt.replace(".", "").replace(",", ".") if has_decimal_comma else spelt.replace(",", "")
    return Decimal(re.sub(r"[ '\u2019]", "", digits))
