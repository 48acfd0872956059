"""Makes rows from parsed values: checks them, normalises their keys and applies --columns."""

from collections.abc import Iterable, Set

from lora_kit.common import LoraKitError, name_some, suggest
from lora_kit.data.reading.rows import (
    MAX_CHARACTERS,
    TOO_LONG,
    RepeatedKey,
    Row,
    RowError,
    brief,
    check_value,
    normal_name,
)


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

    def __init__(self, mapping: dict[str, str]) -> None:
        self._mapping = mapping
        self._unmet = set(mapping.values())
        self._first_columns: list[str] = []

    def make(self, where: str, value: object, is_flat: bool) -> Row:
        fields = _checked_fields(where, value)
        if not self._mapping:
            return Row(where, fields, is_flat=is_flat)
        self._first_columns = self._first_columns or list(fields)
        self._unmet.difference_update(fields)
        renamed = {ours: fields[theirs] for ours, theirs in self._mapping.items() if theirs in fields}
        others = {name: item for name, item in fields.items() if name not in self._mapping.values()}
        return Row(where, others | renamed, frozenset(renamed), is_flat)

    def describe_unmet(self) -> str:
        """A sentence, with a leading space, on a mapped column that no row so far has. Empty if there is none."""
        if not self._unmet or not self._first_columns:
            return ""
        column = min(self._unmet)
        return (
            f" --columns names '{column}', which was not found.{suggest(column, self._first_columns)}"
            f" Choose from: {name_some(map(brief, self._first_columns), 12)}."
        )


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
        if name in fields:
            raise RowError(f"{where}: the row has the field {brief(name)} twice, in different spellings. Keep one.")
        fields[name] = item
        size += check_value(item, where, name if name.isprintable() else ascii(name)[1:-1])
    if size > MAX_CHARACTERS:
        raise RowError(f"{where}: {TOO_LONG}. Shorten it.")
    return fields
