"""The commands. They import torch only when they run."""

from typing import Annotated, Any, Literal

import typer
from pydantic import Field

from lora_kit.builtin.sharing.settings import CombineSettings, MergeSettings, PushSettings
from lora_kit.commands import ModelArgument, SourceSettings, command, print_table, size_text


class _MergedSource(SourceSettings):
    # Always refused, with what to do instead.
    quantize: Literal["nf4"] | None = Field(default=None, json_schema_extra={"hidden": True})


@command(_MergedSource, MergeSettings)
def merge(
    model: ModelArgument,
    output: Annotated[str, typer.Option(help="Folder for the merged model.")],
    eval_data: Annotated[
        list[str] | None, typer.Option(help="Also measure the loss on this data, before and after merging.")
    ] = None,
    **options: Any,
) -> None:
    from lora_kit.builtin.sharing.merge import merge

    result = merge(model, output, eval_data=eval_data, **options)
    print(f"Wrote {result.output}" + (", with the head untied." if result.untied else "."))
    advice = "" if result.losses else " --eval-data measures what that costs."
    if result.drift:
        print(f"Rounding kept {min(result.kept, 1):.0%} of the adapter's update.{advice}")
    if result.losses:
        print("Held-out loss: {:.4f} with the adapter, {:.4f} merged.".format(*result.losses))
    if result.logit_drift is not None:
        print(f"Largest change in a logit: {result.logit_drift:.3g}")


@command(CombineSettings)
def combine(
    adapters: Annotated[list[str], typer.Argument(metavar="ADAPTER...", help="Adapter folders or Hub ids.")],
    output: Annotated[str, typer.Option(help="Folder for the combined adapter.")],
    **options: Any,
) -> None:
    from lora_kit.builtin.sharing.combine import combine

    result = combine(adapters, output, **options)
    print(f"Wrote {result.output}, of rank {result.rank}, with weights {', '.join(f'{w:g}' for w in result.weights)}.")
    if result.error > 1e-4:
        print(f"The cut leaves out {result.error:.1%} of the update. Check it with `eval`, or raise --rank.")


@command(PushSettings)
def push(
    folder: Annotated[str, typer.Argument(metavar="FOLDER", help="An adapter, a run or a merged model.")],
    repository: Annotated[str, typer.Argument(metavar="REPOSITORY", help="On the Hub: owner/name.")],
    **options: Any,
) -> None:
    from lora_kit.builtin.sharing.push import push

    result = push(folder, repository, **options)
    print_table(
        [(name, size_text(size) if size >= 2**20 else f"{size:,} bytes") for name, size in result.files.items()]
    )
    seen = "private" if result.is_private else "public"
    print(f"Pushed to {result.url}, which is {seen}." if result.url else f"Nothing was uploaded. It would be {seen}.")
