"""Whether a run will fit and how long it will take: `plan`, and the checks that every run gets before it loads."""

from lora_kit.plugin import Command, hookimpl


@hookimpl
def commands() -> list[Command]:
    return [Command("plan", f"{__name__}.cli:plan", "Estimate a run's memory and hours on other GPUs.", "Prepare")]


@hookimpl
def monitors() -> list[str]:
    return [f"{__name__}.conversion:ConversionAdvice", f"{__name__}.fitting:MemoryFit"]
