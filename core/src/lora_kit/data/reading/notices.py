"""Counts what did not reach the model as the user wrote it, so that each kind is announced once."""

from collections import Counter

_MOST_KINDS = 50  # each row could name a column of its own


class Notices:
    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._first: dict[str, str] = {}
        self._of_this_row: set[str] = set()

    def add(self, message: str, example: str) -> None:
        """`message` says what happened and which option changes it. `{count}` and `{example}` are filled in."""
        self._counts[message] += 1
        self._first.setdefault(message, example)

    def next_row(self) -> None:
        self._of_this_row.clear()

    def add_for_row(self, message: str, where: str, text: str = "") -> None:
        """As `add`, but a row counts once."""
        if message not in self._of_this_row and (message in self._counts or len(self._counts) < _MOST_KINDS):
            self._of_this_row.add(message)
            self.add(message, f"{where} ({text})" if text else where)

    def kinds(self) -> list[str]:
        return list(self._counts)

    def lines(self) -> list[str]:
        counted = (
            (message.replace("{count}", f"{count:,}"), self._first[message]) for message, count in self._counts.items()
        )
        return [message.replace("{example}", example) for message, example in counted]
