"""Reads, tokenises and measures a data set once, and caches the result."""

import functools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lora_kit.common import LoraKitError, cached_folder, digest, file_digest, progress, write_json
from lora_kit.data.attachments import FIRST_ID
from lora_kit.data.examples import Encoder, Example
from lora_kit.data.reading.formats import code_digests
from lora_kit.data.reading.reader import Reader
from lora_kit.data.reading.rows import Row, RowError
from lora_kit.data.store import SUMMARY, ExampleStore, content_files, write_examples
from lora_kit.settings import DataSettings

Convert = Callable[[Row], list[tuple[Example, ...]]]
"""A row's examples, in groups that are kept or dropped together."""


@dataclass
class LengthFilter:
    """Applies --overlong, and counts what it did."""

    max_length: int
    overlong: str
    enough: int  # the length at which tokenising may have stopped
    dropped: int = 0
    truncated: int = 0
    first_dropped: list[str] = field(default_factory=list)

    def __call__(self, group: tuple[Example, ...], where: str) -> tuple[Example, ...]:
        longest = max(map(len, group))
        if longest <= self.max_length:
            return group
        size = f"{'at least ' * (longest >= self.enough)}{longest:,} tokens"
        if self.overlong == "error":
            raise LoraKitError(
                f"{where} has {size}, over the limit of {self.max_length:,}. "
                "Raise --max-length, or use --overlong drop, truncate or split."
            )
        cut = tuple(example.cut(self.max_length) for example in group)
        if self.overlong == "truncate" and all(example.answer.any() for example in cut):
            self.truncated += 1
            return cut
        self.dropped += 1
        self.first_dropped = [*self.first_dropped, f"{where} ({size})"][:3]
        return ()

    def notices(self) -> list[str]:
        limit = f"over {self.max_length:,} tokens"
        why = {"truncate": ", with no answer left after truncating", "split": ", which are not plain text"}
        dropped = (
            f"Dropped {self.dropped:,} examples {limit}{why.get(self.overlong, '')}, first "
            f"{'; '.join(self.first_dropped)}. See --max-length and --overlong."
        )
        truncated = f"Truncated {self.truncated:,} examples {limit}."
        return [notice for notice, count in ((dropped, self.dropped), (truncated, self.truncated)) if count]


def prepare_examples(sources: Sequence[str], encoder: Encoder, settings: DataSettings) -> ExampleStore:
    """Instruction data."""
    read = encoder.chat.layouts.example
    return prepare(sources, encoder, settings, "answers", lambda row: [(each,) for each in encoder.encode(read(row))])


def prepare(
    sources: Sequence[str], encoder: Encoder, settings: DataSettings, kind: str, convert: Convert
) -> ExampleStore:
    reader = encoder.chat.reader(sources, settings)
    model = vars(encoder) | {"chat": encoder.chat.fingerprint, "settings": encoder.settings.plain()}
    model["attachments"] = type(encoder.chat.attachments).__name__
    names = [Path(source).name for source in sources]  # the cached notices hold them
    key = [kind, reader.fingerprint(), names, settings.plain(), model, code_digests()]

    def tokenise(convert: Convert, folder: Path) -> None:
        _tokenise(reader, convert, LengthFilter(encoder.max_length, settings.overlong, encoder.enough), folder)

    try:
        cached = functools.partial(_text_only, convert) if encoder.chat.attachments else convert
        store = ExampleStore(cached_folder("examples", key, functools.partial(tokenise, cached)))
    except _UncacheableError:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            tokenise(convert, Path(folder))
            store = ExampleStore(Path(folder))
    for notice in store.summary["notices"]:
        encoder.chat.warn_once(notice, again=True)  # reading the same rows as prompts need not repeat it
    if not len(store):
        raise LoraKitError(
            f"No example of {', '.join(sources)} fits in {encoder.max_length:,} tokens. Raise --max-length, or for "
            "plain text use --overlong split."
        )
    return store


class _UncacheableError(Exception):
    """The key has the rows, but not the files that they name. And only a process that read an attachment knows it."""


def _text_only(convert: Convert, row: Row) -> list[tuple[Example, ...]]:
    try:
        groups = convert(row)
    except RowError as error:
        raise _UncacheableError if error.code == "attachment" else error from None
    if any((example.ids >= FIRST_ID).any() for group in groups for example in group):
        raise _UncacheableError
    return groups


def _tokenise(reader: Reader, convert: Convert, lengths: LengthFilter, folder: Path) -> None:
    def examples() -> Iterator[Example]:
        with progress("Tokenising rows") as advance:
            for where, groups in reader.read(lambda row: (row.where, convert(row))):
                for group in groups:
                    yield from lengths(group, where)
                advance()

    write_examples(folder, examples())
    fingerprint = digest([file_digest(path) for path in content_files(folder)])
    write_json(folder / SUMMARY, {"fingerprint": fingerprint, "notices": reader.notices() + lengths.notices()})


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
        return [tuple(encoder.last_answer(conversation) for conversation in encoder.chat.layouts.pair(row))]

    return Pairs(prepare(sources, encoder, settings, "preferences", convert))
