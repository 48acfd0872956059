"""Commands that generate and evaluate."""

from typing import Annotated, Any

import typer

import lora_kit
from lora_kit.cli.options import DataOption, Json, ModelArgument, command
from lora_kit.cli.printing import print_facts, print_json
from lora_kit.errors import LoraKitError
from lora_kit.progress import log
from lora_kit.settings import DataSettings, DecodeSettings, EvalSettings, ModelSettings, ReadSettings, split_options


@command(ModelSettings, DecodeSettings, ReadSettings)
def generate(
    model: ModelArgument,
    prompt: Annotated[str | None, typer.Option(help="One prompt. Its answer is printed.")] = None,
    data: Annotated[
        list[str] | None, typer.Option(help="File, folder or Hub data set of prompts. Can be repeated.")
    ] = None,
    output: Annotated[str | None, typer.Option(help="JSON Lines file for the answers to --data.")] = None,
    **options: Any,
) -> None:
    if (prompt is None) == (data is None) or (data is None) != (output is None):
        raise LoraKitError("Give either --prompt TEXT, or --data FILE with --output FILE.")
    model_settings, decoding, reading = split_options(options, ModelSettings, DecodeSettings, ReadSettings)
    from lora_kit.answering import Questions, agree_on_inputs, answer, check_destination, json_lines
    from lora_kit.loading import resolve
    from lora_kit.processes import together

    blueprint = resolve(model, model_settings)
    if data is None:
        return print(*blueprint.load().generate([prompt or ""], **decoding.given()))
    check_destination(output, data)
    questions = Questions(blueprint.skeleton(), data, reading)
    with together(), json_lines(output) as write:
        loaded = blueprint.load()
        agree_on_inputs(loaded, data, reading, decoding)
        for question, prediction in answer(loaded, questions, len(questions), loaded.decoding(**decoding.given())):
            write(question.line(prediction))
    log.info(f"Wrote {len(questions):,} answers to {output}.")


@command(ModelSettings, DataSettings, DecodeSettings, EvalSettings)
def evaluate(model: ModelArgument, data: DataOption, json: Json = False, **options: Any) -> None:
    (print_json if json else print_facts)(lora_kit.evaluate(model, data, **options))
