"""Counts what did not reach the model as the user wrote it, so that each kind is announced once."""

from collections import Counter


class Notices:
    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._first: dict[str, str] = {}

    def add(self, message: str, example: str) -> None:
        """`message` says what happened and which option changes it. `{count}` and `{example}` are filled in."""
        self._counts[message] += 1
        self._first.setdefault(message, example)

    def lines(self) -> list[str]:
        counted = (
            (message.replace("{count}", f"{count:,}"), self._first[message]) for message, count in self._counts.items()
        )
        return [message.replace("{example}", example) for message, example in counted]
