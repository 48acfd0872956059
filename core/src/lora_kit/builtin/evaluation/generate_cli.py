"""Commands that generate."""

import collections
import contextlib
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from lora_kit.commands import (
    LoraKitError,
    ModelArgument,
    ModelSettings,
    ReadSettings,
    SystemOption,
    canvas_view,
    command,
    decoding_options,
    log,
    printable,
    split_options,
)


@command(ModelSettings, decoding_options(), ReadSettings)
def generate(
    model: ModelArgument,
    prompt: Annotated[str | None, typer.Option(help="One prompt. Its answer is printed.")] = None,
    image: Annotated[list[str] | None, typer.Option(help="An image to put before --prompt. Can be repeated.")] = None,
    data: Annotated[
        list[str] | None, typer.Option(help="File, folder or Hub data set of prompts. Can be repeated.")
    ] = None,
    output: Annotated[str | None, typer.Option(help="JSON Lines file for the answers to --data.")] = None,
    system: SystemOption = None,
    resume: Annotated[bool, typer.Option("--resume", help="Keep the answers in --output, and add the rest.")] = False,
    live: Annotated[bool, typer.Option("--live", help="Show the canvas of --prompt while it is denoised.")] = False,
    trace: Annotated[str | None, typer.Option(help="JSON Lines file for each pass's canvas and confidences.")] = None,
    trace_plot: Annotated[
        str | None, typer.Option(help="PNG file for the order in which the first answer was filled.")
    ] = None,
    **options: Any,
) -> None:
    if (prompt is None) != bool(data) or bool(data) != bool(output):
        raise LoraKitError("Give either --prompt TEXT, or --data FILE with --output FILE.")
    if (resume and not data) or ((live or image) and data):
        raise LoraKitError(
            "--resume is for --data, and --live and --image for --prompt. Leave out what does not apply."
        )
    if trace and output and Path(trace).expanduser().resolve() == Path(output).expanduser().resolve():
        raise LoraKitError("--trace and --output name the same file. Give each its own.")
    from lora_kit.builtin.evaluation.trace import check_trace, tracing

    check_trace(trace, trace_plot, {"data": data or ()})
    if data and output:
        from lora_kit.builtin.evaluation.generate import write_answers

        with tracing(trace, trace_plot) as watch:
            count = write_answers(model, data, output, system=system, resume=resume, watch=watch, **options)
        return log.info(f"Wrote {count:,} answers to {output}.")
    from lora_kit.model import Engine, LazyModel

    loading, decoding, _ = split_options(options, ModelSettings, decoding_options(), ReadSettings)
    settings = (lazy := LazyModel(model, loading)).meta.decoding(**decoding.given())
    parts = [*({"type": "image", "path": path} for path in image or ()), {"type": "text", "text": prompt}]
    chat: list[dict[str, Any]] = [{"role": "system", "content": system}] * bool(system) + [
        {"role": "user", "content": parts if image else prompt}
    ]
    if image:
        lazy.meta.chat.encode(chat)  # refuses one before the weights are read
    loaded = lazy.load()
    engine = Engine(loaded, token_budget=settings.token_budget, batch_size=settings.batch_size)
    made = [engine.add(chat, settings, stream=(0, sample)) for sample in range(settings.samples)]
    unfinished = collections.deque(made)
    view = canvas_view(loaded) if live else contextlib.nullcontext(lambda _: None)
    with tracing(trace, trace_plot) as watch, view as show:
        for sample, each in enumerate(made):
            if watch:
                watch(each, 0, sample)
        for update in engine.run():
            if update.generation.error:
                raise update.generation.error
            while unfinished and unfinished[0].finish_reason:
                unfinished.popleft()
            if unfinished and update.generation is unfinished[0]:
                show(update)
    _print_answers([each.text for each in made], settings.cache)
    if found := made[0].probabilities:
        ranked = sorted(found.items(), key=lambda pair: -pair[1])
        log.info("Probabilities: " + ", ".join(f"{printable(name)} {value:.3g}" for name, value in ranked))


@command(ModelSettings, decoding_options())
def infill(
    model: ModelArgument,
    text: Annotated[str, typer.Option(help="The text, with <mask:N> for each gap of N tokens.")],
    prompt: Annotated[str | None, typer.Option(help="Take the text as the answer to this prompt.")] = None,
    **options: Any,
) -> None:
    from lora_kit.model import load

    loading, decoding = split_options(options, ModelSettings, decoding_options())
    _print_answers(load(model, **loading.given()).infill(text, prompt=prompt, **decoding.given()), decoding.cache)


def _print_answers(answers: list[str], cache: str) -> None:
    if cache != "none":
        log.info(f"Decoded with the {cache} cache, which is approximate.")
    for number, answer in enumerate(answers, 1):
        if len(answers) > 1:
            print(f"--- Sample {number}")
        print(printable(answer) if sys.stdout.isatty() else answer)
