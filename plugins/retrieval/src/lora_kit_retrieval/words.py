"""A text's content words."""

import re

_WORD = re.compile(r"[^\W_]+(?:[-./][^\W_]+)*")
_STOP_TEXT = """
    a an the this that these those each both few more most other some such any all no nor not only own same
    i me my myself we us our ours ourselves you your yours yourself yourselves he him his himself she her hers herself
    it its itself they them their theirs themselves what which who whom when where why how here there then once
    am is are was were be been being have has had having do does did doing can will should
    and but if or because as until while so than too very just now again further
    of at by for with about against between into through during before after above below to from up down in out on off
    over under s t d ll m re ve don doesn didn isn aren wasn weren hasn haven hadn couldn shouldn wouldn
"""
_STOP_WORDS = frozenset(_STOP_TEXT.split())


def content_words(text: str) -> set[str]:
    """In lower case, without punctuation and English stop words."""
    return set(_WORD.findall(text.lower())) - _STOP_WORDS
