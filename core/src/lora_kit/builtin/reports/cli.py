"""The commands. They import torch only when they run."""

import dataclasses
import itertools
import json as json_text
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from lora_kit.commands import (
    DataOption,
    DataSettings,
    Json,
    LoraKitError,
    ModelArgument,
    SourceSettings,
    command,
    log,
    name_some,
    print_facts,
    print_json,
    print_table,
    printable,
    shown,
    size_text,
    split_options,
)
from lora_kit.plugin import installed_backbones

_PREVIEWED, _WIDEST = 3, 40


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
    from lora_kit.model import LazyModel

    model_settings, settings = split_options(options, SourceSettings, DataSettings)
    meta_model = LazyModel(model, model_settings).meta
    examples = meta_model.objective.read(meta_model, data, settings.with_defaults(meta_model.backbone.defaults))
    opening, closing = ("\x1b[1;32m⟦", "⟧\x1b[0m") if sys.stdout.isatty() else ("⟦", "⟧")
    for number, example in enumerate(itertools.islice(examples, limit or (None if json else _PREVIEWED)), 1):
        ids, answer = meta_model.chat.vocabulary.plain(example.ids.tolist()), example.answer.astype(int).tolist()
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


def compare(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="The folders of two or more runs.")],
    plot: Annotated[str, typer.Option(help="PNG file for their curves.")] = "comparison.png",
    no_plot: Annotated[bool, typer.Option("--no-plot", help="Draw nothing.")] = False,
    json: Json = False,
) -> None:
    from lora_kit.builtin.reports.compare import compare

    found = compare(runs, plot=None if no_plot else plot)
    if json:
        print_json(dataclasses.asdict(found))
    else:
        settings = [[name, *map(_setting, row)] for name, row in found.settings.items()]
        results = [[name.replace("_", " "), *map(shown, row)] for name, row in found.results.items()]
        print_table([["SETTING", *found.runs], *settings, ["RESULT", *found.runs], *results])
    if not no_plot:
        log.info(f"Drew {plot}.")


def _setting(value: Any) -> object:
    if isinstance(value, dict) and len(text := str(value)) > _WIDEST:  # --json has the whole
        return f"{text[:_WIDEST]}..."
    if isinstance(value, list):
        return ",".join(str(_setting(each)) for each in value)
    return value.removeprefix(f"{Path.cwd()}{os.sep}") if isinstance(value, str) else value


@command(SourceSettings)
def inspect(
    path: Annotated[str, typer.Argument(metavar="PATH", help="A model or an adapter.")],
    json: Json = False,
    **options: Any,
) -> None:
    from lora_kit.tasks import inspect

    found = inspect(path, **options)
    if json:
        return print_json(found)
    if "base_problem" in found:
        log.warning(found["base_problem"])
    for kind in (kind for kind in ("model", "adapter") if kind in found):
        facts = {name: value for name, value in found[kind].items() if value and not isinstance(value, list | dict)}
        if size := facts.pop("bytes", None):
            facts["size"] = size_text(size)
        lists = {name: len(found[kind].get(name, ())) for name in ("whole_modules", "shared")}
        lists["token_rows"] = len({token for ids in found[kind].get("token_rows", {}).values() for token in ids})
        print_facts({kind: facts.pop("source"), **facts, **{name: count for name, count in lists.items() if count}})
        columns = ("roles", "shape", *(("rank", "alpha", "dropout", "dtype") if kind == "adapter" else ()))
        rows = [(m["name"], _ranges(m["layers"]), *(_cell(m.get(c)) for c in columns)) for m in found[kind]["modules"]]
        if rows:
            print()
            print_table([[column.upper() for column in ("module", "layers", *columns)], *rows])
        print()


def _cell(value: object) -> object:
    if isinstance(value, list):
        return (" x " if value and isinstance(value[0], int) else ",").join(map(str, value))
    return value


def _ranges(numbers: Sequence[int]) -> str:
    """[0, 1, 2, 7] -> 0-2,7"""
    runs = [[n for _, n in run] for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def list_backbones(json: Json = False) -> None:
    rows = [
        {
            "name": entry.backbone.name,
            "package": entry.package,
            "version": entry.version,
            "hub_id": entry.backbone.hub_id,
            "mask_token": entry.backbone.mask_token,
        }
        for entry in installed_backbones()
    ]
    if json:
        print_json(rows)
    else:
        print_table([("BACKBONE", "PACKAGE", "VERSION", "HUB ID", "MASK TOKEN"), *(list(row.values()) for row in rows)])


def doctor(
    device: Annotated[str, typer.Option(help="Device to try the kernels on.")] = "auto",
    dtype: Annotated[str, typer.Option(help="bf16, fp16, fp32, or auto.")] = "auto",
    json: Json = False,
) -> None:
    from lora_kit.tasks import diagnose

    report = diagnose(device, dtype)
    if json:
        print_json(report)
    else:
        print_facts(report["versions"] | report["plugins"] | report["devices"])
        print(f"\nOn {report['device']} in {report['dtype']}, against the plain path:")
        rows = [(k["kernel"], k["status"] + ", chosen" * k["chosen"], k["reason"]) for k in report["kernels"]]
        print_table([("KERNEL", "STATUS", "REASON"), *rows])
    if broken := [each["kernel"] for each in report["kernels"] if each["chosen"] and each["status"] == "failed"]:
        raise LoraKitError(f"{name_some(broken)} failed, with nothing to replace it. Try another --dtype or PyTorch.")
