"""The kit for plugin authors: `init`, `new-plugin` and `check-backbone`."""

from lora_kit.plugin import Command, hookimpl


@hookimpl
def commands() -> list[Command]:
    return [
        Command("init", f"{__name__}.cli:init", "Write a random model, to try any command offline.", "Prepare"),
        Command(
            "new-plugin", f"{__name__}.cli:new_plugin", "Write a plugin package with a working backbone.", "Extend"
        ),
        Command(
            "check-backbone", f"{__name__}.cli:check_backbone", "Check that a backbone keeps the contract.", "Extend"
        ),
    ]
