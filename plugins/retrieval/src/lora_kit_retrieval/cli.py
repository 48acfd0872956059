"""`lora-kit retrieval`. Each command imports torch only when it runs."""

from typing import Annotated, Any

import typer

from lora_kit import LoraKitError
from lora_kit.commands import (
    DataOption,
    HeldOutOption,
    Json,
    ModelArgument,
    ModelSettings,
    Plan,
    ReadSettings,
    RunOption,
    TrainSettings,
    command,
    print_facts,
    print_json,
    print_run,
    printable,
    split_options,
)
from lora_kit_retrieval.runs import measure, write_run
from lora_kit_retrieval.settings import ContrastiveSettings, EncoderSettings, IndexSettings, SearchSettings

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None)
_SHOWN = 10


@app.command()
@command(ModelSettings, Plan, EncoderSettings, ContrastiveSettings, ReadSettings, TrainSettings)
def train(
    model: ModelArgument, data: DataOption, output: RunOption, eval_data: HeldOutOption = None, **options: Any
) -> None:
    """Train a retriever. --batch-size counts queries."""
    from lora_kit_retrieval import contrastive

    print_run(contrastive.train(model, data, output, eval_data=eval_data, **options))


@app.command()
@command(ModelSettings, EncoderSettings, ReadSettings, IndexSettings)
def encode(
    model: ModelArgument,
    data: DataOption,
    output: Annotated[str, typer.Option(help="The index's folder.")],
    **options: Any,
) -> None:
    """Encode a corpus into an index."""
    from lora_kit_retrieval import indexing

    made = indexing.encode(model, data, output, **options)
    print_facts(
        {
            "documents": made.documents,
            "shards": len(made.shards),
            "shards to come": len(made.missing()),
            "index": output,
        }
    )


@app.command()
@command(SearchSettings, ReadSettings)
def search(
    index: Annotated[str, typer.Argument(metavar="INDEX", help="Folder that `encode` wrote.")],
    query: Annotated[str | None, typer.Option(help="One query. Its best hits are printed.")] = None,
    queries: Annotated[list[str] | None, typer.Option(help="File of queries, with ids. Can be repeated.")] = None,
    output: Annotated[str | None, typer.Option(help="TREC run to write for --queries.")] = None,
    **options: Any,
) -> None:
    """Search an index with the encoder that made it."""
    if query is None and queries and output:
        return write_run(index, queries, output, **options)
    if query is None or queries or output:
        raise LoraKitError("Give either --query TEXT, or --queries FILE with --output RUN.")
    from lora_kit_retrieval.index import Index
    from lora_kit_retrieval.search import search

    opened, (settings, _) = Index(index), split_options(options, SearchSettings, ReadSettings)
    (hits,) = search(opened, opened.encoder(settings).encode_queries([query]), settings)
    for rank, hit in enumerate(hits[: options.get("top_k", _SHOWN)], 1):
        print(printable(f"{rank:>3}. {hit.score:8.4f}  {hit.id}  {' '.join(hit.opening.split())}"))


@app.command("eval")
@command()
def evaluate(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A TREC run.")],
    qrels: Annotated[str, typer.Option(help="Judgements, as in BEIR or TREC, or a BEIR folder for its test split.")],
    json: Json = False,
) -> None:
    """Report nDCG@10, MRR@10 and recall."""
    (print_json if json else print_facts)(measure(run, qrels))
