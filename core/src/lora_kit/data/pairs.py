"""Preference data: a chosen and a rejected answer to one prompt."""

from collections.abc import Sequence
from typing import Any

from lora_kit.data.examples import Encoder, Example
from lora_kit.data.prepare import prepare
from lora_kit.data.reading import Row, to_preference
from lora_kit.data.store import ExampleStore
from lora_kit.settings import DataSettings


class Pairs(Sequence[tuple[Example, Example]]):
    def __init__(self, store: ExampleStore) -> None:
        self.store, self.fingerprint = store, store.fingerprint

    @property
    def longest_answer(self) -> int:
        """Of the chosen ones."""
        return int(self.store.lengths()[1][::2].max())

    def __len__(self) -> int:
        return len(self.store) // 2

    def __getitem__(self, index: Any) -> Any:
        first = 2 * range(len(self))[index]
        return self.store[first], self.store[first + 1]


def prepare_pairs(sources: Sequence[str], encoder: Encoder, settings: DataSettings) -> Pairs:
    def convert(row: Row) -> list[tuple[Example, ...]]:
        return [tuple(encoder.last_answer(conversation) for conversation in to_preference(row))]

    return Pairs(prepare(sources, encoder, settings, "preferences", convert))
