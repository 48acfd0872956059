"""`preview`: shows examples as training will see them."""

import itertools
import json as json_text
import sys
from typing import Annotated, Any

import typer

from lora_kit.cli.options import DataOption, Json, ModelArgument, command
from lora_kit.common import log
from lora_kit.common.errors import printable
from lora_kit.settings import DataSettings, SourceSettings, split_options

_PREVIEWED = 3


@command(SourceSettings, DataSettings)
def preview(
    model: ModelArgument,
    data: DataOption,
    limit: Annotated[
        int | None, typer.Option(min=1, max=sys.maxsize, help="How many examples. Default: 3, or with --json all.")
    ] = None,
    json: Json = False,
    **options: Any,
) -> None:
    from lora_kit.model import resolve

    model_settings, settings = split_options(options, SourceSettings, DataSettings)
    meta_model = resolve(model, model_settings).meta_model()
    examples = meta_model._objective.read(meta_model, data, settings.with_defaults(meta_model.backbone.defaults))
    opening, closing = ("\x1b[1;32m⟦", "⟧\x1b[0m") if sys.stdout.isatty() else ("⟦", "⟧")
    for number, example in enumerate(itertools.islice(examples, limit or (None if json else _PREVIEWED)), 1):
        ids, answer = example.ids.tolist(), example.answer.astype(int).tolist()
        if json:
            print(json_text.dumps({"ids": ids, "answer": answer}))
            continue
        print(f"--- Example {number}: {len(ids):,} tokens, {sum(answer):,} {opening}supervised{closing}")
        for supervised, run in itertools.groupby(zip(ids, answer, strict=True), key=lambda pair: pair[1]):
            text = printable(meta_model.chat.vocabulary.show(token for token, _ in run))
            print(f"{opening}{text}{closing}" if supervised else text, end="")
        print("\n")
    (log.info if json else print)(
        examples.describe() if hasattr(examples, "describe") else f"{len(examples):,} examples"
    )
