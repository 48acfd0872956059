"""`chat`: a conversation in the terminal."""

from lora_kit.plugin import Command, hookimpl


@hookimpl
def commands() -> list[Command]:
    return [Command("chat", f"{__name__}.cli:chat", "Talk with a model, and watch its answers being denoised.", "Use")]
