"""Streams rows from a JSON array, or from indented objects one after another."""

import json
import re
from collections.abc import Iterator
from typing import TextIO

from lora_kit.commands import LoraKitError
from lora_kit.readers import JsonLines, RowError

RawRow = tuple[str, object] | RowError
_CHUNK, _LONGEST = 1 << 18, JsonLines.max_characters
_NOT_SPACE = re.compile(r"[^\s\ufeff]")


class AnyJson(JsonLines):
    def rows(self) -> Iterator[RawRow]:
        """The contents decide the form, since .json and .jsonl are often given to each other's files."""
        first, second, *_ = [*filter(None, (line.strip() for line in self.head(1000))), "", ""]
        is_indented_object = first.endswith(("{", "[")) or (not first.endswith("}") and second.startswith('"'))
        if not first or first.startswith("[") or is_indented_object:
            return _Scanner(self.text, self.name).records()
        return super().rows()


class _Scanner:
    """Parses one value at a time from a window that slides over the file.

    Its errors concern the whole file: after broken syntax nothing says where the next row starts.
    """

    def __init__(self, text: TextIO, name: str) -> None:
        self._text = text
        self._name = name
        self._window = ""
        self._position = 0
        self._line = 1

    def records(self) -> Iterator[RawRow]:
        while character := self._peek():
            if character == "[":
                yield from self._array_items()
            else:
                yield self._value()

    def _array_items(self) -> Iterator[RawRow]:
        self._position += 1
        while (character := self._peek()) != "]":
            if not character:
                raise LoraKitError(f"{self._where()}: the file ends before its closing ']'. Copy or export it again.")
            yield self._value()
            character = self._peek()
            if character == ",":
                self._position += 1
            elif character not in ("]", ""):
                raise LoraKitError(f"{self._where()}: expected ',' or ']' but found {character!r}. Correct the JSON.")
        self._position += 1

    def _value(self) -> RawRow:
        where = self._where()
        while True:
            try:
                value, end = JsonLines.decoder.raw_decode(self._window, self._position)
            except RecursionError:
                raise LoraKitError(f"{where}: the row is nested deeper than the limit. Flatten it.") from None
            except json.JSONDecodeError as error:
                # The window can end inside a string, or a few characters into a word or an escape.
                may_go_on = error.msg.startswith("Unterminated") or error.pos > len(self._window) - 16
                if may_go_on and self._widen():
                    continue
                line = self._line + error.doc.count("\n", self._position, error.pos)
                problem = f"{JsonLines.problem(error)}, line {line}"
                raise LoraKitError(f"{where}: not valid JSON ({problem}). Correct it or export it again.") from None
            if end < len(self._window) or not self._widen():
                self._advance(end)
                return where, value

    def _peek(self) -> str:
        """Move to the next character that is not space and return it. Empty at the end of the file."""
        while not (found := _NOT_SPACE.search(self._window, self._position)):
            self._advance(len(self._window))
            if not self._widen():
                return ""
        self._advance(found.start())
        return found[0]

    def _advance(self, position: int) -> None:
        self._line += self._window.count("\n", self._position, position)
        self._position = position

    def _widen(self) -> bool:
        """Read on, doubling the window so that a long row is parsed only a few times. False at the end of the file."""
        held = len(self._window) - self._position
        if held > _LONGEST:
            raise LoraKitError(
                f"{self._where()}: the row is over the limit of {_LONGEST:,} characters. Shorten it, or save the rows "
                "as JSON Lines."
            )
        more = self._text.read(min(max(_CHUNK, held), _LONGEST + 1 - held))
        if more:
            self._window, self._position = self._window[self._position :] + more, 0
        return bool(more)

    def _where(self) -> str:
        return f"{self._name}, line {self._line}"
