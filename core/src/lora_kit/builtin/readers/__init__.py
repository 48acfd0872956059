"""Tables, plain text, and the layouts of rows that other programs and data sets use."""

from lora_kit.plugin import hookimpl


@hookimpl
def readers() -> list[str]:
    return [f"{__name__}.tables:Table", f"{__name__}.tables:PlainText", f"{__name__}.layout:KnownLayouts"]
