"""Makes rows from parsed values: checks them, normalises their keys and applies --columns."""

import dataclasses
import re
from collections.abc import Iterable, Set
from pathlib import Path
from reprlib import repr as brief
from typing import cast

from lora_kit.common import LoraKitError, name_some, suggest
from lora_kit.data.reading.rows import (
    MAX_CHARACTERS,
    TOO_LONG,
    RepeatedKey,
    Row,
    RowError,
    check_value,
    normal_name,
    parse_json,
)

_STEP = re.compile(r"[.\[\]]")


def parse_mapping(pairs: Iterable[str], known: Set[str]) -> dict[str, str]:
    """From each of our names to the user's column."""
    mapping: dict[str, str] = {}
    for pair in pairs:
        ours, _, theirs = map(normal_name, pair.partition("="))
        if not ours or not theirs:
            raise LoraKitError(f"--columns cannot take '{pair}'. Write NAME=YOUR_COLUMN, such as prompt=title.")
        if ours not in known:
            hint = f" Did you mean '{theirs}={ours}'?" if theirs in known else suggest(ours, known)
            raise LoraKitError(
                f"--columns: '{ours}' is unknown.{hint} Before '=' put one of: {', '.join(sorted(known))}."
            )
        if ours in mapping:
            raise LoraKitError(f"--columns sets '{ours}' twice. Keep one.")
        mapping[ours] = theirs
    return mapping


class RowMaker:
    """Makes the rows of one pass over the data, and notes which mapped columns it has met."""

    def __init__(self, mapping: dict[str, str], known: Set[str], blank: Row) -> None:
        """`blank` has what all the rows share."""
        self._mapping, self._known, self._ignored, self._blank = mapping, known, blank.ignored, blank
        self._unmet = set(mapping.values())
        self._first_columns: list[str] = []

    def make(self, where: str, value: object, is_flat: bool, folder: Path) -> Row:
        fields = _checked_fields(where, value)
        self._first_columns = self._first_columns or list(fields)
        found = {path: item for path in self._mapping.values() for item in _reach(fields, path, where, is_flat)}
        self._unmet.difference_update(found)
        renamed = {ours: found[theirs] for ours, theirs in self._mapping.items() if theirs in found}
        # A column of which only a part is read stays, to be announced if the rest is content, unless a layout reads it.
        taken = found.keys() | self._ignored | (self._known & {_STEP.split(p)[0] for p in found if p not in fields})
        others = {name: item for name, item in fields.items() if name not in taken}
        stored = getattr(value, "as_stored", cast(dict, value))
        return dataclasses.replace(
            self._blank,
            where=where,
            fields=others | renamed,
            mapped=frozenset(renamed),
            is_flat=is_flat,
            folder=folder,
            spellings=tuple(stored),
            as_stored={key: item for key, item in stored.items() if normal_name(key) not in self._ignored},
        )

    def describe_unmet(self) -> str:
        """A sentence, with a leading space, on a mapped column that no row so far has. Empty if there is none."""
        if not self._unmet or not self._first_columns:
            return ""
        column = min(self._unmet)
        return (
            f" --columns names '{column}', which was not found.{suggest(column, self._first_columns)}"
            f" Choose from: {name_some(map(brief, self._first_columns), 12)}."
        )


def _reach(fields: dict[str, object], path: str, where: str, is_flat: bool) -> list[object]:
    """The value at a path such as answers.text[0] or turns.-1.text, in a list that is empty if there is none."""
    if path in fields:
        return [fields[path]]
    value: object = fields
    for step in filter(None, _STEP.split(path)):
        if is_flat and isinstance(value, str) and value.lstrip().startswith(("{", "[")):
            value = parse_json(value, where, path)
        if isinstance(value, dict) and (keys := [key for key in value if normal_name(key) == step]):
            value = value[keys[0]]
        elif isinstance(value, list) and re.fullmatch(r"-?\d{1,9}", step) and -len(value) <= int(step) < len(value):
            value = value[int(step)]
        else:
            return []
    return [value]


def _checked_fields(where: str, value: object) -> dict[str, object]:
    if isinstance(value, RepeatedKey):
        raise RowError(f"{where}: the row has the field {brief(value.key)} twice. Keep one.")
    if not isinstance(value, dict):
        raise RowError(
            f'{where}: a row must be an object with named fields, not {brief(value)}. Write {{"name": ...}}.'
        )
    fields: dict[str, object] = {}
    size = 0
    for key, item in value.items():
        name = normal_name(key)
        size += check_value(item, where, name if name.isprintable() else ascii(name)[1:-1])
        if name in fields and fields[name] != item:
            raise RowError(f"{where}: the row has the field {brief(name)} twice, in different spellings. Keep one.")
        fields[name] = item
    if size > MAX_CHARACTERS:
        raise RowError(f"{where}: {TOO_LONG}. Shorten it.")
    return fields
