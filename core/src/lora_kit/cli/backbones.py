"""Commands about backbones and their plugins."""

import os
import shlex
from typing import Annotated

import typer

import lora_kit
from lora_kit.cli.printing import print_json, print_table
from lora_kit.plugin.registry import registry

_Name = Annotated[str, typer.Argument(metavar="NAME", help="The backbone's name.")]


def list_backbones(json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    rows = [
        {
            "name": entry.backbone.name,
            "package": entry.package,
            "version": entry.version,
            "hub_id": entry.backbone.hub_id,
            "mask_token": entry.backbone.mask_token,
        }
        for entry in registry().installed
    ]
    if json:
        print_json(rows)
    else:
        print_table([("BACKBONE", "PACKAGE", "VERSION", "HUB ID", "MASK TOKEN"), *(list(row.values()) for row in rows)])


def new_plugin(name: _Name, output: Annotated[str, typer.Option(help="New or empty folder for the package.")]) -> None:
    from lora_kit.builtin.plugin_kit.scaffold import write_plugin

    folder = write_plugin(name, output)
    print(f"Wrote {folder}. Next:\n  pip install -e {shlex.quote(str(folder))}\n  lora-kit check-backbone {name}")


def check_backbone(name: _Name) -> None:
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"  # the toy is loaded many times
    print_table([("passed", check, promise) for check, promise in lora_kit.check_backbone(name).items()])
