"""`list-backbones`."""

from typing import Annotated

import typer

from lora_kit.cli.printing import print_json, print_table
from lora_kit.plugin import installed_backbones


def list_backbones(json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    rows = [
        {
            "name": entry.backbone.name,
            "package": entry.package,
            "version": entry.version,
            "hub_id": entry.backbone.hub_id,
            "mask_token": entry.backbone.mask_token,
        }
        for entry in installed_backbones()
    ]
    if json:
        print_json(rows)
    else:
        print_table([("BACKBONE", "PACKAGE", "VERSION", "HUB ID", "MASK TOKEN"), *(list(row.values()) for row in rows)])
