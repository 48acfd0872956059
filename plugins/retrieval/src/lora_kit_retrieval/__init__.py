"""Retrieval with diffusion backbones (DiffRetriever, arXiv 2605.07210). The Python class is in `encoder`."""

from lora_kit.plugin import Command, hookimpl


@hookimpl
def commands() -> list[Command]:
    return [Command("retrieval", "lora_kit_retrieval.cli:app", "Train a retriever, encode, search and evaluate.")]
