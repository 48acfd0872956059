"""Merging and sharing: `merge`, `combine` and `push`."""

from lora_kit.plugin import Command, hookimpl


@hookimpl
def commands() -> list[Command]:
    return [
        Command(
            "merge", f"{__name__}.cli:merge", "Add an adapter into its base, and write the result as a model.", "Share"
        ),
        Command("combine", f"{__name__}.cli:combine", "Make one adapter from several, by weight.", "Share"),
        Command("push", f"{__name__}.cli:push", "Upload an adapter or a merged model to the Hub, privately.", "Share"),
    ]
