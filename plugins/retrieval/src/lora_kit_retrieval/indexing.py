"""Encodes a corpus into an index, in shards that can be resumed and shared out."""

import hashlib
import itertools
import json
import os
from pathlib import Path
from typing import Any

from lora_kit import LoraKitError
from lora_kit.commands import (
    ModelSettings,
    ReadSettings,
    progress,
    split_options,
    write_json,
)
from lora_kit.processes import lead, process_count, rank, together
from lora_kit_retrieval.encoder import Encoder
from lora_kit_retrieval.index import MANIFEST, VERSION, Index, describe, encoder_changes
from lora_kit_retrieval.settings import EncoderSettings, IndexSettings
from lora_kit_retrieval.texts import read_texts, text_sources


@together()
def encode(model: str | os.PathLike[str], data: Any, output: str | os.PathLike[str], **options: Any) -> Index:
    """Encode a corpus into the folder `output`. `options` are those of `lora-kit retrieval encode`."""
    loading, encoding, reading, settings = split_options(
        options, ModelSettings, EncoderSettings, ReadSettings, IndexSettings
    )
    if loading.parallel not in (None, "ddp"):
        raise LoraKitError("Each process encodes its own shards, with a whole model. Leave out --parallel.")
    folder, sources, (part, parts) = Path(output).expanduser(), text_sources(data, "corpus"), _share(settings.part)
    lead(lambda: _check_vacancy(folder, settings))
    hasher, count = hashlib.sha256(), 0
    for document in read_texts(sources, reading):  # every row is checked before the model loads
        hasher.update(json.dumps(document).encode())
        count += 1
    encoder = Encoder.load(model, **loading.given(), **encoding.given())
    manifest = {
        "version": VERSION,
        "corpus": hasher.hexdigest(),
        "documents": count,
        "shard_size": settings.shard_size,
    }
    manifest["encoder"] = describe(encoder)
    lead(lambda: _begin(folder, manifest, settings.overwrite))
    index = Index(folder)
    _check_same_work(index, manifest)
    mine = {shard for shard in index.missing() if shard % parts == part}
    mine = {shard for shard in mine if shard // parts % process_count() == rank()}
    documents = read_texts(sources, reading)
    with progress("Encoding shard", len(mine)) as advance:
        for shard in range(max(mine, default=-1) + 1):
            members = list(itertools.islice(documents, index.shard_size))
            if shard in mine:
                index.write(
                    shard, members, encoder.encode_passages([text for _, text in members], settings.token_budget)
                )
                advance()
    return index


def _check_vacancy(folder: Path, settings: IndexSettings) -> None:
    if settings.overwrite and (settings.resume or settings.part):
        raise LoraKitError("--overwrite would undo what --resume or the other parts rely on. Leave out one of them.")
    if not (folder / MANIFEST).exists():
        if any(folder.glob("[!.]*")):
            raise LoraKitError(f"{folder} is not empty. Choose another --output.")
    elif Index(folder) and not (settings.resume or settings.overwrite or settings.part):
        raise LoraKitError(f"{folder} already holds an index. Use --resume to finish it, or --overwrite to replace it.")


def _begin(folder: Path, manifest: dict[str, Any], overwrite: bool) -> None:
    if overwrite and (folder / MANIFEST).exists():
        Index(folder).clear()
    if not (folder / MANIFEST).exists():
        write_json(folder / MANIFEST, manifest)


def _check_same_work(index: Index, manifest: dict[str, Any]) -> None:
    if index.manifest["corpus"] != manifest["corpus"]:
        before = "another corpus"
    elif index.shard_size != manifest["shard_size"]:
        before = f"--shard-size {index.shard_size}"
    elif changed := encoder_changes(index.manifest["encoder"], manifest["encoder"]):
        before = f"another encoder, which differs in its {changed[0]}"
    else:
        return
    raise LoraKitError(f"{index.folder} was begun with {before}. Use the same (see {MANIFEST}), or another --output.")


def _share(part: str | None) -> tuple[int, int]:
    """This part's number from 0, and how many there are."""
    if part is None:
        return 0, 1
    number, count = map(int, part.split("/"))
    if not 1 <= number <= count:
        raise LoraKitError(f"--part {part} is out of range. Count from 1/{count} to {count}/{count}.")
    return number - 1, count
