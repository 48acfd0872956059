"""The `lora-kit` command. Nothing imported here loads torch."""

import collections
import io
import json
import logging
import os
import pkgutil
import re
import sys
from collections.abc import Container, Sequence
from importlib import metadata
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperCommand

from lora_kit.cli.help import OTHERS, CommandsByJob, GroupedHelp
from lora_kit.common import LoraKitError, log
from lora_kit.common.errors import is_out_of_memory, printable
from lora_kit.common.logs import StandardError
from lora_kit.common.ranks import is_main_process
from lora_kit.plugin import Command
from lora_kit.plugin.registry import registry
from lora_kit.settings import flag
from lora_kit.settings.spellings import our_name, our_value

_TRAIN = Command("train", "lora_kit.cli.training:train", "Train an adapter on instruction data.", "Train")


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
    app.callback(cls=CommandsByJob)(_root)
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
            app.add_typer(target, name=command.name, help=command.summary, rich_help_panel=command.job)
        else:
            app.command(command.name, cls=GroupedHelp, help=command.summary, rich_help_panel=command.job)(target)
    return app


def _checked(command: Any, words: list[str]) -> list[str]:
    """The words of a command line, with other tools' flags respelt as ours, or else gathered for translation."""
    if words and words[0] in getattr(command, "commands", ()):
        return [words[0], *_checked(command.commands[words[0]], words[1:])]
    options = {
        spelt: each for each in command.params for spelt in (*each.opts, *each.secondary_opts) if spelt[0] == "-"
    }
    known, found, others = [spelt[2:].replace("-", "_") for spelt in options], list[str](), dict[str, Any]()
    rest, typed = collections.deque(words), {word.partition("=")[0] for word in words}
    is_model_given = words[:1] and (words[0][:1] != "-" or any(re.match(r"--model.(name|path)", w) for w in typed))
    while rest and rest[0] != "--":
        spelt, equals, value = (word := rest.popleft()).partition("=")
        ours = flag(our_name(theirs := spelt[2:].replace("-", "_"), known))
        if (
            spelt in options
            or not spelt.startswith("--")
            or spelt == "--help"
            or options.keys().isdisjoint([ours, OTHERS])
        ):
            takes_next = spelt in options and not (equals or options[spelt].is_flag) and rest
            found += [word, rest.popleft()] if takes_next else [word]
            continue
        values = [value] if equals else _values(rest, options.get(ours), bool(is_model_given))
        if OTHERS in options and (ours not in options or (ours != flag(theirs) and ours not in typed)):
            others[theirs] = values if values[1:] else values[0] if values else True
        elif options[ours].is_flag:
            found.append(f"--no-{ours[2:]}" if values and values[0].lower() == "false" else ours)
        else:
            found += [ours, *[str(our_value(theirs, ",".join(values)))] * bool(values)]
    _check_repeats(command, found := found + [OTHERS, json.dumps(others)] * bool(others) + list(rest))
    return found


def _values(rest: collections.deque[str], option: Any, is_model_given: bool) -> list[str]:
    """Their parser takes True or False after a switch, and a list as several words. The last could be MODEL."""
    if option and option.is_flag:
        return [rest.popleft()] if rest and rest[0].lower() in ("true", "false") else []
    values = [rest.popleft()] if rest and (option or not rest[0].startswith("--")) else []
    while (not option or option.metavar == "LIST") and is_model_given and rest and not rest[0].startswith("-"):
        values.append(rest.popleft())
    return values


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
    log.handlers = [StandardError()]
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal may lack an answer's characters
    try:
        if not is_main_process():
            sys.stdout = io.StringIO()
        words = list(sys.argv[1:] if arguments is None else arguments)
        app = build_app(only=words[:1])
        words = _checked(typer.main.get_command(app), words)
        for problem in registry().problems:
            log.warning(problem)
        app(words, prog_name="lora-kit")
    except LoraKitError as error:
        if error.code != "stopped":
            print(f"Error: {error}", file=sys.stderr)
        elif is_main_process():  # all stop together
            print(error, file=sys.stderr)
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
