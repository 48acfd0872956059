"""The `lora-kit` command. Nothing imported here loads torch."""

import collections
import contextlib
import io
import logging
import os
import pkgutil
import sys
from collections.abc import Container, Sequence
from importlib import metadata
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperCommand

from lora_kit.cli.help import GroupedHelp
from lora_kit.common import LoraKitError, log
from lora_kit.common.errors import is_out_of_memory, printable
from lora_kit.common.ranks import is_main_process
from lora_kit.plugin import Command
from lora_kit.plugin.registry import registry
from lora_kit.settings import flag
from lora_kit.settings.spellings import our_name, our_value, refuse_foreign

_TRAIN = Command("train", "lora_kit.cli.training:train", "Train an adapter on instruction data.")


class _StandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError):  # the terminal has closed, and the run must still save
            print(record.getMessage(), file=sys.stderr)  # looked up each time: a progress bar redirects it


def _version(wanted: bool) -> None:
    if wanted:
        print(f"lora-kit {metadata.version('lora-kit')}")
        raise typer.Exit


def _root(
    version: Annotated[bool, typer.Option("--version", callback=_version, help="Print the version.")] = False,
) -> None:
    """LoRA fine-tuning for diffusion language models."""


def build_app(only: Container[str] | None = None) -> typer.Typer:
    """The commands not in `only` get a name and a summary, and their modules stay unread."""
    # Plain help: Rich's takes longer to import than all the rest.
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback()(_root)
    owners: dict[str, str] = {}
    added = [(plugin.package, command) for plugin in registry().plugins for command in plugin.commands]
    for package, command in [("lora-kit", _TRAIN), *added]:
        if command.name in owners:
            log.warning(
                f"{package} adds the command '{command.name}', which {owners[command.name]} has. Uninstall one."
            )
            continue
        owners[command.name] = package
        try:
            target = pkgutil.resolve_name(command.target) if only is None or command.name in only else lambda: None
        except ImportError as error:
            raise LoraKitError(
                f"The command '{command.name}' cannot be loaded ({error}). Reinstall {package}."
            ) from error
        if isinstance(target, typer.Typer):
            for each in target.registered_commands:
                each.cls = GroupedHelp if each.cls in (None, TyperCommand) else each.cls
            app.add_typer(target, name=command.name, help=command.summary)
        else:
            app.command(command.name, cls=GroupedHelp, help=command.summary, short_help=command.summary)(target)
    return app


def _checked(command: Any, words: list[str]) -> list[str]:
    """The words of a command line, with other tools' spellings of its options changed to ours."""
    if words and words[0] in getattr(command, "commands", ()):
        return [words[0], *_checked(command.commands[words[0]], words[1:])]
    options = [each for each in command.params if each.param_type_name == "option"]
    takes_value = {spelt: not each.is_flag for each in options for spelt in (*each.opts, *each.secondary_opts)}
    known, found = [spelt[2:].replace("-", "_") for spelt in takes_value], list[str]()
    lists = {each.opts[0] for each in options if each.metavar == "LIST"}
    rest = collections.deque(words)
    while rest and rest[0] != "--":
        spelt, equals, value = (word := rest.popleft()).partition("=")
        is_theirs = spelt.startswith("--") and spelt not in takes_value
        if is_theirs and (name := our_name(theirs := spelt[2:].replace("-", "_"), known)) in known:
            word = flag(name) + equals + str(our_value(theirs, value))
        elif is_theirs:
            refuse_foreign(name, spelt)
        # Their parser takes True or False after a switch, and a list as several words.
        if is_theirs and takes_value.get(word) is False and rest and rest[0].lower() in ("true", "false"):
            found += [word] if rest.popleft().lower() == "true" else [f"--no-{word[2:]}"]
            continue
        found.append(word)
        if takes_value.get(word) and rest:
            found.append(str(our_value(theirs, rest.popleft())) if is_theirs else rest.popleft())
            is_model_given = not words[0].startswith("-")  # or the last word could be it
            while is_theirs and word in lists and is_model_given and rest and not rest[0].startswith("-"):
                found[-1] += f",{rest.popleft()}"
    found += rest
    _check_repeats(command, found)
    return found


def _check_repeats(command: Any, words: list[str]) -> None:
    """Of a repeated option that takes one value, only the last counts. Scripts rely on that to overrule others."""
    counts = collections.Counter(word.partition("=")[0] for word in words)
    for spelt in (each.opts[0] for each in command.params if not each.multiple and counts[each.opts[0]] > 1):
        if spelt in ("--adapter", "--reference"):
            raise LoraKitError(
                f"{spelt} is given {counts[spelt]} times, and takes one. To stack adapters, merge one first."
            )
        log.warning(f"{spelt} is given {counts[spelt]} times. Only the last counts.")


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    log.setLevel(logging.INFO)
    log.handlers = [_StandardError()]
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal may lack an answer's characters
    if not is_main_process():
        sys.stdout = io.StringIO()
    try:
        words = list(sys.argv[1:] if arguments is None else arguments)
        app = build_app(only=words[:1])
        words = _checked(typer.main.get_command(app), words)
        for problem in registry().problems:
            log.warning(problem)
        app(words, prog_name="lora-kit")
    except LoraKitError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
    except OSError as error:
        print(printable(f"Error: {error}. Check that path, its permissions and the free space."), file=sys.stderr)
        sys.exit(1)
    except UnicodeEncodeError as error:
        print(f"Error: {error.object[:300]!a} is not valid UTF-8. Rename or retype it.", file=sys.stderr)
        sys.exit(1)
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        print(
            "Error: the device ran out of memory. Use --checkpointing or a lower --token-budget (both work with "
            "--resume), a lower --batch-size when generating, or --quantize nf4.",
            file=sys.stderr,
        )
        sys.exit(1)
    sys.exit(0)
