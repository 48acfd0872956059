"""Keeps a chat template, which is a program from a stranger, within a budget of time and memory."""

from lora_kit.plugin import hookimpl


@hookimpl
def readers() -> list[str]:
    return [f"{__name__}.runner:MeteredRunner"]
