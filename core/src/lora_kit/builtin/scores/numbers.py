"""Reads the number that a text ends in: whole, or not at all."""

import decimal
import re
import unicodedata
from decimal import Decimal
from fractions import Fraction

from lora_kit.builtin.scores.notation import Respelling, marked_part, plain_notation, respell

_WINDOW = 2000  # characters on either side of the last digit
_EXACT = decimal.Context(prec=3 * _WINDOW, traps=[decimal.Inexact, decimal.InvalidOperation, decimal.DivisionByZero])
_UNIT = r"(?:[kcm]?m|ft|in|yd|mi|s|units?|met(?:er|re)s?|feet|inches)"
_FRACTION_PART = r"\s*(?:\{\s*([-\d.,'\u2019 ]+?)\s*\}|(\d))"
_WITHOUT_LATEX: list[Respelling] = [
    (r"\\(?:text[a-z]*|math[a-z]+|mbox)\s*\{([^{}]*)\}", r"\1"),
    (r"\{([,.])\}", r"\1"),
    (r"\\!|\\left|\\right(?![a-z])|\\displaystyle|\\[()\[\]]", ""),
    (r"\b(?:[A-Z]{1,2}(?=\$)|(?:USD|EUR|GBP|Rs\.?)(?=[$\d]))|\\?[$€£¥₹₩]", ""),
    (r"\\[,;: ]|~|\t|\\q?quad", " "),
    (r"\^\s*\{?\s*\\circ\s*\}?", "°"),
    (rf"(?:(?<=[\d/(])|(?<=\d )|(?<=\d  ))({_UNIT})\^\{{?[23]\}}?", r"\1"),  # an area's exponent is no number
    (r"(?<![-+])(?=\\[dtc]?frac)", " "),
    (rf"\\[dtc]?frac{_FRACTION_PART}{_FRACTION_PART}", r"\1\2/\3\4"),
    (r" {2,}", " "),
    (r"(^ ?|[=(:] ?| is )- (?=\.?\d[\d.,]*/)|([=(] ?)- (?=\.?\d)", r"\1\2-"),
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
          | (?:[eE] | \ ?(?:[x*]|\\times|\\cdot)\ ?10\^) [{{(]? (?P<exponent>[-+]?\d{{1,6}}) (?!\d)
            (?:(?<=\d)[}})])?
        )?
    )""",
    re.VERBOSE,
)
_OPERATOR = r"(?:[-+*/^÷±<≤≥≠√]|(?<![-=])>|\\(?!approx|Rightarrow|implies|to\b|therefore)[a-zA-Z]+)"
_VARIABLE = r"(?![mghsLJNVW]\b|[aAI]\ \w)[a-zA-Z]\b"  # not a unit or a word
# What makes a number a part of something else.
_PART_BEFORE = re.compile(
    rf"""(?: [a-zA-Z_\\] | _\{{ | \d(?:[.,:'\u2019\ ] | \}}\  | \ :\ )?            # a word, an index, a longer number
      | {_OPERATOR} [ ({{\[]* | \}}\ ?\{{ | \b(?:sqrt|log|ln|sin|cos|tan|exp)[ (]+
      | [\d%]\ ?x\ ?                                                               # an expression
      | \d[xyz]\b (?:(?![a-z]{{2}})[^=])* =\ ?                                     # an equation that is not solved
      | (?: [\d%],?\ (?:or|and|to) | [(\[](?:\\[a-z]++|(?![a-z]{{2}})[^()\[\]])*[,;]  # a list, a pair or a range
          | ^(?:\\[a-zA-Z]+|[a-zA-Z]\b|[^a-zA-Z,;])++(?:[,;][^a-zA-Z,;]*+)*[,;] ) \ ?(?:[a-z]\ ?=\ ?)?
    )$""",
    re.VERBOSE,
)
_SIGN_IS_OPERATOR = re.compile(r"(?:[a-zA-Z-]|(?:[\d)}%]|(?<![a-zA-Z'])[b-zB-HJ-Z]) ?)$")
_PART_AFTER = re.compile(
    rf"""[)}}]? (?: [_^] | \}}\{{ | \.\\                                            # a base, a power, repeating digits
      | {_VARIABLE} | \ [ixyzKMB]\b(?!\ \w) | \(\w\b | \ (?:ten|hundred|thousand)ths?\b
      | \ ?(?:√|sqrt|\\(?!end)[a-zA-Z])  # a factor
      | \ ?{_OPERATOR}\ ?(?:[\\(]|{_VARIABLE}) | ,\ ?-?\\                      # an expression or a pair
    )""",
    re.VERBOSE,
)


def final_number(text: str) -> Decimal | Fraction | None:
    """The value of the last number in the text, or in its marked part. None if there is none, or if it is ambiguous
    (2,5) or a part of something else, such as a pair, a date or an expression.
    """
    marked = marked_part(text)
    if marked:  # where a dash is a minus, however it is spaced
        text = re.sub(r"^-(?: |\\[,;])+", "-", marked.text) if marked.is_box else marked.text
    line = _last_line_with_digits(text)
    if not (numbers := list(_NUMBER.finditer(line))):
        return None
    last = numbers[-1]
    before, after = line[: last.start()][-200:], line[last.end() :]
    if _PART_BEFORE.search(before) or _PART_AFTER.match(after) or (last["sign"] and _SIGN_IS_OPERATOR.search(before)):
        return None
    return None if "." in last[0] and after.startswith("...") else _value(last)


def sole_number(notation: str) -> Decimal | Fraction | None:
    """The value of a text in `plain_notation` that is one number and nothing else."""
    found = _NUMBER.fullmatch(respell(notation, _WITHOUT_LATEX).strip())
    return _value(found) if found else None


def _value(number: re.Match[str]) -> Decimal | Fraction | None:
    if len(number[0]) > _WINDOW / 2:
        return None
    top, bottom = _decimal(number["value"] or number["part"]), _decimal(number["divisor"] or number["parts"] or "1")
    if not bottom or (number["whole"] and top >= bottom):
        return None
    top = _EXACT.fma(Decimal(number["whole"]), bottom, top) if number["whole"] else top
    top = top.copy_negate() if number["sign"] == "-" else top
    try:
        top = _EXACT.scaleb(top, int(number["exponent"] or 0))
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
    start = max(0, end - _WINDOW, text.rfind("\n", 0, end))  # with the line feed, which tells an item from a minus
    line = text[start:end] + text[end : end + _WINDOW].partition("\n")[0]
    return respell(plain_notation(line), _WITHOUT_LATEX).strip()


def _decimal(spelt: str) -> Decimal:
    has_decimal_comma = spelt.count(".") > 1 or re.search(r"[. ]\d{3},", spelt)
    digits = spelt.replace(".", "").replace(",", ".") if has_decimal_comma else spelt.replace(",", "")
    return Decimal(re.sub(r"[ '\u2019]", "", digits))
