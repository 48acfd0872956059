"""Finds the mathematical result in a text, and has math-verify say whether two are equivalent."""

import atexit
import contextlib
import functools
import json
import re
import subprocess
import sys
import threading
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

from lora_kit.builtin.scores.notation import Respelling, marked_part, plain_notation, respell
from lora_kit.builtin.scores.numbers import sole_number
from lora_kit.commands import LoraKitError

_LONGEST = 2000  # characters of a result
_MOST_WORDS = 3  # of a result that has no mathematics, such as "no solution"
_ANNOUNCED = re.compile(r"(?i)\banswers?\b\**\s*(?:(?:is|are)\b\**\s*:?|[:=])")
_BOLD = re.compile(r"(?<![\w)])\*{2,3}(?=\S)(.+?)\*\*")
_FORMULA = re.compile(
    r"(?<!\\)\$\$(.+?)\$\$|(?<!\\)\$(?! )(.+?)(?<![\\ ])\$(?!\d)|(?<!\\)\\\((.+?)\\\)|(?<!\\)\\\[(.+?)\\\]", re.DOTALL
)
_PIECE = re.compile(
    r"""(?P<kept> \\begin\{[\s\S]*?\\end\{\w+\} | \\(?:text[a-z]*|mbox|math[a-z]+|operatorname)\s*\{[^{}]*\}
        | \\(?:left|right)\. | \\[a-zA-Z]+ | \\. | \b(?:sqrt|sin|cos|tan|log|ln|exp)\b
        | (?:[+*/^_=({]\ ?|-|-\ (?=\w\w\b)|\d) (?!the|is\b|so\b)[a-z]{2,3}\b  # a product such as xy, by an operator
        | \b(?!is\b)[a-z]{2,3} (?=\ ?[+*/^_=)}]|\ -\ ) )
      | (?P<list> ,?\ (?:and|or)\ | (?<=\d)\ to\ (?=\d) )
      | (?<=\ )a (?=\ (?!and\ |or\ )[a-z]{3})  # as in $18 a day
      | [^\W\d_]{2,} (?:['\u2019]\w+)? (?:\ [aI](?=\ [a-z]{2}))? | \.\s | \n | (?<!\d):\s  # prose""",
    re.VERBOSE,
)
_TIDYING: list[Respelling] = [
    (r"(?<!\\)\$|[€£¥₹]", ""),
    (r"\n", " "),
    (r"^(?:[\s,:;=]|\\approx)+|[\s,:;(]+$|(?<!\\right)\.$", ""),
]
_lock = threading.Lock()


def final_expression(text: str, must_be_clear: bool = False) -> str | None:
    """The LaTeX of the result: what is marked, what follows "Answer:", what is bold, or else the last formula.

    With `must_be_clear`, a text that has several formulas and points out none has no result.
    """
    marked = marked_part(text)
    if marked and marked.is_box:
        return _tidy(plain_notation(marked.text[: _LONGEST + 1]))
    *earlier, text = _ANNOUNCED.split(marked.text if marked else text)
    bold = [] if earlier else _BOLD.findall(text.strip().rpartition("\n")[2])
    if bold and (re.search(r"[\d\\]", bold[-1]) or text.rstrip(". \n").endswith("**")):
        text = bold[-1]
    text = plain_notation(text).strip()
    stretches = _stretches(text)
    formulas = _formulas(stretches)
    if not formulas:
        return _tidy(text) if len(text.split()) <= _MOST_WORDS else None
    if earlier and _formulas(stretches[:1]):  # what follows it explains it
        return formulas[0]
    return None if must_be_clear and len(formulas) > 1 else formulas[-1]


def _stretches(text: str) -> list[str]:
    """What lies between words. Those within a formula's delimiters are no prose, and \\1 marks where it starts."""

    def cut(piece: re.Match[str]) -> str:
        return piece["kept"] or (", " if piece["list"] else "\0")

    pieces, at = [], 0
    for formula in _FORMULA.finditer(text):
        pieces += [_PIECE.sub(cut, text[at : formula.start()]), "\1", next(filter(None, formula.groups()))]
        at = formula.end()
    return "".join([*pieces, _PIECE.sub(cut, text[at:])]).split("\0")


def _formulas(stretches: list[str]) -> list[str]:
    found = [each for each in stretches if re.search(r"[\d\\]", each)] or [each for each in stretches if "\1" in each]
    return list(filter(None, (_tidy(each.replace("\1", "")) for each in found)))


def _tidy(latex: str) -> str | None:
    if len(latex) > _LONGEST:
        return None
    latex = respell(latex, _TIDYING)
    return _spelt(sole_number(latex)) or latex or None


def _spelt(number: Decimal | Fraction | None) -> str | None:
    """math-verify would take 1 250 for a sum, and the e of 4.2e1 for Euler's number."""
    if isinstance(number, Fraction):
        return rf"\frac{{{number.numerator}}}{{{number.denominator}}}"
    return f"{number:f}" if number is not None and abs(number.adjusted()) < _LONGEST else None


@functools.lru_cache(maxsize=4096)
def are_equivalent(reference: str, answer: str) -> bool:
    """math-verify limits its time by a signal, which only a main thread gets. So it has a process of its own."""
    if reference == answer:
        return True
    with _lock:
        process = _checker()
        assert process.stdin and process.stdout
        verdict = ""
        try:
            with contextlib.suppress(BrokenPipeError):
                print(json.dumps([reference, answer]), file=process.stdin, flush=True)
                verdict = process.stdout.readline()
        finally:
            if not verdict:  # after Ctrl-C too, or the next question would get this one's verdict
                _end(process)
                _checker.cache_clear()
    if not verdict:
        raise LoraKitError(f"math-verify ended while comparing {answer!r}. Check its installation and the free memory.")
    return json.loads(verdict)


@functools.cache
def _checker() -> subprocess.Popen[str]:
    command = [sys.executable, "-P", str(Path(__file__).with_name("math_checker.py"))]
    # In a session of its own, since Ctrl-C asks a run to finish its step.
    process = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True
    )
    atexit.register(_end, process)
    return process


def _end(process: subprocess.Popen[str]) -> None:
    with contextlib.suppress(BrokenPipeError), process:
        process.kill()
