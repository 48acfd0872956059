"""What plugins subclass to read another file format or another layout of rows, and finding those that are installed."""

import functools
import inspect
import uuid
from collections.abc import Collection, Iterator, Mapping, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self, TextIO, TypeVar

from lora_kit.common import digest, file_digest
from lora_kit.data.reading.rows import MAX_CHARACTERS, TOO_LONG, RawRow, Row, RowError
from lora_kit.plugin.choices import offered_classes
from lora_kit.settings import ReadSettings, SourceSettings

_Kind = TypeVar("_Kind")


@dataclass
class FileFormat:
    """Reads one file, which is unpacked and, if it is text, decoded already."""

    endings: ClassVar[Mapping[str, str]]
    """Such as ".csv", each with its format's name. Runs store that name, so never change it."""
    is_flat: ClassVar[bool] = False
    """Whether every value is text, so that a list can only be written as JSON."""
    magic: ClassVar[bytes] = b""
    """For a binary format, which reads `text.buffer`: how its files begin, whatever they are called."""
    max_characters: ClassVar[int] = MAX_CHARACTERS
    """Of a row."""

    text: TextIO
    name: str
    """The file's, for messages."""
    format: str
    settings: ReadSettings
    columns: Set[str]
    """The names that the command reads."""

    def rows(self) -> Iterator[RawRow]:
        """Each row's place and its dict, or a `RowError` for one that is wrong. Raise if the rest cannot be read."""
        raise NotImplementedError

    def head(self, count: int) -> list[str]:
        """The first lines, for telling the file's form, with long ones cut short. It rewinds the file."""
        lines = self.text.read(1 << 20).split("\n", count)[:count]
        self.text.seek(0)
        return lines

    def lines(self) -> Iterator[tuple[str, str] | RowError]:
        """The place and text of each line that is not blank. One over the limit is refused before the rest is read."""
        number = 0
        while line := self.text.readline(MAX_CHARACTERS + 1):
            where = f"{self.name}, line {(number := number + 1)}"
            if len(line) > MAX_CHARACTERS and not line.endswith("\n"):
                yield RowError(f"{where}: {TOO_LONG}. Shorten it, and keep to one example a line.")
                while line and not line.endswith("\n"):
                    line = self.text.readline(1 << 20)
            elif line := line.lstrip("\ufeff").rstrip():  # files that were joined keep their byte-order marks
                yield where, line


class RowStore:
    """Rows that lie elsewhere than in a file of their own, such as a Hub data set."""

    name: str

    @classmethod
    def find(cls, given: object, name: str) -> Self | None:
        """For a folder's path, a string that names nothing on the disk, or a program's object. None if not its kind."""
        raise NotImplementedError

    def records(self) -> Iterator[RawRow]:
        """As `FileFormat.rows`. A dict's attribute `as_stored`, if any, is what rewards get in its place."""
        raise NotImplementedError

    def files(self) -> list[Path]:
        """Those that hold its rows, for `fingerprint`."""
        raise NotImplementedError

    def fingerprint(self) -> str:
        """Of its contents. Runs store it."""
        return digest([file_digest(path) for path in self.files()])


class Layout:
    """Rewrites rows into the standard ones. It returns a row that is not its own as it is, and may raise a `RowError`.

    Each layout gets what the one before it returned, and the built-in one comes last. Most need only `rewrite`, which
    the methods after it call. Those are for a row that reads differently for different uses.
    """

    columns: Collection[str] = ()
    """Those that it reads. They mark a table's header, and --columns can set them."""

    def __init__(self, settings: SourceSettings) -> None:
        self.settings = settings

    def join(self, rows: Iterator[Row | RowError]) -> Iterator[Row | RowError]:
        """For conversations that span several rows."""
        return rows

    def rewrite(self, row: Row) -> Row:
        return row

    def example(self, row: Row) -> Row:
        """To train on."""
        return self.rewrite(row)

    def pair(self, row: Row) -> Row:
        """To prefer one answer to another."""
        return self.rewrite(row)

    def question(self, row: Row, as_trained: bool, continues: bool) -> Row:
        """To generate from, as `lora_kit.Prompts` describes."""
        return self.rewrite(row)

    def chat(self, row: Row) -> Row:
        """For the `messages` and `tools` that a program gives."""
        return self.rewrite(row)


class TemplateRunner:
    """Runs a model's chat template. This one leaves it to transformers, which sets no limit on time or memory."""

    def run(self, source: str, variables: dict[str, Any]) -> str:
        """As `apply_chat_template` would, given these variables, among which are the `messages`."""
        from transformers.utils.chat_template_utils import render_jinja_template

        others = {name: value for name, value in variables.items() if name != "messages"}
        return render_jinja_template([variables["messages"]], chat_template=source, **others)[0][0]


def _offered() -> list[Any]:
    return offered_classes("readers", FileFormat, RowStore, Layout, TemplateRunner)


def installed(kind: type[_Kind]) -> list[type[_Kind]]:
    return [each for each in reversed(_offered()) if issubclass(each, kind)]


def find_store(given: object, name: str) -> RowStore | None:
    return next(filter(None, (kind.find(given, name) for kind in installed(RowStore))), None)


def code_digests() -> list[object]:
    """Of all the code that reads rows, so that a change to any of it makes a new cache."""
    kinds = _offered()
    modules = {kind: getattr(inspect.getmodule(kind), "__file__", None) for kind in kinds}
    beside = (file for module in modules.values() if module for file in Path(module).parent.glob("*.py"))
    files = sorted({*Path(__file__).parents[1].rglob("*.py"), *beside})
    return [*(repr(kind) if modules[kind] else _mark(kind) for kind in kinds), *map(file_digest, files)]


@functools.cache
def _mark(_: type) -> uuid.UUID:
    """For a class with no file, as in a notebook. No other class or process shares its cache."""
    return uuid.uuid4()
