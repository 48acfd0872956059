"""The commands. They import torch only when they run."""

import os
import shlex
from typing import Annotated, Any

import typer

from lora_kit.builtin.plugin_kit.scaffold import write_plugin
from lora_kit.builtin.plugin_kit.settings import InitSettings
from lora_kit.commands import command, print_table

_Name = Annotated[str, typer.Argument(metavar="NAME", help="The backbone's name.")]


def new_plugin(name: _Name, output: Annotated[str, typer.Option(help="New or empty folder for the package.")]) -> None:
    folder = write_plugin(name, output)
    print(f"Wrote {folder}. Next:\n  pip install -e {shlex.quote(str(folder))}\n  lora-kit check-backbone {name}")


def check_backbone(name: _Name) -> None:
    from lora_kit.builtin.plugin_kit.conformance import check_backbone

    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"  # the toy is loaded many times
    print_table([("passed", check, promise) for check, promise in check_backbone(name).items()])


@command(InitSettings)
def init(
    backbone: Annotated[str, typer.Argument(metavar="BACKBONE", help="A name from list-backbones.")],
    output: Annotated[str, typer.Option(help="New or empty folder for the model.")],
    **options: Any,
) -> None:
    from lora_kit.builtin.plugin_kit.random_model import init

    print(f"Wrote {init(backbone, output, **options)}.")
