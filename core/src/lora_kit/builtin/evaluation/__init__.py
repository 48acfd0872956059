"""Answering from the command line, and measuring answers: `generate`, `infill`, `eval`, and a run's exact match."""

from lora_kit.plugin import Command, hookimpl


@hookimpl
def commands() -> list[Command]:
    return [
        Command("generate", f"{__name__}.generate_cli:generate", "Answer one prompt, or each prompt in a file.", "Use"),
        Command("infill", f"{__name__}.generate_cli:infill", "Fill gaps of given lengths in a text.", "Use"),
        Command(
            "eval", f"{__name__}.eval_cli:evaluate", "Measure the loss, and the score and speed of answers.", "Measure"
        ),
    ]


@hookimpl
def monitors() -> list[str]:
    return [f"{__name__}.monitor:Answering"]
