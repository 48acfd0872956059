"""Preference tuning: `dpo` and `spin`."""

from lora_kit.plugin import Command, hookimpl


@hookimpl
def commands() -> list[Command]:
    return [
        Command("dpo", f"{__name__}.cli:dpo", "Train an adapter to prefer chosen answers to rejected ones.", "Train"),
        Command("spin", f"{__name__}.cli:spin", "Train by self-play on instruction data. Experimental.", "Train"),
    ]
