"""The marks with which a text points out its result: <answer> tags, a box, or a last line after ####."""

import re

_BOX = re.compile(r"\\(?:boxed|fbox)\s*(\{)?")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_BETWEEN_BOXES = re.compile(r"(?:[\s$,;*]|\\[()\[\]]|\\q?quad|\\text|[{}]|\b(?:and|or)\b|\b[a-z](?:_\w)?\s*=)*")


def marked_part(text: str) -> str | None:
    """What the innermost mark holds, or None if there is no mark. Boxes that end a text in a row make a list."""
    part = None
    if "<answer>" in text:
        text = part = text.rpartition("<answer>")[2].partition("</answer>")[0]
    elif (line := text.rstrip().rpartition("\n")[2]).count("####"):
        text = part = line.rpartition("####")[2]
    boxes, end = list[str](), 0
    while box := _BOX.search(text, end):
        if not _BETWEEN_BOXES.fullmatch(text, end, box.start()):
            boxes.clear()
        content, end = _box_content(text, box)
        boxes += [content] * (content not in boxes)
    return ", ".join(boxes) if boxes else part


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
