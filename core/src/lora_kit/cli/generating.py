"""Commands that generate and evaluate."""

from typing import Annotated, Any

import typer

import lora_kit
from lora_kit.cli.options import DataOption, Json, ModelArgument, command
from lora_kit.cli.printing import print_facts, print_json
from lora_kit.common import LoraKitError, log
from lora_kit.plugin.choices import decoding_options
from lora_kit.settings import DataSettings, EvalSettings, ModelSettings, ReadSettings, split_options


@command(ModelSettings, decoding_options(), ReadSettings)
def generate(
    model: ModelArgument,
    prompt: Annotated[str | None, typer.Option(help="One prompt. Its answer is printed.")] = None,
    data: Annotated[
        list[str] | None, typer.Option(help="File, folder or Hub data set of prompts. Can be repeated.")
    ] = None,
    output: Annotated[str | None, typer.Option(help="JSON Lines file for the answers to --data.")] = None,
    **options: Any,
) -> None:
    if (prompt is None) != bool(data) or bool(data) != bool(output):
        raise LoraKitError("Give either --prompt TEXT, or --data FILE with --output FILE.")
    if data and output:
        from lora_kit.tasks.generate import write_answers

        return log.info(f"Wrote {write_answers(model, data, output, **options):,} answers to {output}.")
    loading, decoding, _ = split_options(options, ModelSettings, decoding_options(), ReadSettings)
    print(*lora_kit.load(model, **loading.given()).generate([prompt or ""], **decoding.given()))


@command(ModelSettings, DataSettings, decoding_options(), EvalSettings)
def evaluate(model: ModelArgument, data: DataOption, json: Json = False, **options: Any) -> None:
    (print_json if json else print_facts)(lora_kit.evaluate(model, data, **options))
