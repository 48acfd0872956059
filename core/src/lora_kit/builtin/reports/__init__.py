"""What people read: a run's curves and model card, its trackers, `compare`, `preview` and `list-backbones`."""

from lora_kit.plugin import Command, hookimpl


@hookimpl
def commands() -> list[Command]:
    return [
        Command("preview", f"{__name__}.cli:preview", "Show examples as the model will see them.", "Prepare"),
        Command(
            "compare",
            f"{__name__}.cli:compare",
            "Put runs side by side: their settings, results and curves.",
            "Measure",
        ),
        Command("inspect", f"{__name__}.cli:inspect", "Describe a model or an adapter without loading it.", "Prepare"),
        Command("list-backbones", f"{__name__}.cli:list_backbones", "List the installed backbones.", "Prepare"),
        Command("doctor", f"{__name__}.cli:doctor", "Report versions and devices, and try each kernel.", "Prepare"),
    ]


@hookimpl
def monitors() -> list[str]:
    return [f"{__name__}.monitor:Reports"]
