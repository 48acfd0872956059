"""The `lora-kit` command. Nothing imported here loads torch."""

import logging
import os
import sys
from collections.abc import Sequence
from importlib import metadata
from typing import Annotated, NoReturn

import typer

from lora_kit.cli import models, running, training
from lora_kit.errors import LoraKitError
from lora_kit.progress import log
from lora_kit.registry import registry


class _StandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(record.getMessage(), file=sys.stderr)  # looked up each time: a progress bar redirects it


def _version(wanted: bool) -> None:
    if wanted:
        print(f"lora-kit {metadata.version('lora-kit')}")
        raise typer.Exit


def _root(
    version: Annotated[bool, typer.Option("--version", callback=_version, help="Print the version.")] = False,
) -> None:
    """LoRA fine-tuning for diffusion language models."""


def build_app() -> typer.Typer:
    # Plain help: Rich's takes longer to import than all the rest.
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback()(_root)
    commands = {
        "list-backbones": models.list_backbones,
        "train": training.train,
        "preview": training.preview,
        "generate": running.generate,
        "eval": running.evaluate,
        "merge": models.merge,
        "inspect": models.inspect,
    }
    for name, function in commands.items():
        app.command(name)(function)
    return app


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    log.setLevel(logging.INFO)
    log.handlers = [_StandardError()]
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        app = build_app()
        for problem in registry().problems:
            log.warning(problem)
        app(arguments, prog_name="lora-kit")
    except LoraKitError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not any(
            sign in str(error) for sign in ("out of memory", "allocate memory")
        ):
            raise
        print(
            "Error: the device ran out of memory. Use --checkpointing or a lower --token-budget (both work with "
            "--resume), a lower --batch-size when generating, or --quantize nf4.",
            file=sys.stderr,
        )
        sys.exit(1)
    sys.exit(0)
