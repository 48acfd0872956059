"""The errors that a user can cause, and helpers that word them."""

import difflib
import importlib
import re
from collections.abc import Collection, Iterable
from types import ModuleType

# Control characters, the marks that reorder text, and lone surrogates.
_ACTED_ON = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """A user's text with what a terminal would act on written as escapes, such as \\x1b. Line feeds and tabs stay."""
    return _ACTED_ON.sub(lambda match: ascii(match[0])[1:-1], text)


class LoraKitError(Exception):
    """Base class of every error that a user can cause. Its message names the cause and the next step.

    A server can word it for its own clients from the rest, each of which can be None: a `code` such as
    "context_length_exceeded"; the `option` or field at fault, by its Python name; and the `reason` alone, which names
    no file and no flag.
    """

    exit_code = 1

    def __init__(
        self, *message: object, code: str | None = None, option: str | None = None, reason: str | None = None
    ) -> None:
        super().__init__(*message)
        self.code, self.option, self.reason = code, option, reason and printable(reason)

    def __str__(self) -> str:
        return printable(super().__str__())  # it quotes names and rows, which anyone may have written


def name_some(names: Iterable[object], limit: int = 5) -> str:
    """The first few names, and how many more there are."""
    listed = [str(name) for name in names]
    rest = f" and {len(listed) - limit:,} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + rest


def suggest(wrong: str, choices: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the nearest choice. Empty if none is near."""
    near = difflib.get_close_matches(wrong[:200], list(choices), n=1)
    return f" Did you mean '{near[0]}'?" if near else ""


def check_choice(what: str, value: object, choices: Collection[str], option: str | None = None) -> None:
    if value not in choices:
        advice = f"{suggest(str(value), choices)} Use: {', '.join(choices)}."
        raise LoraKitError(f"{what} cannot be {value!r}.{advice}", option=option)


def is_out_of_memory(error: BaseException) -> bool:
    signs = ("out of memory", "allocate memory", "ALLOC_FAILED")  # of a GPU, of a CPU, and of cuBLAS
    return isinstance(error, MemoryError) or any(sign in str(error) for sign in signs)


def import_extra(module: str, purpose: str, package: str | None = None) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise LoraKitError(
            f"{purpose} needs {module}, which could not be imported ({error}). Run: pip install {package or module}"
        ) from error


def one_line(error: BaseException) -> str:
    """A library's message, to quote within one of ours."""
    return " ".join(str(error).split())
