"""Drafts from the text itself: what followed, the last time that it ended as it does now."""

import collections
from collections.abc import Iterable

Matches = dict[int, int]  # for each earlier place where the text ended alike: over how many tokens
_RECENT = 32  # of a token's places, at which a new match may begin
_LONGEST = 8  # a longer match says no more
_FOLLOWS = (0.0, 0.33, 0.54, 0.6, 0.67, 0.71, 0.75, 0.79, 0.86)  # how often a match goes on, by its length
_LONGER_WINS = 3.0  # how much more a match counts than one that is a token shorter


class Lookup:
    def __init__(self, prompt: Iterable[int]) -> None:
        self._text, self._places = list[int](), collections.defaultdict[int, list[int]](list)
        self.matches: Matches = {}
        tokens = list(prompt)
        for token in tokens[:-_LONGEST]:
            self._note(token)
        for token in tokens[-_LONGEST:]:
            self.append(token)

    def append(self, token: int) -> None:
        self.matches = self.after(self.matches, token)
        self._note(token)

    def after(self, matches: Matches, token: int) -> Matches:
        """The matches of a text that has this token more."""
        text = self._text
        longer = {at + 1: length + 1 for at, length in matches.items() if at + 1 < len(text) and text[at + 1] == token}
        longest = sorted(longer.items(), key=lambda match: match[::-1])[-_RECENT:]
        return dict.fromkeys(self._places.get(token, [])[-_RECENT:], 1) | dict(longest)

    def guesses(self, matches: Matches) -> dict[int, float]:
        """The tokens that may come next, each with its chance."""
        votes, longest = collections.defaultdict[int, float](float), 0
        for at, length in matches.items():
            if at + 1 < len(self._text):
                votes[self._text[at + 1]] += _LONGER_WINS ** min(length, _LONGEST) * (1 + at / len(self._text))
                longest = max(longest, min(length, _LONGEST))
        total = sum(votes.values())
        return {token: _FOLLOWS[longest] * own / total for token, own in votes.items()}

    def _note(self, token: int) -> None:
        self._places[token].append(len(self._text))
        self._text.append(token)
