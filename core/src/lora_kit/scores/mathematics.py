"""Finds the mathematical result in a text, and has math-verify say whether two are equivalent."""

import atexit
import contextlib
import functools
import json
import re
import subprocess
import sys
import threading
from pathlib import Path

from lora_kit.common import LoraKitError
from lora_kit.scores.marks import marked_part

_LONGEST = 2000  # characters of a result
_MOST_WORDS = 3  # of a result that has no mathematics, such as "no solution"
_ANNOUNCED = re.compile(r"(?i)\banswers?\b\**\s*(?:(?:is|are)\b\**\s*:?|[:=])")
_BOLD = re.compile(r"(?<![\w)])\*\*(?=\S)(.+?)\*\*")
_FORMULA = re.compile(
    r"(?<!\\)\$\$(.+?)\$\$|(?<!\\)\$(?! )(.+?)(?<![\\ ])\$(?!\d)|(?<!\\)\\\((.+?)\\\)|(?<!\\)\\\[(.+?)\\\]", re.DOTALL
)
_PIECE = re.compile(
    r"""(?P<kept> \\begin\{[\s\S]*?\\end\{\w+\} | \\(?:text[a-z]*|mbox|math[a-z]+|operatorname)\s*\{[^{}]*\}
        | \\(?:left|right)\. | \\[a-zA-Z]+ | \\. | \b(?:sqrt|sin|cos|tan|log|ln|exp|pi|[mb]illion|thousand)\b
        | (?:[+*/^_=({]\ ?|-|-\ (?=\w\w\b)|\d) (?!the|is\b|so\b)[a-z]{2,3}\b  # a product such as xy, by an operator
        | \b(?!is\b)[a-z]{2,3} (?=\ ?[+*/^_=)}]|\ -\ ) )
      | (?P<list> ,?\ (?:and|or)\ )
      | [^\W\d_]{2,} (?:['\u2019]\w+)? (?:\ [aI](?=\ [a-z]{2}))? | \.\s | \n | (?<!\d):\s  # prose""",
    re.VERBOSE,
)
_RESPELLINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"(?<!\\)\$", ""),
        (r"(?:√|(?<!\\)\bsqrt)\(([^()]*)\)|√\s*(\d+|\w)", r"\\sqrt{\1\2}"),
        (r"(?<![\\a-z])pi\b", r"\\pi"),
        (r"(?:\\text\{\s*)?\bthousand\b\}?", r"\\cdot 10^3"),
        (r"(?:\\text\{\s*)?\bmillion\b\}?", r"\\cdot 10^6"),
        (r"(?:\\text\{\s*)?\bbillion\b\}?", r"\\cdot 10^9"),
        (r"^[\s,:;=]+|[\s,:;(]+$|(?<!\\right)\.$", ""),
    )
]
_SIGNS = str.maketrans(
    {"\u2212": "-", "\u00d7": r"\times ", "π": r"\pi ", "∞": r"\infty ", "²": "^2", "³": "^3", "\n": " "}
)
_lock = threading.Lock()


def final_expression(text: str, must_be_clear: bool = False) -> str | None:
    """The LaTeX of the result: what is marked, what follows "Answer:", what is bold, or else the last formula.

    With `must_be_clear`, an unmarked text that has several formulas has none.
    """
    part = marked_part(text)
    if part is not None and re.search(r"\\(boxed|fbox)", text) and "####" not in text:
        return _tidy(part)
    text = text if part is None else part
    *earlier, text = _ANNOUNCED.split(text)
    bold = [] if earlier else _BOLD.findall(text.strip().rpartition("\n")[2])
    if bold and (re.search(r"[\d\\]", bold[-1]) or text.rstrip(". \n").endswith("**")):
        text = bold[-1]
    text = re.sub(r"(?<![\w)])\*\*|\*\*(?![\w(])", "", text).strip()
    formulas = _formulas(text)
    if not formulas:
        return _tidy(text) if len(text.split()) <= _MOST_WORDS else None
    if must_be_clear and not earlier and len(formulas) > 1:
        return None
    return formulas[0 if earlier else -1]


def _formulas(text: str) -> list[str]:
    """The stretches between words that hold mathematics. Words within a formula's delimiters are no prose."""

    def cut(piece: re.Match[str]) -> str:
        return piece["kept"] or (", " if piece["list"] else "\0")

    pieces, at = [], 0
    for formula in _FORMULA.finditer(text):
        pieces += [_PIECE.sub(cut, text[at : formula.start()]), "\1", next(filter(None, formula.groups()))]
        at = formula.end()
    stretches = "".join([*pieces, _PIECE.sub(cut, text[at:])]).split("\0")
    found = [each for each in stretches if re.search(r"[\d\\π]", each)] or [each for each in stretches if "\1" in each]
    return list(filter(None, (_tidy(each.replace("\1", "")) for each in found)))


def _tidy(latex: str) -> str | None:
    if len(latex) > _LONGEST:
        return None
    latex = latex.translate(_SIGNS)
    for pattern, replacement in _RESPELLINGS:
        latex = pattern.sub(replacement, latex)
    return latex or None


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
