"""The marks with which a text points out its result: <answer> tags, a box, or ####."""

import re
from typing import NamedTuple

_TAGGED = re.compile(r"(?is)<answer>((?:(?!</?answer>).)*)")
_HASHED = re.compile(r"(?m)####(?!#)([^#\n]*\Z|[^#a-zA-Z\n]*\d$)")  # on the last line, or else no heading
_BOX = re.compile(r"\\(?:boxed|fbox)(?!\s*\{\s*\})\s*(\{)?")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_BETWEEN_BOXES = re.compile(r"(?:[\s$,;*]|\\[()\[\]]|\\q?quad|\\text|[{}]|\b(?:and|or)\b|\b[a-z](?:_\w)?\s*=)*")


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
