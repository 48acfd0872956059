"""Commands that train, and that show what training will see."""

import itertools
import json as json_text
import sys
from typing import Annotated, Any

import typer

import lora_kit
from lora_kit.cli.options import DataOption, HeldOutOption, Json, ModelArgument, RunOption, command
from lora_kit.cli.printing import print_run
from lora_kit.common.progress import log
from lora_kit.settings import (
    DataSettings,
    DPOSettings,
    ModelSettings,
    NoiseSettings,
    Plan,
    PreferenceSettings,
    SelfPlaySettings,
    SourceSettings,
    TrainSettings,
    split_options,
)

_PREVIEWED = 3


@command(ModelSettings, Plan, DataSettings, NoiseSettings, TrainSettings)
def train(
    model: ModelArgument, data: DataOption, output: RunOption, eval_data: HeldOutOption = None, **options: Any
) -> None:
    print_run(lora_kit.train(model, data, output, eval_data=eval_data, **options))


@command(ModelSettings, Plan, DataSettings, DPOSettings, TrainSettings)
def dpo(
    model: ModelArgument, data: DataOption, output: RunOption, eval_data: HeldOutOption = None, **options: Any
) -> None:
    print_run(lora_kit.dpo(model, data, output, eval_data=eval_data, **options))


@command(ModelSettings, DataSettings, PreferenceSettings, SelfPlaySettings, TrainSettings)
def spin(
    model: ModelArgument, data: DataOption, output: RunOption, eval_data: HeldOutOption = None, **options: Any
) -> None:
    print_run(lora_kit.spin(model, data, output, eval_data=eval_data, **options))


@command(SourceSettings, DataSettings)
def preview(
    model: ModelArgument,
    data: DataOption,
    limit: Annotated[int | None, typer.Option(min=1, help="How many examples. Default: 3, or with --json all.")] = None,
    json: Json = False,
    **options: Any,
) -> None:
    from lora_kit.data.prepare import prepare_examples
    from lora_kit.model.loading import resolve

    model_settings, settings = split_options(options, SourceSettings, DataSettings)
    meta_model = resolve(model, model_settings).meta_model()
    examples = prepare_examples(data, meta_model.encoder(settings), settings)
    opening, closing = ("\x1b[1;32m", "\x1b[0m") if sys.stdout.isatty() else ("⟦", "⟧")
    for number, example in enumerate(itertools.islice(examples, limit or (None if json else _PREVIEWED)), 1):
        ids, answer = example.ids.tolist(), example.answer.astype(int).tolist()
        if json:
            print(json_text.dumps({"ids": ids, "answer": answer}))
            continue
        print(f"--- Example {number}: {len(ids):,} tokens, {sum(answer):,} {opening}supervised{closing}")
        for supervised, run in itertools.groupby(zip(ids, answer, strict=True), key=lambda pair: pair[1]):
            text = meta_model.chat.vocabulary.decode(token for token, _ in run)
            print(f"{opening}{text}{closing}" if supervised else text, end="")
        print("\n")
    (log.info if json else print)(examples.describe())
